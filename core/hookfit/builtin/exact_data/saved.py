"""What a snapshot holds of one process's place in the data."""

from typing import Any, TypedDict, cast

from hookfit.builtin.hidden.keeper import SavedValues

States = dict[str, Any]  # What `Generators.capture` or a `state_dict` gave.


class RoundStart(TypedDict):
    """Workers take turns, so a round is one batch from each worker that has any left."""

    counts: list[int]  # How many batches each worker had loaded before the round.
    reports: list[States | None]  # Its states then. None for a worker that is as torch started it.


# What is known of one window of a pass. It is not a class, because "from" is a keyword.
Landmark = TypedDict(
    "Landmark",
    {
        "from": int,  # How many batches had been read before the window,
        "to": int,  # and how many after it.
        "marks": Any,  # The fingerprint of its last batch.
        "late": bool,  # Whether that was taken after the step, whose hooks may edit a batch.
        "rng": States,  # Where needed, the generators before the window.
        "loader": States,  # Every few windows, the data's own state before the window.
        "rng_after": States,  # With "loader", the generators after the window.
        "entries": list[RoundStart],  # With workers, where to start in order to reach "to".
    },
    total=False,
)


class SavedPass(TypedDict):
    """One iteration over the data."""

    rng: States  # The generators as it started.
    warm: bool  # Whether persistent workers were already running then.
    keeper: States | None  # The data's own state then, if it keeps one between passes.
    values: SavedValues  # What the run had changed in the data by then.
    taken: int  # How many batches it has yielded.
    exhausted: bool  # Whether it has been read to its end.


class SeekFacts(TypedDict):
    stride: int | None  # As `Source.stride`.
    workers: int
    draws: bool  # Whether fetching a batch draws random numbers in the main process.


class SavedPlace(TypedDict):
    """Release 0.1.0 had no "seek". It had "loader", the data's own state at the save."""

    taken: int
    passes: list[SavedPass]  # The latest. With persistent workers, all since those started.
    values: SavedValues  # What the run has changed in the data.
    checks: list[Landmark] | None  # None if the batches cannot be compared with the saved run's.
    seek: SeekFacts
    generators: States  # At the save. Empty if a failed fetch had moved them.
    keeper: States | None  # The data's own state at the save, if it keeps one between passes.
    place: str  # A random name for this pass, and `taken`.
    passing: bool  # Whether the data was given to one call of `train_epoch` only.


def read_place(saved: dict[str, Any]) -> SavedPlace:
    """A place that a plain feed saved, or that is now divided anew, keeps only its count."""
    if "values" in saved:  # Before snapshot 5, a pass had no values of its own.
        saved = saved | {
            "passes": [{"values": saved["values"]} | start for start in saved["passes"]]
        }
    if "checks" in saved and not saved.get("divided_anew"):
        return cast(SavedPlace, saved)
    progress = {"taken": saved["taken"], "exhausted": False}
    passes = [{"warm": False, "keeper": None} | start | progress for start in saved["passes"][-1:]]
    unknown = {"checks": None, "loader": None, "keeper": None, "place": "", "passes": passes}
    return cast(SavedPlace, {"generators": {}, "passing": False} | saved | unknown)
