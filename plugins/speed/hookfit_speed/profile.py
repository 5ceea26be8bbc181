"""Where a run's time went."""

import inspect
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import torch

from hookfit import Batch, Hooks, State, hookimpl, hookspecs
from hookfit_speed.wrapper import DataWrapper

_STAGES = ("data", "forward", "backward", "optimizer", "validation")
_PLUGIN = "plugin "
_END = object()

HookWrapper = Generator[None, Any, Any]


class Profile:
    """Print, as the run ends, the time it spent on each stage and in each plugin.

    On an accelerator it waits for the device around every part, which slows the run.

    Attributes:
        seconds: The parts of the latest run: "data", "forward", "backward", "optimizer",
            "validation", "plugin <name>" and "other". No second is counted twice.

    Example:
        fit(model, data, steps=200, plugins=["csv", Profile()])
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        # Identifies the profiled run. An evaluate() call inside it has other Hooks.
        self._hooks: Hooks | None = None
        self._clock = _Clock(torch.device("cpu"))

    # Set up here, before the engine adds its waits for other processes to on_gradients hooks.
    # Set up any later, the profile would count those waits as the plugins' time.
    @hookimpl
    def transform_model(self, state: State) -> None:
        if state.training:
            self._hooks, self._clock = state.hooks, _Clock(state.device)
            own = [name for name, plugin in state.hooks.plugins.items() if plugin is self]
            state.hooks.intercept(partial(_timed_hook, self._clock, own))
            state.add_cleanup(partial(setattr, self, "_hooks", None))

    # Last, so that the time in other plugins' data wrappers counts as data.
    @hookimpl(trylast=True)
    def transform_data(self, state: State, data: Iterable[Batch]) -> Iterable[Batch] | None:
        return _TimedData(data, self._clock) if state.training else None

    # First, so that other plugins' on_fit_start hooks are timed.
    @hookimpl(tryfirst=True)
    def on_fit_start(self, state: State) -> None:
        self._clock.restart()
        # Cleanups run after all on_fit_end hooks, so the report includes a final save.
        state.add_cleanup(partial(self._report, state))

    @hookimpl(wrapper=True)
    def run_forward(self, state: State) -> HookWrapper:
        return (yield from self._stage(state, "forward" if state.training else "validation"))

    @hookimpl(wrapper=True)
    def run_backward(self, state: State) -> HookWrapper:
        return (yield from self._stage(state, "backward"))

    @hookimpl(wrapper=True)
    def run_optimizer(self, state: State) -> HookWrapper:
        return (yield from self._stage(state, "optimizer"))

    @hookimpl(wrapper=True)
    def run_validation(self, state: State) -> HookWrapper:
        return (yield from self._stage(state, "validation"))

    @hookimpl
    def on_step_end(self) -> None:
        self._clock.steps += 1

    def _stage(self, state: State, name: str) -> HookWrapper:
        if state.hooks is not self._hooks:
            return (yield)
        outer = self._clock.switch(name)
        try:
            return (yield)
        finally:
            self._clock.switch(outer)

    def _report(self, state: State) -> None:
        clock = self._clock
        clock.switch("other")
        plugins = [_PLUGIN + name for name, each in state.hooks.plugins.items() if each is not self]
        plugins.sort(key=lambda name: -clock.seconds.get(name, 0.0))
        self.seconds = {
            name: clock.seconds.get(name, 0.0) for name in (*_STAGES, *plugins, "other")
        }
        state.print(_table(self.seconds, clock.steps))


class _Clock:
    """Adds up the time of each part. Exactly one part is running at any moment."""

    def __init__(self, device: torch.device) -> None:
        self._device = device if device.type not in ("cpu", "meta") else None
        self._part = "other"
        self.restart()

    def restart(self) -> None:
        self.seconds: dict[str, float] = {}
        self.steps = 0
        self._since = perf_counter()

    def switch(self, part: str) -> str:
        """Start timing `part`, and return the part that was running."""
        if self._device is not None:
            torch.accelerator.synchronize(self._device)
        now, before = perf_counter(), self._part
        self.seconds[before] = self.seconds.get(before, 0.0) + now - self._since
        self._part, self._since = part, now
        return before

    def call(self, part: str, function: Callable[..., Any], *values: Any) -> Any:
        outer = self.switch(part)
        try:
            return function(*values)
        finally:
            self.switch(outer)


class _TimedData(DataWrapper):
    def __init__(self, data: Iterable[Batch], clock: _Clock) -> None:
        super().__init__(
            data, lambda batches: _until_end(partial(clock.call, "data", next, batches, _END))
        )
        self._clock = clock

    def __iter__(self) -> Iterator[Batch]:
        return self._clock.call("data", super().__iter__)  # type: ignore[no-any-return]


def _until_end(take: Callable[[], Batch]) -> Iterator[Batch]:
    # iter(take, _END) would compare each batch with ==, which arrays answer element by element.
    while (batch := take()) is not _END:
        yield batch


def _timed_hook(
    clock: _Clock, own: list[str], plugin: str, hook: str, function: Callable[..., Any]
) -> Callable[..., Any]:
    """Wrap a hook so that its time counts for its plugin. `own` has the profiler's names."""
    part = _PLUGIN + plugin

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


def _table(seconds: dict[str, float], steps: int) -> str:
    total = sum(seconds.values())
    title = f"Profile of {steps} step{'s' * (steps != 1)}"
    width = max(len(title), *(len(name) + 2 for name in seconds))
    lines = [f"{title:<{width}}  {'seconds':>9}  {'share':>6}  {'ms/step':>9}"]
    for name, spent in {**seconds, "total": total}.items():
        each = f"{1000 * spent / steps:.3f}" if steps else "-"
        lines.append(f"  {name:<{width - 2}}  {spent:9.3f}  {spent / (total or 1):6.1%}  {each:>9}")
    return "\n".join(lines)
