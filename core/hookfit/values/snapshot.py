"""The layout of a snapshot. Any change to it needs a new `VERSION`, and a step in `migrate`."""

import hashlib
from collections.abc import Mapping
from typing import TypedDict, cast

from torch import Tensor

from hookfit.values.types import StateDict, Tree

VERSION = 3


class SavedProgress(TypedDict):
    """The counters of the State, the cursor and the meter."""

    epoch: int
    step: int
    samples: int
    batch_index: int
    in_epoch: bool
    position: int
    batches_per_epoch: int | None
    cut: bool
    to_skip: int
    data_was_dropped: bool
    owes_validation: bool
    stop_reason: str | None
    label_use: str | None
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
    reports_only: list[str]
    restore: str | None  # The `Restore.choice` of the run that took the snapshot.


class SavedMeans(TypedDict):
    """Each running sum with its name and weight, and where the sums began."""

    terms: list[tuple[str, float, float]]
    samples: int
    seconds: float


class SavedAttributes(TypedDict):
    """Plain attributes and non-persistent buffers that the run has changed."""

    values: dict[str, StateDict]  # By the path of the object, and then by name.
    devices: list[str]
    lost: list[str]  # Those that changed and cannot be saved.
    edited: list[str]  # Those that were changed in place, and so may be shared with other objects.
    buffers: list[str]  # Those that the run has registered as buffers.


class SavedDescription(TypedDict):
    """The parts of `describe(state)` that a resumed run takes over or is compared with."""

    config: StateDict
    optimizers: list[StateDict]
    plugins: dict[str, StateDict]
    plugins_at_save: dict[str, StateDict]  # The same attributes, as the run has changed them.
    computing: list[str]  # The plugins that may take part in computing the update.


class SavedProcess(TypedDict):
    """What differs from one process to the next."""

    rng: StateDict
    data: StateDict | None
    recent: SavedMeans
    this_epoch: SavedMeans
    tokens: int | None
    objects: dict[str, StateDict]
    generators: StateDict  # Those inside the model, the loss and the plugins.
    attributes: SavedAttributes
    devices: dict[str, list[str]]  # Where the tensors in `plugins` and `objects` were.
    description: SavedDescription | None  # None from before version 3. A config may hold the rank.


class Snapshot(TypedDict):
    """A whole run as tensors and plain values. `hookfit.snapshot` returns one."""

    version: int
    run_id: str
    progress: SavedProgress
    setup: SavedSetup
    history: list[StateDict]
    model: StateDict
    modules: dict[str, StateDict]
    switches: dict[str, bool]
    parameters: list[Tensor]
    optimizers: list[StateDict]
    plugins: dict[str, StateDict]
    processes: list[SavedProcess]


def migrate(tree: Mapping[str, Tree]) -> Snapshot:
    """A snapshot of any released version in today's layout. `tree` is not changed."""
    saved = dict(tree)
    if saved["version"] == 1:
        # The id is derived from the counters, so every resume from this snapshot gets the same.
        counters = repr(saved.get("progress")).encode()
        saved["run_id"] = hashlib.sha256(counters).hexdigest()[:32]
        if {"progress", "setup", "processes"} <= saved.keys():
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
            attributes: SavedAttributes = {
                "values": {},
                "devices": [],
                "lost": [],
                "edited": [],
                "buffers": [],
            }
            added: StateDict = {
                "generators": {},
                "attributes": attributes,
                "devices": {},
                "tokens": None,
            }
            saved["processes"] = [added | process for process in saved["processes"]]
    if saved["version"] <= 2 and "processes" in saved:
        saved["processes"] = [{"description": None} | process for process in saved["processes"]]
    return cast(Snapshot, saved | {"version": VERSION})
