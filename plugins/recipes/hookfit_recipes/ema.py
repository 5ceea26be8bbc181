"""An exponential moving average of the weights."""

import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hookfit import State, UsageError, get_weights, hookimpl, set_weights
from hookfit.toolkit import check_flag, check_number, train_mode, whole
from hookfit_recipes.averages import Averages
from hookfit_recipes.live import LiveTensors, overwrite
from hookfit_recipes.patterns import check_all_match, check_patterns

_DEFAULT_DECAY = 0.999
_NO_AVERAGES = "EMA has no averages yet. Pass this instance to fit in plugins=."
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class EMA:
    """Keep a moving average of the model's weights, and validate with it.

    Parameters and running statistics are averaged. Other buffers, such as masks, are copied. A
    frozen parameter costs nothing: it is used as it is, until it trains.

    Training goes on with the model's own weights, and ends with them. `evaluate` and `predict`
    use the averages only for the trained model, and only until its weights are changed.

    Args:
        decay: The share of the average that each step keeps. The default warms up to 0.999, which
            suits a run of any length.
        warmup: Keep at most (1 + n) / (10 + n) after n steps, so that the start is soon forgotten.
            It is off by default if `decay` is given. With neither, a resumed run keeps its setting.
        only: Average only this part, such as "generator". It takes names as `Freeze` does.

    Example:
        ema = EMA()
        fit(model, data, val=val, epochs=10, plugins=[ema])
        ema.copy_to(model)
    """

    follows_weights = True  # When Rollback returns to earlier weights, the averages return too.

    def __init__(
        self,
        decay: float | None = None,
        *,
        warmup: bool | None = None,
        only: str | Sequence[str] | None = None,
    ) -> None:
        self._is_default = decay is None and warmup is None
        warmup = decay is None if warmup is None else warmup
        decay = _DEFAULT_DECAY if decay is None else decay
        self.decay = check_number("decay", decay, at_least=0, below=1, owner="EMA")
        self.warmup = check_flag("warmup", warmup, owner="EMA")
        self.only = None if only is None else check_patterns(only, "EMA's only=")
        self._reset(None)

    def describe_arguments(self) -> dict[str, Any]:
        """The settings in effect, which a resume may have taken from the saved run."""
        only = {} if self.only is None else {"only": self.only}
        return {"decay": self.decay, "warmup": self.warmup, **only}

    def _reset(self, model: nn.Module | None) -> None:
        self._model = None if model is None else weakref.ref(model)
        self._averages = Averages(self.only)
        self._updates = 0
        self._final_checksums: dict[str, int | None] | None = None

    @property
    def weights(self) -> dict[str, Tensor]:
        """The averages under the model's own names, in fp32 or wider. They are not copies.

        A frozen parameter is the trained model's own tensor, in its own dtype.
        """
        if not (weights := self._averages.gathered()):
            raise UsageError(_NO_AVERAGES)
        if (model := self._trained()) is not None:
            # In eval mode, an adapter may have merged into a frozen weight.
            merged = LiveTensors(model).merged_names() & weights.keys()
            unmerged = get_weights(model, gather=False) if merged else {}
            weights |= {name: unmerged[name] for name in merged - self._averages.tensors.keys()}
        return weights

    def applied(self) -> AbstractContextManager[None]:
        """A context in which the trained model has the averages. It then gets its own weights back.

        It serves in a hook and after the run. Before the first update it changes nothing. Under
        FSDP, every process must enter it.

        Example:
            with ema.applied(), torch.no_grad():
                images = model.generator(noise)
        """
        if (model := self._trained()) is None:
            raise UsageError(_NO_AVERAGES)
        return _swapped(model, self._averages.tensors) if self._updates else nullcontext()

    def copy_to(self, model: nn.Module) -> None:
        """Give the averages to `model`, which is the trained one or is built like it."""
        # The model keeps its extra state. The trained one also keeps layers that it has just got.
        needed = (
            ()
            if self._trained() is model
            else set(filter(self._averages.covers, LiveTensors(model).places))
        )
        kept = {name: value for name, value in get_weights(model).items() if name not in needed}
        set_weights(model, kept | self.weights)

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        if self.only is not None:
            names = list(state.model.state_dict())
            check_all_match(self.only, names, state.model, "EMA(only={!r})")
        self._reset(state.model)
        if self._is_default:
            self.warmup = True  # An earlier run may have resumed one without it.

    # Last, so that what other hooks thaw for this epoch starts its average from its frozen value.
    @hookimpl(trylast=True)
    def on_epoch_start(self, state: State) -> None:
        self._averages.start_thawed(state.optimizers)

    # First, so that what other hooks do to a buffer is not taken for the forward pass's work.
    @hookimpl(specname="on_step_end", tryfirst=True)
    def _observe_buffers(self, skipped: bool) -> None:
        if not skipped:
            self._averages.observe()

    # Last, so that the average includes what other hooks do to the weights, such as clamping.
    @hookimpl(trylast=True)
    def on_step_end(self, state: State, skipped: bool) -> None:
        if not skipped:
            done = self._updates
            decay = min(self.decay, (1 + done) / (10 + done)) if self.warmup else self.decay
            self._averages.update(state.model, decay)
            self._updates += 1
        self._averages.start_thawed(state.optimizers)

    # Outermost, so that other wrappers of validation see the averages too.
    @hookimpl(wrapper=True, tryfirst=True)
    def run_validation(self, state: State) -> Generator[None, None, None]:
        if not self._applies_to(state.model):
            return (yield)
        with self.applied():
            return (yield)

    # First, so that weights that scored best replace the latest averages.
    @hookimpl(optionalhook=True, tryfirst=True)
    def get_final_weights(self) -> dict[str, Tensor]:
        return self._averages.tensors

    @hookimpl
    def on_fit_end(self, state: State, error: BaseException | None) -> None:
        try:
            # Gathering needs every process, and after an error the others may have exited.
            if error is None or state.world.size == 1:
                self._averages.gather()
                self._final_checksums = _checksums(state.model)
        finally:
            self._averages.detach()

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "warmup": self.warmup, **self._averages.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._updates = saved["updates"]
        if self._is_default:
            self.warmup = saved.get("warmup", False)  # Up to 0.2.0, the default had no warm-up.
        self._averages.load_state_dict(saved, self._trained())

    def _trained(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def _applies_to(self, model: nn.Module) -> bool:
        if not self._updates or self._trained() is not model:
            return False
        if (final := self._final_checksums) is None:
            return True
        # If the caller has loaded other weights since training ended, score those instead.
        now = _checksums(model)
        return now.keys() == final.keys() and all(
            each is None or final[name] in (None, each) for name, each in now.items()
        )


@contextmanager
def _swapped(model: nn.Module, averages: Mapping[str, Tensor]) -> Iterator[None]:
    """Give the model the averages, and afterwards its own weights again."""
    live = LiveTensors(model)
    # Merging and unmerging round a frozen weight, so that is put back too.
    written = averages.keys() | live.merged_names()
    names = {place: name for name, place in live.places.items() if name in written}

    def write(values: Mapping[str, Tensor]) -> None:
        live.refresh()
        for name in values.keys() & names.values():
            overwrite(live.places[name].read(), values[name])

    # Write in train mode and score in eval mode, so that an adapter merges its averaged weights.
    for_scoring = _modes(model)
    with train_mode(model):
        for_writing = _modes(model)
        own = {name: place.read().detach().clone() for place, name in names.items()}
        try:
            write(averages)
            _set_modes(for_scoring)
            yield
        finally:
            _set_modes(for_writing)
            write(own)


def _modes(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def _set_modes(modes: Mapping[nn.Module, bool]) -> None:
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


def _checksums(model: nn.Module) -> dict[str, int | None]:
    """Sum each weight's bits as integers, which gives the same on any device and layout.

    A weight that an adapter has merged into gets None, since unmerging does not restore its bits.
    """
    live = LiveTensors(model)
    sums: dict[str, int | None] = dict.fromkeys(live.merged_names())
    for name, place in live.places.items():
        if name not in sums and (value := whole(place.read().detach())).is_floating_point():
            integers = _INTEGER_OF_SIZE.get(value.element_size(), torch.int64)
            sums[name] = int(value.reshape(-1).view(integers).sum())
    return sums
