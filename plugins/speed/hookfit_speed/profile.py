"""Where a run's time went, and how much memory and arithmetic it needed."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from torch.profiler import record_function

from hookfit import Batch, Hooks, State, UsageError, hookimpl
from hookfit.toolkit import check_flag, check_number
from hookfit_speed.profile_clock import PLUGIN, Clock, HookWrapper, TimedData, timed_hook
from hookfit_speed.profile_report import PeakMemory, flops_lines, time_table
from hookfit_speed.recording import Operators, Trace, is_profiler_busy

_STAGES = ("data", "forward", "backward", "optimizer", "validation")
# Step 1 warms up, and step 2 gives a time that can stand in for a step that is not timed.
_COUNTED_STEPS = (3, 10, 30, 100)


class Profile:
    """Print, as the run ends, where its time went, its peak memory and the FLOP/s it achieved.

    It changes no result. On an accelerator it waits for the device around every part, which slows
    the run. Steps are numbered from the start of the call, also after a resume.

    Args:
        flops: Count the floating-point operations of steps 3, 10, 30 and 100.
        trace: A file inside `run_dir`, such as "trace.json", for a `torch.profiler` trace.
        trace_after: How many steps come before the trace.
        trace_steps: How many steps the trace has.

    Attributes:
        seconds: The parts of the latest run: "data", "forward", "backward", "optimizer",
            "validation", "plugin <name>" and "other". No second is counted twice.

    Example:
        fit(model, data, steps=200, plugins=["csv", Profile(trace="trace.json")])
    """

    reports_only = True

    def __init__(
        self,
        *,
        flops: bool = True,
        trace: str | os.PathLike[str] | None = None,
        trace_after: int = 3,
        trace_steps: int = 3,
    ) -> None:
        is_path = isinstance(trace, (str, os.PathLike)) and Path(trace).suffix == ".json"
        if trace is not None and not is_path:
            raise UsageError(
                f"Profile has trace={trace!r}. Pass the name of a .json file, such as 'trace.json'."
            )
        self.flops, self.trace = check_flag("flops", flops, owner="Profile"), trace
        self.trace_after = check_number(
            "trace_after", trace_after, whole=True, at_least=2, owner="Profile"
        )
        self.trace_steps = check_number(
            "trace_steps", trace_steps, whole=True, at_least=1, owner="Profile"
        )
        # Identifies the profiled run. An evaluate() call inside it has other Hooks.
        self._hooks: Hooks | None = None
        self._clock = Clock(torch.device("cpu"), perf_counter)
        self._reset(samples=0)

    @property
    def peak_memory(self) -> int | None:
        """In bytes, of the tensors on an accelerator, or else of the whole process."""
        return self._peak_memory

    @property
    def flops_per_step(self) -> float | None:
        """This process's FLOPs in a step of the latest run. None if no step was counted."""
        return self._flops_per_step

    @property
    def flops_per_s(self) -> float | None:
        """`flops_per_step` over the time of a step and its data, from the second step on."""
        return self._flops_per_s

    @property
    def uncounted(self) -> list[str]:
        """The operators whose FLOPs are unknown. If there are any, the counts are lower bounds."""
        return self._uncounted

    @property
    def trace_path(self) -> Path | None:
        """The trace that this process wrote in the latest run, or None."""
        return self._trace_path

    def _reset(self, samples: int) -> None:
        self.seconds: dict[str, float] = {}
        self._peak_memory: int | None = None
        self._flops_per_step: float | None = None
        self._flops_per_s: float | None = None
        self._uncounted: list[str] = []
        self._trace_path: Path | None = None
        self._steps = 0
        self._first_samples = self._samples = samples
        self._counting: Operators | None = None
        self._counted: list[tuple[Operators, int]] = []  # Each with the samples of its step.
        self._tracing: Trace | None = None
        self._why_no_trace = f"the run did not get past step {self.trace_after}"

    # Set up here, before the engine adds its waits for other processes to on_gradients hooks.
    # Set up any later, the profile would count those waits as the plugins' time.
    @hookimpl
    def transform_model(self, state: State) -> None:
        if state.training:
            self._hooks, self._clock = state.hooks, Clock(state.device, perf_counter)
            own = [name for name, plugin in state.hooks.plugins.items() if plugin is self]
            state.hooks.intercept(partial(timed_hook, self._clock, own))
            state.add_cleanup(partial(setattr, self, "_hooks", None))

    # Last, so that the time in other plugins' data wrappers counts as data.
    @hookimpl(trylast=True)
    def transform_data(self, state: State, data: Iterable[Batch]) -> Iterable[Batch] | None:
        return TimedData(data, self._clock) if state.training else None

    # First, so that other plugins' on_fit_start hooks are timed.
    @hookimpl(tryfirst=True)
    def on_fit_start(self, state: State) -> None:
        self._reset(state.samples)
        memory = PeakMemory(state.device)
        self._clock.restart()
        # Cleanups run after all on_fit_end hooks, so the report includes a final save.
        state.add_cleanup(partial(self._report, state, memory))

    # First, because this is where a step starts.
    @hookimpl(tryfirst=True)
    def transform_batch(self, state: State) -> None:
        clock = self._clock
        if state.training and not clock.is_in_step:
            if self.flops and self._steps + 1 in _COUNTED_STEPS and not is_profiler_busy():
                with clock.stopped():
                    self._counting, clock.is_recording = Operators(), True
            clock.start_step()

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
        # A validation between traced steps would be slowed, and would make the file huge.
        paused = self._tracing if state.hooks is self._hooks else None
        if paused:
            paused.set_recording(False)
        try:
            return (yield from self._stage(state, "validation"))
        finally:
            if paused:
                paused.set_recording(True)

    # First, so that a step does not include what other plugins do between steps.
    @hookimpl(tryfirst=True)
    def on_step_end(self, state: State) -> None:
        self._clock.end_step()
        self._steps += 1
        samples, self._samples = state.samples - self._samples, state.samples
        if (counted := self._stop_counting()) and samples:
            self._counted.append((counted, samples))
        if self._steps == self.trace_after + self.trace_steps:
            self._stop_tracing(state)
        elif self._steps == self.trace_after and self.trace is not None:
            self._start_tracing(state)

    def _stage(self, state: State, name: str) -> HookWrapper:
        if state.hooks is not self._hooks:
            return (yield)
        outer = self._clock.switch(name)
        try:
            with record_function(name) if self._tracing and state.training else nullcontext():
                return (yield)
        finally:
            self._clock.switch(outer)

    def _stop_counting(self) -> Operators | None:
        counting, self._counting = self._counting, None
        if counting:
            with self._clock.stopped():
                self._clock.is_recording = False
                counting.stop()
        return counting

    def _start_tracing(self, state: State) -> None:
        if is_profiler_busy():
            self._why_no_trace = "another torch profiler was running"
        elif state.step != state.total_steps:
            with self._clock.stopped():
                self._tracing, self._clock.is_recording = Trace(state.device), True

    def _stop_tracing(self, state: State) -> None:
        tracing, self._tracing = self._tracing, None
        if tracing is None or self.trace is None:
            return
        path = state.run_dir / self.trace
        if rank := state.world.rank:
            path = path.with_name(f"{path.stem}.rank{rank}.json")
        with self._clock.stopped():
            self._clock.is_recording = False
            try:
                tracing.write(path)
                self._trace_path = path
            except OSError as error:  # A trace is not worth the run.
                self._why_no_trace = f"{path} cannot be written ({error})"

    def _report(self, state: State, memory: PeakMemory) -> None:
        self._stop_counting()  # The run may have ended inside a step or a trace.
        self._stop_tracing(state)
        seconds, self._peak_memory = self._clock.seconds(), memory.read()
        plugins = [PLUGIN + name for name, each in state.hooks.plugins.items() if each is not self]
        plugins.sort(key=lambda name: -seconds.get(name, 0.0))
        self.seconds = {name: seconds.get(name, 0.0) for name in (*_STAGES, *plugins, "other")}
        lines = [time_table(self.seconds, self._steps), memory.line(self._peak_memory)]
        if self.flops:
            lines += self._sum_up_flops()
        if self.trace is not None:
            lines.append(f"Trace: {self._trace_path or 'none, since ' + self._why_no_trace}")
        state.print("\n".join(lines))

    def _sum_up_flops(self) -> list[str]:
        """Done after the run, because reading a large model's events takes seconds."""
        counted, self._counted = self._counted, []
        if not counted:
            return ["Compute: not counted. It needs 3 steps, and no other torch profiler running."]
        from hookfit_speed.flops import count_flops  # torch's counter is slow to import.

        counts = [count_flops(operators.events()) for operators, _ in counted]
        samples = [samples for _, samples in counted]
        # By the sample, because a counted step may have had an epoch's short last batch.
        run_samples = self._samples - self._first_samples
        total = sum(each.flops for each in counts) * run_samples / sum(samples)
        self._flops_per_step = total / self._steps
        seconds = self._clock.seconds_per_step()
        self._flops_per_s = self._flops_per_step / seconds if seconds else None
        self._uncounted = sorted({name for each in counts for name in each.missed})
        per_sample = [each.flops / size for each, size in zip(counts, samples, strict=True)]
        return flops_lines(self._flops_per_step, self._flops_per_s, self._uncounted, per_sample)
