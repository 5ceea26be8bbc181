"""Choosing the speed plugins by timing them on the run's own model and batch."""

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from hookfit import Batch, Hooks, Output, ResumeError, State, UsageError, hookimpl
from hookfit.toolkit import (
    check_flag,
    check_listed_once,
    check_number,
    is_sharded,
    uncompiled,
    warn_inexact,
)
from hookfit_speed.amp import as_float32
from hookfit_speed.fast_batches import FastBatches, FastLoader
from hookfit_speed.pinning import can_pin
from hookfit_speed.process_settings import can_keep_memory
from hookfit_speed.tuning import report
from hookfit_speed.tuning.candidates import Candidate, find_candidates
from hookfit_speed.tuning.choice import (
    EXACT,
    PLUGINS,
    Choice,
    Switchboard,
    as_code,
    lower_precision,
)
from hookfit_speed.tuning.loading import batching_seconds, prefetched_once_chosen
from hookfit_speed.tuning.page_faults import FaultWatch
from hookfit_speed.tuning.precision_watch import PrecisionWatch, Progress
from hookfit_speed.tuning.search import Search
from hookfit_speed.tuning.skipping import NAMES as SKIPPING
from hookfit_speed.tuning.skipping import Skipping
from hookfit_speed.wrapper import DataWrapper, change_wrapped_data

_VERSION = 3  # Version 2 has no "skipping", and version 1 no "precision_watch" either.


class Autotune:
    """Time the speed plugins before the first update, and train with those that pay.

    It prints what it chose, the gain, and the plain plugins that do the same. The search leaves no
    trace, the choice is saved with the run, and everything is put back when the run ends. A lower
    precision is checked again as the run goes, and gives way to float32 once it is not enough.
    On text, it also leaves out the padding and the logits that cannot change a result.

    Args:
        exact: Take only what leaves the weights bit for bit as they are without Autotune.
        without: Names of plugins not to try, such as "amp". Those that the run lists itself are
            never tried.
        seconds: The most that the search may take. The default is 5% of the run, or 5 seconds if
            the run's length is not known.

    Attributes:
        choice: The arguments of each chosen plugin by its name, or None before the search.
            A precision that was given up is no longer in it.

    Example:
        fit(model, data, optimizer=optimizer, epochs=10, plugins=["autotune"])
    """

    harmless_arguments = ("seconds",)  # A resume does not search.

    def __init__(
        self,
        *,
        exact: bool = False,
        without: str | Iterable[str] = (),
        seconds: float | None = None,
    ) -> None:
        self.exact = check_flag("exact", exact, owner="Autotune")
        names: list[Any] = list(without) if isinstance(without, (list, tuple, set)) else [without]
        for name in names:
            if not isinstance(name, str) or name not in PLUGINS:
                raise UsageError(
                    f"Autotune(without=) got {name!r}, which it never tries. "
                    f"Pass any of: {', '.join(PLUGINS)}."
                )
        self.without: list[str] = sorted(names)
        if seconds is not None:
            seconds = check_number("seconds", seconds, above=0, owner="Autotune")
        self.seconds = seconds
        self.reports_only = self.exact  # Then a resume may add or drop it without a warning.
        self.choice: Choice | None = None
        self._device = ""  # The type of the device that the choice was made for.
        self._progress = Progress()
        self._skippings: dict[Hooks, Skipping] = {}  # By run: a hook may call `evaluate`.
        self._skipped: dict[str, Any] = {}  # The state of the latest run's, once that has ended.
        self._release()

    def _release(self) -> None:
        self._run: Hooks | None = None
        self._model: nn.Module | None = None
        self._board: Switchboard | None = None
        self._fast_loaders: dict[str, FastLoader] = {}  # By split.
        self._lazy_at: int | None = None  # The step that first met a lazy module.
        self._plain_predictions = False
        self._faults: FaultWatch | None = None
        self._precision: PrecisionWatch | None = None

    def plugins(self) -> list[Any]:
        """New plain plugins that do what was chosen, for a run that needs no search."""
        if self.choice is None:
            raise UsageError("Autotune has chosen nothing yet. Call plugins() after fit().")
        return [PLUGINS[name](**arguments) for name, arguments in self.choice.items()]

    def _ruled_out(self, state: State) -> set[str]:
        listed = state.hooks.plugins.values()
        names = {name for name, kind in PLUGINS.items() if any(isinstance(x, kind) for x in listed)}
        if uncompiled(state.model) is not state.model:
            names.add("compile")
        return names | set(self.without) | (PLUGINS.keys() - EXACT if self.exact else set())

    # Last, so that trials go through what other plugins wrap around the model.
    @hookimpl(trylast=True)
    def transform_model(self, state: State, model: nn.Module) -> None:
        check_listed_once(state, Autotune, "Keep one.")
        skipping = self._skippings[state.hooks] = Skipping(state, self._ruled_out(state))
        state.add_cleanup(lambda: self._skippings.pop(state.hooks))
        if state.training:
            self._release()
            self._run, self._model, self.choice = state.hooks, uncompiled(model), None
            state.add_cleanup(self._release)
            state.add_cleanup(lambda: setattr(self, "_skipped", skipping.state_dict()))

    # Last, so that plugins that divide or rebuild the loader get a plain DataLoader.
    @hookimpl(trylast=True)
    def transform_data(self, state: State, data: Iterable[Batch]) -> Iterable[Batch]:
        ruled_out, skipping = self._ruled_out(state), self._skippings[state.hooks]
        if "fast-batches" not in ruled_out:
            data = FastBatches().transform_data(state, data)
        if state.hooks is not self._run:
            return data
        inner = data
        while isinstance(inner, DataWrapper):
            inner = inner.dataset
        if isinstance(inner, FastLoader):
            self._fast_loaders[state.split] = inner
        device, host_copies = state.device, skipping.trimmer.host_copies
        if "trim-padding" not in ruled_out:
            data = host_copies.moving(data, device, lambda: "trim-padding" in (self.choice or ()))
        if "prefetch" in ruled_out or not can_pin(device):
            return data
        return change_wrapped_data(
            data, lambda each: prefetched_once_chosen(each, device, self._prefetches)
        )

    def _prefetches(self) -> bool:
        return "prefetch" in (self.choice or ())

    @hookimpl
    def on_fit_start(self, state: State) -> None:
        if self.choice is None:
            return
        if self._device != state.device.type:  # The engine warns that this resume is not exact.
            self.choice = None
            return
        ruled_out = self._ruled_out(state)
        if lost := [name for name in self.choice if name in ruled_out and name not in EXACT]:
            warn_inexact(
                f"Autotune had chosen {', '.join(lost)}, which it may not use in this run."
            )
        kept = {name: each for name, each in self.choice.items() if name not in ruled_out}
        kept.pop("fast-batches", None)
        self._adopt(state, kept, "going on with the choice of the saved run.", {})

    # Last, so that it sees the batch as the model will.
    @hookimpl(trylast=True)
    def transform_batch(self, state: State, batch: Batch) -> None:
        skipping = self._skippings[state.hooks]
        if state.hooks is not self._run and skipping.choice is None:
            if not skipping.choose(state, batch):
                state.hooks.retire(self, "transform_batch", "run_forward")
        elif state.training and self.choice is None:
            self._choose(state, batch)
        else:
            skipping.prepare(state, batch)
            if state.training:
                self._watch(state, batch)
        if state.training:
            skipping.start_batch(state)

    def _watch(self, state: State, batch: Batch) -> None:
        if self._faults is not None:
            self._watch_faults(state, self._faults)
        if self._precision is not None:
            self._watch_precision(state, batch, self._precision)

    def _drop_what_is_not_skipped(self, state: State) -> None:
        assert self.choice is not None
        dropped = set(SKIPPING) - set(self._skippings[state.hooks].choice or ())
        self.choice = {name: self.choice[name] for name in self.choice if name not in dropped}

    def _watch_faults(self, state: State, watch: FaultWatch) -> None:
        assert self.choice is not None
        if faults := watch.costly_faults(state):
            self.choice = self.choice | {"keep-memory": {}}
            self._switch(state, self.choice)
            state.print(
                f"Autotune: KeepMemory() is added, as a step causes {faults:,} page faults."
            )
        if faults or watch.is_done:
            self._faults = None
            self._retire_idle_hooks(state)

    def _watch_precision(self, state: State, batch: Batch, watch: PrecisionWatch) -> None:
        assert self.choice is not None
        errors = watch.lasting_errors(state, batch)
        if errors is None:
            return
        dropped = lower_precision(self.choice)
        self.choice = {name: self.choice[name] for name in self.choice if name not in dropped}
        self._switch(state, self.choice)
        self._precision = None
        self._retire_idle_hooks(state)
        state.print(report.back_to_float32(state.step, dropped, errors.gradients))

    def _choose(self, state: State, batch: Batch) -> None:
        assert self._model is not None
        self._progress = Progress()
        ruled_out, obstacle = self._ruled_out(state), _obstacle(state)
        tensors = (*state.model.parameters(), *state.model.buffers())
        if any(map(is_lazy, tensors)) and self._lazy_at is None and state.world.size == 1:
            self._lazy_at = state.step
        if self._lazy_at == state.step:  # This step gives the lazy modules their shapes.
            return
        if obstacle:
            return self._adopt(state, {}, f"nothing was timed: {obstacle}.", {})
        if self._lazy_at is not None:
            ruled_out.add("channels-last")  # ChannelsLast itself refuses lazy convolutions.
        loader = self._fast_loaders.get("train")
        skipping = self._skippings[state.hooks]
        counted = skipping.choose(state, batch)
        if skipping.to_time:  # Batches of tokens are small, and their lengths are needed here.
            ruled_out.add("prefetch")
        search = Search(state, self._model, batch, skipping, self.seconds)
        if search.budget.is_tight and self._may_keep_memory(state):
            # Page faults would take much of each trial, and of each step of a model this large.
            search.keep_untimed(Candidate("keep-memory"))
            self._switch(state, search.choice)
        one_shape = loader is not None and not (skipping.to_time or "trim-padding" in counted)
        obstacle = search.run(find_candidates(state, ruled_out, one_shape, skipping.to_time))
        if obstacle:
            headline = f"nothing was timed: {obstacle}."
        else:
            slow, fast = (0.0, 0.0) if loader is None else batching_seconds(loader)
            batches = state.settings["accumulate"]
            plain_s = search.plain_s + batches * (fast if "fast-batches" in ruled_out else slow)
            tuned_s = search.tuned_s + batches * fast
            headline = report.gain(plain_s, tuned_s, search.spent_s, search.budget.updates)
        choice = counted | search.choice
        self._adopt(state, choice, headline, skipping.verdicts | search.verdicts)
        if state.resumed and state.step > 1 and choice.keys() - EXACT:
            warn_inexact("the saved run had no choice of Autotune for this device.")

    def _may_keep_memory(self, state: State) -> bool:
        is_open = state.device.type == "cpu" and "keep-memory" not in self._ruled_out(state)
        # Groups have ever new shapes, so the blocks that were kept would pile up unused.
        is_open &= not self._skippings[state.hooks].trimmer.trims_in_training
        return is_open and all(state.world.gather(can_keep_memory()))

    def _switch(self, state: State, choice: Choice) -> None:
        if self._board is None:
            self._board = Switchboard(state)
            state.add_cleanup(self._board.close)
        self._board.switch(choice)

    def _adopt(self, state: State, choice: Choice, headline: str, verdicts: dict[str, str]) -> None:
        is_served = any(state.world.gather(bool(self._fast_loaders)))
        if is_served and "fast-batches" not in self._ruled_out(state):
            choice = {"fast-batches": {}} | choice
            verdicts = {as_code("fast-batches", {}): "kept: needs no timing"} | verdicts
        self._switch(state, choice)
        self.choice, self._device = choice, state.device.type
        skipping = self._skippings[state.hooks]
        skipping.adopt(state, choice)
        if choice.keys() & {"amp", "channels-last"}:
            self._plain_predictions = _reads_predictions(state)
        if "keep-memory" not in choice and self._may_keep_memory(state):
            self._faults = FaultWatch(state)
        if lower_precision(choice):
            assert self._model is not None
            self._precision = PrecisionWatch(self._model, choice, skipping, self._progress)
        self._retire_idle_hooks(state)
        state.print(report.report(headline, verdicts, choice))

    def _retire_idle_hooks(self, state: State) -> None:
        """Hooks that do nothing would still slow a small model down."""
        assert self.choice is not None
        wraps_forward = bool(self.choice.keys() & {"amp", "channels-last", "compile"})
        is_fused, watches_precision = "fused-optimizer" in self.choice, self._precision is not None
        skips, trims = bool(self.choice.keys() & SKIPPING), "trim-padding" in self.choice
        has_work = {
            "transform_batch": self._faults is not None or watches_precision or skips,
            "run_forward": wraps_forward or watches_precision or skips,
            "run_backward": trims,
            "on_gradients": is_fused or trims,
            "run_optimizer": trims,
            "run_validation": skips,
            "on_step_end": is_fused or watches_precision or skips,
        }
        state.hooks.retire(self, *(hook for hook in has_work if not has_work[hook]))

    # Outermost, as in AMP, so that other plugins' wrappers run under autocast too.
    @hookimpl(wrapper=True, tryfirst=True)
    def run_forward(self, state: State, batch: Batch) -> Generator[None, Output, Output]:
        board, skipping = self._board, self._skippings[state.hooks]
        if board is None or state.hooks is not self._run:
            with skipping.forward(state, batch, {}):
                output = yield
            return skipping.finish(state, output)
        with board.autocast(), board.compiled(), skipping.forward(state, batch, {}):
            output = yield
        output = skipping.finish(state, output)
        if self._precision is not None and state.training and isinstance(output, Output):
            self._precision.note_loss(state, output.loss)
        is_unusual = "amp" in board.choice or "channels-last" in board.choice
        is_read = self._plain_predictions or not state.training
        if not (is_unusual and is_read and isinstance(output, Output)):
            return output
        # Metrics were written for float32 and the usual layout: they may call numpy() or view().
        return output.replace(prediction=tree_map_only(Tensor, _as_usual, output.prediction))

    @hookimpl(wrapper=True)
    def run_backward(self, state: State) -> Generator[None, None, None]:
        with self._skippings[state.hooks].backward():
            return (yield)

    @hookimpl(wrapper=True, tryfirst=True)
    def run_optimizer(
        self, state: State, closure: Callable[[], Tensor]
    ) -> Generator[None, None, None]:
        self._skippings[state.hooks].mend_step(state, closure)
        return (yield)

    @hookimpl(trylast=True)
    def on_gradients(self, state: State) -> None:
        self._skippings[state.hooks].trimmer.note_reads(state)
        if self._board is not None and self._board.fusion is not None:
            self._board.fusion.start_step()

    @hookimpl(tryfirst=True)
    def on_step_end(self, state: State) -> None:
        if self._board is not None and self._board.fusion is not None:
            self._board.fusion.end_step()
        if self._precision is not None:
            self._precision.end_step(state)
        if self.choice and self.choice.keys() & SKIPPING:
            self._skippings[state.hooks].end_step(state)
            self._drop_what_is_not_skipped(state)

    @hookimpl(wrapper=True)
    def run_validation(self, state: State) -> Generator[None, None, None]:
        yield
        self._skippings[state.hooks].settle()

    @hookimpl
    def on_fit_end(self, error: BaseException | None) -> None:
        suspects = [name for name in self.choice or () if name not in EXACT]
        if suspects and isinstance(error, Exception):
            vars(error).setdefault("__notes__", []).append(
                f"Autotune had chosen {', '.join(suspects)} by a trial of one batch, without other "
                f"plugins. If that is the cause, pass Autotune(without={suspects})."
            )

    def state_dict(self) -> dict[str, Any]:
        if self.choice is None:
            return {}
        skipping = self._skippings[self._run].state_dict() if self._run else self._skipped
        return {
            "version": _VERSION,
            "device": self._device,
            "choice": self.choice,
            "precision_watch": asdict(self._progress),
            "skipping": skipping,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if not saved:
            return
        if saved["version"] > _VERSION:
            raise ResumeError(
                "The snapshot has a choice from a newer Autotune. Upgrade hookfit-speed, or search "
                "again with restore=Restore(without=['Autotune'])."
            )
        self._device = saved["device"]
        self.choice = {name: dict(arguments) for name, arguments in saved["choice"].items()}
        self._progress = Progress(**saved.get("precision_watch", {}))
        self._skipped = saved.get("skipping", {})
        if self._run and self._skipped:
            self._skippings[self._run].load_state_dict(self._skipped)


def _obstacle(state: State) -> str | None:
    """Why a trial step could not be undone, if it could not."""
    tensors = (*state.model.parameters(), *state.model.buffers())
    if any(map(is_sharded, tensors)):
        return "the model is sharded"
    if any(isinstance(m, nn.parallel.DistributedDataParallel) for m in state.model.modules()):
        return "the model is inside torch's DistributedDataParallel"
    return "the model has a lazy module" if any(map(is_lazy, tensors)) else None


def _reads_predictions(state: State) -> bool:
    """Whether anything gets the predictions of training batches. A copy of large logits is slow."""
    return bool(state.hooks.plugins_with("on_batch_end") or state.arguments["metrics"])


def _as_usual(tensor: Tensor) -> Tensor:
    return as_float32(tensor.contiguous() if tensor.ndim > 3 else tensor)
