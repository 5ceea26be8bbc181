"""One optimizer's scheduler, with saving and resuming that need no pickle."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hookfit import UsageError
from hookfit_schedulers.groups import Settings, put, read_settings, write_settings

_SCALARS = (type(None), bool, int, float, str)
_MAPPINGS = (dict, OrderedDict, Counter)


class ResumableScheduler:
    """Resets an optimizer's groups to the settings in `start`, and builds a scheduler on it.

    Attributes:
        outline: The scheduler's class, arguments and first state, as text. A resume compares it
            with the saved one to tell whether the schedule has changed.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        factory: Callable[..., Any],
        options: Mapping[str, Any],
        start: Settings,
    ) -> None:
        self.optimizer, self.start = optimizer, start
        self._settings_before = read_settings(optimizer)
        write_settings(optimizer, start)
        try:
            self.scheduler = factory(optimizer, **options)
            _check_scheduler(self.scheduler, optimizer)
        except BaseException:
            write_settings(optimizer, self._settings_before)
            raise
        built = {"the scheduler": type(self.scheduler).__name__, **options}
        built |= {key: value for key, value in self._scheduler_state().items() if key not in built}
        self.outline = {key: repr(_outline(value)) for key, value in built.items()}

    def state_dict(self) -> dict[str, Any]:
        state = self._scheduler_state()
        storable = bool(state) and _is_plain(state)
        return {"start": self.start, "outline": self.outline, "state": state if storable else None}

    def resume(self, saved: Mapping[str, Any], count: int) -> str | None:
        """Continue from `saved`, after `count` steps. Returns how the schedule differs, or None."""
        for key, now in self.outline.items():
            if (then := saved["outline"].get(key, now)) != now:
                self.advance(count)
                self._restore_unscheduled()
                return f"{key} was {then:.60} and is now {now:.60}"
        if saved["state"] is None:
            self.advance(count)
        else:
            self.scheduler.load_state_dict(saved["state"])
        write_settings(self.optimizer, self._settings_before)
        return None

    def advance(self, count: int) -> None:
        """Step `count` times, without torch's warning that `optimizer.step()` must come first."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(count):
                self.scheduler.step()

    def _restore_unscheduled(self) -> None:
        """Restore the settings that no scheduler sets. Some optimizers keep state in them."""
        every = zip(self.optimizer.param_groups, self.start, self._settings_before, strict=False)
        for group, start, found in every:
            for key in found.keys() - {"lr"}:
                if _outline(group.get(key)) == _outline(start.get(key)):
                    put(group, key, found[key])

    def _scheduler_state(self) -> dict[str, Any]:
        return dict(getattr(self.scheduler, "state_dict", dict)())


def _check_scheduler(scheduler: Any, optimizer: Optimizer) -> None:
    kind = type(scheduler).__name__
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError(f"Schedule cannot step {kind}, which needs a score. Use Plateau(monitor).")
    if not callable(getattr(scheduler, "step", None)):
        raise UsageError(
            f"Schedule's factory returned a {kind}, which has no step(). Return a scheduler. For "
            "a function of the step, use Schedule(LambdaLR, lr_lambda=function)."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise UsageError(
            f"Schedule's factory returned a {kind} for another optimizer than the one it was "
            "given. Build it on the factory's first argument."
        )


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it without pickle."""
    if type(value) in _MAPPINGS:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in _SCALARS or isinstance(value, Tensor)


def _outline(value: Any) -> Any:
    """`value` without its functions and other objects, whose repr differs between processes."""
    if isinstance(value, Mapping):
        return {key: _outline(item) for key, item in value.items() if type(key) in _SCALARS}
    if isinstance(value, (list, tuple)):
        return list(map(_outline, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if type(value) in _SCALARS else None
