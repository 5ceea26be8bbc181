"""One fit's calls to the client of Weights & Biases."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from hookfit import State, UsageError, describe
from hookfit.toolkit import TrackerConnection, TrackerNote, TrackerRow, hide_secrets, safe_key
from hookfit_wandb import summaries
from hookfit_wandb.surroundings import command_line_without_secrets, git_without_secrets

# Every row has its position, so the summary shows how far the run's history goes.
_POSITION = "hookfit/position"
_ROWS_A_STEP = 1000
# W&B reads "*" as a pattern, and has keys of its own such as "_step".
_FORBIDDEN = r"[*\ud800-\udfff]|^(?=_(step|runtime|timestamp|wandb)\Z)"
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}
_OFFLINE = "To train without the service, pass mode='offline' or set WANDB_MODE=offline."


class Connection(TrackerConnection):
    def __init__(self, state: State, options: Mapping[str, Any], wait_seconds: float) -> None:
        self._users_run = wandb.run
        try:
            settings = (self._users_run or wandb.setup()).settings.model_copy()
            settings.update_from_dict(dict(options))
        except (wandb.Error, ValueError) as error:
            raise UsageError(f"WandB cannot use its settings: {error}") from None
        self._settings, self._mode = settings, settings.mode
        self._is_online = settings.mode not in ("offline", "dryrun", "disabled")
        self.place = hide_secrets(settings.base_url) if self._is_online else settings.wandb_dir
        self.given = settings.run_id
        inherited = ("project", "entity", "mode", "run_group") if self._users_run else ()
        self._options = {key: getattr(settings, key) for key in inherited} | dict(options)
        # The client gives up a little before the plugin, so that it can end the run in order.
        self._options |= {"finish_timeout": 0.8 * wait_seconds, "finish_timeout_raises": True}
        from_variable = None if self._users_run else settings.run_name
        self._name = options.get("run_name") or from_variable or state.run_dir.absolute().name
        self._description = describe(state)
        self._facts = {
            "run_dir": str(state.run_dir.absolute()),
            "total_epochs": state.total_epochs,
            "total_steps": state.total_steps,
            "resumed_at_step": state.step if state.resumed else None,
        }
        self._run: wandb.Run
        self._positions: dict[str, int] = {}  # For each run that was read, its last row.
        self._defined: set[str] = set()
        self._timed_out = self._has_ended = False

    def check(self) -> None:
        if not self._is_online or self._users_run is not None:
            return
        shared = wandb.setup().settings
        default_mode, shared.mode = shared.mode, self._mode  # Offline, login() checks nothing.
        try:
            if not wandb.login(prompt=False):
                raise PermissionError("there is no API key")
        finally:
            shared.mode = default_mode

    def advice(self, error: Exception) -> str:
        if not self._is_online:
            return "Set WANDB_DIR to a folder that you can write to."
        if isinstance(error, PermissionError):
            return f"Run `wandb login`, or set WANDB_API_KEY. {_OFFLINE}"
        return f"Check WANDB_BASE_URL, WANDB_API_KEY, the entity and the project. {_OFFLINE}"

    def read(self, run: str) -> TrackerNote | None:
        summary = self._summary(run)
        if summary is None:
            return None
        self._positions[run] = position = int(summary.get(_POSITION, -1))
        note = {key: summary.get(f"hookfit/{key}") for key in TrackerNote._fields if key != "step"}
        step = max(position, 0) // _ROWS_A_STEP
        return TrackerNote(**{key: each for key, each in note.items() if each}, step=step)

    def _summary(self, run: str) -> Mapping[str, Any] | None:
        settings, users_run = self._settings, self._users_run
        if self._mode == "disabled":
            return None
        if users_run is not None and users_run.id == run:
            summary = dict(users_run.summary)
            # Offline, the client knows nothing of what earlier starts have logged.
            if self._is_online or summaries.RUN_ID in summary:
                return summary
        if not self._is_online:
            return summaries.from_folder(Path(settings.wandb_dir), run)
        project = settings.project or wandb.util.auto_project_name(settings.program)
        return summaries.from_server(settings.entity, project, run)

    def search(self, run_id: str) -> str | None:
        note = self.read(self.given) if self.given else None
        return self.given if note and note.run_id == run_id else run_id

    def open(self, run: str | None, note: TrackerNote, origin: str | None) -> str:
        position = self._positions.get(run or "", -1)
        if self._users_run is not None and run == self._users_run.id:
            self._run = self._users_run
        else:
            is_new = run not in self._positions
            options = self._options | ({"run_name": self._name} if is_new else {})
            with command_line_without_secrets():
                self._run = wandb.init(
                    id=run or (os.urandom(16).hex() if origin else note.run_id),
                    resume="allow" if self._is_online else None,
                    # With no run open, this one becomes `wandb.run`, for hooks' wandb.log().
                    reinit="default" if wandb.run is None else "create_new",
                    settings=options | git_without_secrets(self._settings),
                )
        self._position, self._defined, self._has_ended = position, set(), False
        self._run.define_metric(_POSITION, hidden=True)
        self._send_config(is_continued=position >= 0)
        facts = self._facts | note._asdict() | {"position": position, "resumed_from": origin}
        facts |= {"step": None, "parent": self.given if self.given != self._run.id else None}
        known = {f"hookfit/{key}": each for key, each in facts.items() if each not in (None, "")}
        self._run.summary.update(known)
        return self._run.id

    def _send_config(self, is_continued: bool) -> None:
        """The user's config goes to the top level, where sweeps and the table of runs expect it."""
        described = dict(self._description)
        held = dict(self._run.config)
        config = {
            _key(key): value
            for key, value in described.pop("config").items()
            if key not in held or (is_continued and held[key] != value)
        }
        if "hookfit" in config:
            config["config.hookfit"] = config["hookfit"]
        self._run.config.update(config | {"hookfit": described}, allow_val_change=True)  # type: ignore[no-untyped-call]

    def send(self, rows: Sequence[TrackerRow]) -> None:
        for row in rows:
            position = row.step * _ROWS_A_STEP + row.order
            if position <= self._position:
                continue
            values = {_key(key): value for key, value in row.values.items()}
            for key in values.keys() - self._defined:
                self._run.define_metric(key, step_metric="step", step_sync=False)
                self._defined.add(key)
            # Not log(step=): W&B drops a row whose step it has passed, as it has after any
            # wandb.log() of the user's, and at the second record of one step.
            self._run.log({**values, "step": row.step, _POSITION: position})
            self._position = position

    def finish(self, status: str, weights: Path | None) -> None:
        if not self._has_ended:
            self._run.summary["hookfit/status"] = status
            if weights:
                name = re.sub(r"[^\w.-]", "_", f"best-{self._run.id}", flags=re.ASCII)
                self._run.log_artifact(weights, name=name, type="model", aliases=["best"])
            self._has_ended = True
            if self._run is not self._users_run:
                try:
                    self._run.finish(_EXIT_CODES[status])
                except TimeoutError:
                    self._timed_out = True
        if self._timed_out:
            raise TimeoutError(f"`wandb sync {self._run.settings.sync_dir}` uploads the rest")


def _key(key: str) -> str:
    return safe_key(key, _FORBIDDEN)
