"""The WandB plugin and its options."""

from collections.abc import Sequence
from typing import Literal

from hookfit import State, UsageError
from hookfit.toolkit import Tracker, TrackerConnection, hide_secrets

_MODES = (None, "online", "offline", "disabled")


class WandB(Tracker):
    """Send the run's settings and records to Weights & Biases, as one run across resumes.

    A run that `wandb.init()` has opened is joined and left open. An argument that is left out is
    taken from W&B's own variable, such as `WANDB_PROJECT` or `WANDB_MODE`.

    Args:
        project: The project's name.
        name: The name of a new run. The default is the name of `run_dir`.
        entity: The user or team that owns the project.
        group: A name that related runs share, such as the folds of a cross-validation.
        tags: Tags for the run.
        mode: "online", "offline" for writing only to the folder `wandb`, or "disabled".
        best_weights: Upload `run_dir/best.safetensors` as a model artifact when the run ends.
        wait_seconds: How long the end of the run waits for what is not sent yet.

    Example:
        fit(model, data, epochs=3, config={"width": 64}, plugins=[WandB("mnist"), "checkpoint"])
    """

    _every_seconds = 0.5  # The client collects rows for the network by itself.

    def __init__(
        self,
        project: str | None = None,
        *,
        name: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: Sequence[str] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        best_weights: bool = False,
        wait_seconds: float = 60,
    ) -> None:
        super().__init__(best_weights=best_weights, wait_seconds=wait_seconds)
        texts = {"project": project, "name": name, "entity": entity, "group": group}
        for argument, value in texts.items():
            if value is not None and not (isinstance(value, str) and value):
                raise UsageError(f"WandB got {argument}={value!r}. Pass text, or leave it out.")
        is_list = isinstance(tags, (list, tuple)) and all(isinstance(tag, str) for tag in tags)
        if tags is not None and not is_list:
            raise UsageError(f"WandB got tags={tags!r}. Pass a list of text, such as ['baseline'].")
        if mode not in _MODES:
            raise UsageError(f"WandB got mode={mode!r}. Pass 'online', 'offline' or 'disabled'.")
        self.project, self.name, self.entity, self.group = project, name, entity, group
        self.tags, self.mode = tags, mode

    def connect(self, state: State) -> TrackerConnection:
        from hookfit_wandb.connection import Connection  # Importing wandb takes a second.

        settings = {
            "project": self.project,
            "entity": self.entity,
            "run_name": hide_secrets(self.name),
            "run_group": hide_secrets(self.group),
            "run_tags": self.tags and tuple(map(hide_secrets, self.tags)),
            "mode": self.mode,
        }
        given = {key: value for key, value in settings.items() if value}
        return Connection(state, given, self.wait_seconds)
