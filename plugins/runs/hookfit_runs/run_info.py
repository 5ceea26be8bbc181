"""The RunInfo plugin."""

import signal
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any

from hookfit import HookfitWarning, Monitor, Record, State, UsageError, describe, hookimpl
from hookfit.toolkit import (
    Claim,
    check_listed_once,
    claim_path,
    hide_secrets,
    records_arguments,
    unused_name,
)
from hookfit_runs import run_file
from hookfit_runs.run_file import Info
from hookfit_runs.scores import Scores, agreed_modes
from hookfit_runs.surroundings import describe_surroundings

_STEP_RECORDS_EVERY_S = 5.0
_SIGN_OF_LIFE_EVERY_S = 60.0
_LONGEST_REASON = 2000


@records_arguments
class RunInfo:
    """Write what a run is, how it scores and how it ends to `run_dir/run.json`.

    `hookfit runs`, `hookfit diff` and `load_runs` read the file.

    Args:
        monitor: A record key such as "val/acc", whose best value the readers should show. A loss
            needs none, and neither does a key that another plugin of the run monitors.
        mode: "min" or "max", as for `Monitor`.

    Attributes:
        path: The file of the current or latest run.

    Example:
        fit(model, data, config={"width": 64}, run_dir="runs/wide", plugins=["run-info"])
    """

    reports_only = True
    path: Path

    def __init__(self, monitor: str | None = None, mode: str | None = None) -> None:
        if monitor is None and mode is not None:
            raise UsageError(f"RunInfo(mode={mode!r}) would be ignored. Pass monitor= as well.")
        self.monitor = None if monitor is None else Monitor(monitor, mode)
        self._step_record: dict[str, Any] = {}
        self._written_at = 0.0
        self._claim: Claim | None = None  # Only rank 0 has one, once the file is its own.

    def state_dict(self) -> dict[str, Any]:
        """The latest `step` record. A resumed run finds all its other scores in the history."""
        return dict(self._step_record)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._step_record = dict(saved)

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        check_listed_once(state, RunInfo, "Both would write run.json. List one.")
        if self.monitor:
            self.monitor.check(state)
        self.path = (state.run_dir / run_file.FILENAME).absolute()
        self._step_record, self._claim, self._has_warned = {}, None, False

    @hookimpl
    def on_fit_start(self, state: State) -> None:
        if state.world.rank != 0:
            return
        self._scores = Scores()
        records = [self._step_record, *state.history] if self._step_record else state.history
        self._scores.add(sorted(records, key=lambda record: record["step"]))
        try:
            claim = claim_path(state, self.path)
            self._info = self._begin(state, self._take_over_file(state))
            self._write(state)
        except OSError as error:
            raise UsageError(
                f"RunInfo cannot write {self.path}: {error.strerror}. "
                "Pass a run_dir= that you can write to."
            ) from error
        self._claim = claim

    @hookimpl
    def on_record(self, state: State, record: Record) -> None:
        if self.monitor:
            self.monitor.read(state, record)  # Raises if the record lacks the monitored key.
        if record["kind"] == "step":
            self._step_record = record
        if self._claim is None:
            return
        self._claim.check()
        self._scores.add([record])
        if record["kind"] != "step" or monotonic() - self._written_at >= _STEP_RECORDS_EVERY_S:
            self._update(state)

    @hookimpl
    def on_save_point(self, state: State) -> None:
        # A reader on another machine may have only the file's time to tell that the run is alive.
        if self._claim and monotonic() - self._written_at >= _SIGN_OF_LIFE_EVERY_S:
            self._claim.check()
            self._update(state)

    @hookimpl
    def on_fit_end(self, state: State, error: BaseException | None) -> None:
        if self._claim is not None and self._claim.is_held_by(state):
            self._info["status"], self._info["reason"] = _ending(state, error)
            self._has_warned = False  # There is no later try, so a failure here is news.
            self._update(state)

    def _take_over_file(self, state: State) -> Info | None:
        """What the file says, if it is this run's. Any other file is set aside."""
        if not self.path.exists():
            return None
        try:
            earlier = run_file.read(self.path)
        except UsageError as problem:
            why = str(problem)
        else:
            if state.resumed and earlier["run_id"] == state.run_id:
                return dict(hide_secrets(earlier))  # An earlier release hid less.
            why = f"{self.path} is from an earlier run."
        aside = self.path.rename(unused_name(self.path))
        state.print(f"{why} It is kept as {aside.name}.", file=sys.stderr)
        return None

    def _begin(self, state: State, earlier: Info | None) -> Info:
        settings = describe(state) | describe_surroundings(state)
        starts = [] if earlier is None else earlier["starts"]
        if starts and starts[-1].get("status") == "running":
            starts[-1]["status"] = "killed"
        start = {
            "time": run_file.now(),
            "step": state.step,
            "resumed": state.resumed,
            "changed": {} if earlier is None else _changes(earlier, settings),
        }
        return {
            "format": run_file.FORMAT,
            "run_id": state.run_id,
            "status": "running",
            "reason": None,
            "updated": start["time"],
            **{part: settings[part] for part in run_file.SETTINGS},
            "starts": [*starts, start],
            "modes": self._modes(state),
        }

    def _modes(self, state: State) -> dict[str, str]:
        """Which way is better for each key, according to the monitors that the plugins hold."""
        modes = agreed_modes(
            (value.key, str(value.mode))
            for plugin in state.hooks.plugins.values()
            for value in getattr(plugin, "__dict__", {}).values()
            if isinstance(value, Monitor)
        )
        if self.monitor:
            modes[self.monitor.key] = self.monitor.mode
        return {key: mode for key, mode in modes.items() if mode}

    def _update(self, state: State) -> None:
        try:
            self._write(state)
        except OSError as error:  # A full disk or a viewer's lock is no reason to end the run.
            if not self._has_warned:
                self._has_warned = True
                message = f"RunInfo could not write {self.path}: {error.strerror}. It is outdated."
                warnings.warn(message, HookfitWarning, stacklevel=1)

    def _write(self, state: State) -> None:
        self._written_at = monotonic()
        info = self._info
        info["updated"] = run_file.now()
        info["starts"][-1] |= {
            "inexact": hide_secrets(list(state.inexact)),
            "status": info["status"],
            "reason": info["reason"],
            "last_time": info["updated"],
            "last_step": state.step,
        }
        self._scores.last |= {"epoch": state.epoch, "step": state.step, "samples": state.samples}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        run_file.write(self.path, info | vars(self._scores))


def _changes(earlier: Info, settings: Info) -> dict[str, dict[str, Any]]:
    """Each setting that differs. One that was added has no "from", and a removed one no "to"."""
    sides = {"from": run_file.settings_of(earlier), "to": run_file.settings_of(settings)}
    return {
        key: {name: side[key] for name, side in sides.items() if key in side}
        for key in sides["from"] | sides["to"]
        if len({run_file.identity(side.get(key, ...)) for side in sides.values()}) > 1
    }


def _ending(state: State, error: BaseException | None) -> tuple[str, str | None]:
    """The run's final status, and the reason for it."""
    if error is None and state.stop_reason in signal.Signals.__members__:
        return "interrupted", state.stop_reason
    if error is None:
        is_complete = state.stop_reason in (None, "epochs", "steps")
        return "finished" if is_complete else "stopped", hide_secrets(state.stop_reason)
    reason = hide_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))
    return "failed" if isinstance(error, Exception) else "interrupted", reason[:_LONGEST_REASON]
