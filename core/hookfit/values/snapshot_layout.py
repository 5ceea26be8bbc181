"""The layout of a snapshot. Any change to it needs a new `VERSION`, and a step in `migrate`."""

import hashlib
import re
from collections.abc import Mapping
from typing import TypedDict, cast

from torch import Tensor

from hookfit.values.types import StateDict, Tree

VERSION = 6


class SavedProgress(TypedDict):
    """The counters of the State, the cursor and the meter."""

    epoch: int
    step: int
    samples: int
    batch_index: int
    in_epoch: bool
    position: int  # How many batches of this epoch have been trained on.
    batches_per_epoch: int | None
    cut: bool  # Whether a hook has cut this epoch short.
    to_skip: int  # What is left of `Restore.skip_batches`.
    data_was_dropped: bool  # Whether some resume has left out the place in the data.
    owes_validation: bool  # Whether this step's validation failed, and so must be repeated.
    # For each part that a resume has changed, such as "val", how many records there were then.
    outdated: dict[str, int]
    stop_reason: str | None
    label_use: str | None  # What the objective has found out about the model's labels.
    lr: float
    elapsed_s: float
    validating_s: float


class SavedSetup(TypedDict):
    """What a resumed run is compared with, so that it can warn of a difference."""

    batch_size: int | None
    batches_per_epoch: int | None
    accumulate: int
    processes: int
    sharding: str
    device: str
    optimizers: list[str]
    hyperparameters: dict[str, float | tuple[float, ...]]
    reports_only: list[str]  # The plugins whose state cannot change training.
    switched_off: list[str]  # The built-in plugins that the run did without.
    restore: str | None  # The `Restore.choice` of the run that took the snapshot.


class SavedMeans(TypedDict):
    """Each running sum with its name and weight, and where the sums began."""

    terms: list[tuple[str, float, float]]
    samples: int
    seconds: float


class SavedProcess(TypedDict):
    """What differs from one process to the next."""

    rng: StateDict  # The global generators.
    data: StateDict | None  # The feed's place in the data.
    recent: SavedMeans  # Since the last `step` record.
    this_epoch: SavedMeans
    tokens: int | None
    objects: dict[str, StateDict]  # Of `loss=`, `forward=` and the plugins with `per_process`.
    devices: dict[str, list[str]]  # Where the tensors in `plugins` and `objects` were.
    lacks: list[str]  # What the run has changed that could not be saved, in words.


class Snapshot(TypedDict):
    """A whole run as tensors and plain values. `hookfit.snapshot` returns one."""

    version: int
    run_id: str
    progress: SavedProgress
    setup: SavedSetup
    history: list[StateDict]
    model: StateDict
    modules: dict[str, StateDict]
    parameters: list[Tensor]
    optimizers: list[StateDict]
    plugins: dict[str, StateDict]
    processes: list[SavedProcess]


def migrate(tree: Mapping[str, Tree]) -> Snapshot:
    """A snapshot of any released version in today's layout. `tree` is not changed."""
    saved = dict(tree)
    steps = _from_version_1, _from_version_2, _from_version_3, _from_version_4, _from_version_5
    for version, step in enumerate(steps, 1):
        if tree["version"] <= version:
            step(saved)
    return cast(Snapshot, saved | {"version": VERSION})


def _from_version_1(saved: StateDict) -> None:
    # The id is derived from the counters, so every resume from this snapshot gets the same.
    saved["run_id"] = hashlib.sha256(repr(saved["progress"]).encode()).hexdigest()[:32]
    saved["progress"] = {
        "batches_per_epoch": saved["setup"]["batches_per_epoch"],
        "to_skip": 0,
        "data_was_dropped": False,
        "owes_validation": False,
        "stop_reason": None,
        "label_use": None,
        **saved["progress"],
    }
    saved["setup"] = {"restore": None, **saved["setup"]}
    attributes: StateDict = {"values": {}, "devices": [], "lost": [], "edited": [], "buffers": []}
    added = {"generators": {}, "attributes": attributes, "devices": {}, "tokens": None}
    saved["processes"] = [added | process for process in saved["processes"]]


def _from_version_2(saved: StateDict) -> None:
    saved["processes"] = [{"description": None} | process for process in saved["processes"]]


def _from_version_3(saved: StateDict) -> None:
    """Version 3 had keys of its own for what is now the state of two built-in plugins."""
    saved["setup"] = {"switched_off": [], **saved["setup"]}
    saved["processes"] = [dict(process) for process in saved["processes"]]
    frozen_layers = saved.pop("switches")
    for rank, process in enumerate(saved["processes"]):
        attributes = dict(process.pop("attributes"))
        process["devices"] = process["devices"] | {"builtin:changes": attributes.pop("devices")}
        changes = {
            "rank": rank,
            "frozen_layers": frozen_layers,
            "attributes": attributes,
            "generators": process.pop("generators"),
        }
        process["objects"] = process["objects"] | {"builtin:changes": changes}
        if description := process.pop("description"):
            added = {"rank": rank, "restore": saved["setup"]["restore"]}
            process["objects"]["builtin:describe"] = description | added


def _from_version_4(saved: StateDict) -> None:
    """`changes` saved values only by name, and saved those of the training data too."""
    saved["processes"] = [process | {"lacks": []} for process in saved["processes"]]
    for process in saved["processes"]:
        if "builtin:changes" not in process["objects"]:
            continue
        changes = dict(process["objects"]["builtin:changes"])
        old = changes.pop("attributes")
        values, of_data = (_no_values(old["buffers"]) for _ in range(2))
        for path, by_name in old["values"].items():
            target = of_data if re.fullmatch(r"data\d+", path) else values
            for name, value in by_name.items():
                if f"{path}.{name}" in old["edited"]:
                    target["written"][f"{path}.{name}"] = value
                else:
                    target["assigned"].setdefault(path, {})[name] = value
        changes |= {"values": values, "first_steps": None, "restore": saved["setup"]["restore"]}
        process["objects"] = process["objects"] | {"builtin:changes": changes}
        if devices := process["devices"].get("builtin:changes"):  # They follow the tensors' order.
            by_id = dict(zip(map(id, _tensors(old["values"])), devices, strict=False))
            devices = [by_id.get(id(tensor), "cpu") for tensor in _tensors(changes)]
            process["devices"] = process["devices"] | {"builtin:changes": devices}
        if process["data"] is not None:
            process["data"] = process["data"] | {"values": of_data}
        if old["lost"]:
            lost = ", ".join(old["lost"][:4])
            process["lacks"].append(f"the run changed {lost}, which a snapshot cannot hold.")


def _from_version_5(saved: StateDict) -> None:
    saved["progress"] = {"outdated": {}, **saved["progress"]}


def _tensors(tree: Tree) -> list[Tensor]:
    if isinstance(tree, (dict, list, tuple)):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in _tensors(item)]
    return [tree] if isinstance(tree, Tensor) else []


def _no_values(buffers: list[str]) -> StateDict:
    return {"assigned": {}, "deleted": {}, "written": {}, "states": {}, "buffers": buffers}
