"""The plugin `lazy-logits`."""

from collections.abc import Generator

from hookfit import Output, State, hookimpl
from hookfit.toolkit import check_flag, check_number, records_arguments
from hookfit_speed.lazy_logits.heads import CHUNK_ROWS, MIN_SIZE, LazyHeads
from hookfit_speed.lazy_logits.weights import Work


@records_arguments
class LazyLogits:
    """Compute the output head only where a label is scored, and in chunks.

    The update stays the same, up to rounding. Whatever else reads the logits gets the real ones.

    Args:
        min_size: Logits with fewer elements than this are computed as usual.
        chunk_rows: How many positions' logits exist at a time.
        may_wait: Whether to leave out unscored positions on an accelerator too. To find them, the
            host waits for the device once for each loss.

    Attributes:
        work: For the latest run, `work.done` is the number of multiply-adds that the heads took,
            and `work.plain` what they would have taken without this plugin.

    Example:
        fit(model, loader, plugins=["lazy-logits"])
    """

    stateless = True

    def __init__(
        self, *, min_size: int = MIN_SIZE, chunk_rows: int = CHUNK_ROWS, may_wait: bool = False
    ) -> None:
        owner = "LazyLogits"
        self.min_size = check_number("min_size", min_size, whole=True, at_least=0, owner=owner)
        self.chunk_rows = check_number(
            "chunk_rows", chunk_rows, whole=True, at_least=1, owner=owner
        )
        self.may_wait = check_flag("may_wait", may_wait, owner=owner)
        self.work = Work(self.chunk_rows, self.may_wait)
        self._heads: LazyHeads | None = None

    @hookimpl
    def transform_model(self, state: State) -> None:
        # A hook may start an `evaluate` with this same plugin in the middle of a run.
        outer = self._heads
        self._heads = LazyHeads.of_run(
            state, min_size=self.min_size, chunk_rows=self.chunk_rows, may_wait=self.may_wait
        )
        self.work = self._heads.work

        def end() -> None:
            heads, self._heads = self._heads, outer
            if heads and not state.failed:  # A traceback holds logits that nobody wants.
                heads.settle()

        state.add_cleanup(end)

    # Outermost, so that a teacher which another wrapper calls is lazy too.
    @hookimpl(wrapper=True, tryfirst=True)
    def run_forward(self, state: State) -> Generator[None, Output, Output]:
        wants_all_logits = state.split == "predict" and state.arguments["forward"] is None
        if not self._heads or wants_all_logits:
            return (yield)
        with self._heads.lazy():
            output = yield
        return self._heads.finish(output, state.split)

    @hookimpl(tryfirst=True)
    def on_step_end(self) -> None:
        if self._heads:
            self._heads.settle()

    @hookimpl(tryfirst=True)
    def on_record(self) -> None:
        self.on_step_end()  # For those that a validation has left.
