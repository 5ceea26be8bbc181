"""The clock of `Profile`, and the wrappers that make data and hooks run on it."""

import inspect
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from hookfit import Batch, hookspecs
from hookfit_speed.wrapper import DataWrapper

PLUGIN = "plugin "
_END = object()

HookWrapper = Generator[None, Any, Any]


class Repeats:
    """The times of work that recurs, which is a step or the fetch of a batch.

    Attributes:
        recorded: How many repeats ran under torch's profiler, and so were not timed.
    """

    def __init__(self) -> None:
        self.timed = self.recorded = 0
        self._seconds: dict[str, float] = {}

    def add(self, before: dict[str, float], after: dict[str, float]) -> None:
        self.timed += 1
        if self.timed > 1:  # The first one includes warming up and compiling.
            for part, seconds in after.items():
                self._seconds[part] = self._seconds.get(part, 0.0) + seconds - before.get(part, 0.0)

    def mean(self) -> dict[str, float]:
        return {part: seconds / (self.timed - 1) for part, seconds in self._seconds.items()}


class Clock:
    """Adds up the time of each part. Exactly one part is running at any moment.

    Attributes:
        is_recording: Whether torch's profiler is slowing the run. Steps and fetches then count as
            if they had taken the mean time of the others.
    """

    def __init__(self, device: torch.device, now: Callable[[], float]) -> None:
        self._device = device if device.type not in ("cpu", "meta") else None
        self._now, self._part = now, "other"
        self.is_recording = False
        self.restart()

    def restart(self) -> None:
        self._seconds: dict[str, float] = {}
        self._before_step: dict[str, float] | None = None
        self.steps, self.fetches = Repeats(), Repeats()
        self._since = self._now()

    def switch(self, part: str) -> str:
        """Start timing `part`, and return the part that was running."""
        if self._device is not None:
            torch.accelerator.synchronize(self._device)
        self._add_elapsed()
        before, self._part = self._part, part
        return before

    def _add_elapsed(self) -> None:
        now = self._now()
        self._seconds[self._part] = self._seconds.get(self._part, 0.0) + now - self._since
        self._since = now

    def call(self, part: str, function: Callable[..., Any], *values: Any) -> Any:
        outer = self.switch(part)
        try:
            return function(*values)
        finally:
            self.switch(outer)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self._add_elapsed()
        try:
            yield
        finally:
            self._since = self._now()

    def fetch(self, batches: Iterator[Batch]) -> Batch:
        outer = self.switch("data")
        before = dict(self._seconds)
        try:
            return next(batches, _END)
        finally:
            self.switch(outer)
            self._end_repeat(self.fetches, before)

    @property
    def is_in_step(self) -> bool:
        return self._before_step is not None

    def start_step(self) -> None:
        self._add_elapsed()
        self._before_step = dict(self._seconds)

    def end_step(self) -> None:
        self._add_elapsed()
        before, self._before_step = self._before_step, None
        self._end_repeat(self.steps, self._seconds if before is None else before)

    def _end_repeat(self, repeats: Repeats, before: dict[str, float]) -> None:
        if self.is_recording:
            self._seconds = before
            repeats.recorded += 1
        else:
            repeats.add(before, self._seconds)

    def seconds(self) -> dict[str, float]:
        self._add_elapsed()
        seconds: Any = Counter(self._seconds)
        for repeats in (self.steps, self.fetches):
            seconds.update({part: mean * repeats.recorded for part, mean in repeats.mean().items()})
        return dict(seconds)

    def seconds_per_step(self) -> float:
        """The mean time of a step and of fetching its batches, once the run has warmed up."""
        steps, fetches = (each.timed + each.recorded for each in (self.steps, self.fetches))
        return sum(self.steps.mean().values()) + sum(self.fetches.mean().values()) * fetches / steps


class TimedData(DataWrapper):
    def __init__(self, data: Iterable[Batch], clock: Clock) -> None:
        super().__init__(data, lambda batches: _until_end(partial(clock.fetch, batches)))
        self._clock = clock

    def __iter__(self) -> Iterator[Batch]:
        return self._clock.call("data", super().__iter__)  # type: ignore[no-any-return]


def _until_end(take: Callable[[], Batch]) -> Iterator[Batch]:
    # iter(take, _END) would compare each batch with ==, which arrays answer element by element.
    while (batch := take()) is not _END:
        yield batch


def timed_hook(
    clock: Clock, own: list[str], plugin: str, hook: str, function: Callable[..., Any]
) -> Callable[..., Any]:
    """Wrap a hook so that its time counts for its plugin. `own` has the profiler's names."""
    part = PLUGIN + plugin

    def wrap(*values: Any) -> HookWrapper:
        body = function(*values)
        try:
            clock.call(part, next, body)
            try:
                result = yield
            except BaseException as error:
                clock.call(part, body.throw, error)
            else:
                clock.call(part, body.send, result)
        except StopIteration as stop:
            return stop.value

    if plugin in own:
        return function
    if inspect.isgeneratorfunction(function):
        return wrap
    # If a plugin replaces a stage of the engine, the time counts for the stages that it runs.
    replaces = hook.startswith("run_") and hook in vars(hookspecs)
    return function if replaces else partial(clock.call, part, function)
