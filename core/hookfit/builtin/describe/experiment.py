"""Comparing a run's data, validation data, loss and layers with the saved run's."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

from hookfit import Data, State
from hookfit.builtin.describe.held_out import Split, check_split, split_of
from hookfit.builtin.describe.layers import CODE, Outline, outline_layers, outline_loss
from hookfit.builtin.describe.samples import outline_data
from hookfit.toolkit import advisory

_VARIES = "(varies)"  # In the place of a value that the run itself changes, as it does a cache.
_SHOWN = 3


class SavedExperiment(TypedDict):
    processes: int
    # By part: "model", "loss", "data", and "val" or "val/<set>". The paths in data are given as
    # checksums, since they may hold the data's own keys.
    outlines: dict[str, Outline]
    split: Split | None


class Experiment:
    """Outlines each part as the caller gave it, and again at each save.

    What differs between those two is left out of every comparison. A script that is started again
    builds it as it first was, while a notebook may pass the object as the run has left it.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._outliners: dict[str, Callable[[], Outline]] = {}
        self._first: dict[str, Outline] = {}
        self._varying: dict[str, set[str]] = {}
        self._split: Split | None = None
        self._add("model", partial(outline_layers, state.model))
        name = "forward" if state.loss is None else "loss"
        given = state.arguments["forward"] if state.loss is None else state.loss
        self._add("loss", partial(outline_loss, given, name, state.model))

    def add_data(self, state: State, data: Data) -> None:
        outliner = partial(outline_data, data, skip=[state.model])
        if state.training:
            self._add("data", outliner)
            with advisory(state, "The check of the held-out samples"):
                self._split = split_of(state, data)
        else:
            limit = {"val_batches": state.arguments["val_batches"] or "all"}
            part = "val" if state.val_set is None else f"val/{state.val_set}"
            self._add(part, lambda: outliner() | limit)

    def _add(self, part: str, outliner: Callable[[], Outline]) -> None:
        with advisory(self._state, f"The comparison of {part} at a resume"):
            self._first[part], self._outliners[part] = outliner(), outliner

    def state_dict(self) -> SavedExperiment:
        outlines = {}
        for part, first in self._first.items():
            with advisory(self._state, f"The comparison of {part} at a resume"):
                now = self._outliners[part]()
                varying = self._varying.setdefault(part, set())
                varying.update(_key(part, p) for p in first | now if first.get(p) != now.get(p))
                kept = {_key(part, path): value for path, value in first.items()}
                outlines[part] = kept | dict.fromkeys(sorted(varying), _VARIES)
        return {"processes": self._state.world.size, "outlines": outlines, "split": self._split}

    def compare(self, saved: SavedExperiment, is_same_rank: bool, data_is_new: bool) -> None:
        """Note each part that differs. `data_is_new` is whether the caller has said so."""
        state = self._state
        if saved["split"] and self._split:
            check_split(saved["split"], self._split, data_is_new)
        is_same_share = is_same_rank and saved["processes"] == state.world.size
        for part, now in self._first.items():
            then = saved["outlines"].get(part)
            is_code = part in ("model", "loss")
            if then is None or not (is_same_rank if is_code else is_same_share):
                continue
            self._varying[part] = {key for key, value in then.items() if value == _VARIES}
            if is_code:
                cause = _in_words(part, _code_changes(then, now))
            else:
                cause = _in_words(part, _data_changes(part, then, now))
            if cause:
                state.note_difference(part, cause, warns=not (part == "data" and data_is_new))


def _key(part: str, path: str) -> str:
    is_in_data = part not in ("model", "loss") and path.startswith("data")
    return f"{zlib.crc32(path.encode(errors='replace')):08x}" if is_in_data else path


def _differs(then: Outline, key: str, value: object) -> bool:
    """A value that only one run has, as after an upgrade of a library, is no difference."""
    return then.get(key, value) not in (value, _VARIES)


def _code_changes(then: Outline, now: Outline) -> list[str]:
    changes: dict[str, str] = {}
    for path in then | now:
        if any(path.startswith(f"{outer}.") for outer in changes):
            continue
        if path in now and _differs(then, path, now[path]):
            if path.endswith(CODE):
                changes[path] = f"the code of {path.removesuffix(f'.{CODE}')} was edited"
            else:
                changes[path] = f"{path} was {_show(then[path])} and is now {_show(now[path])}"
        elif path not in now and _is_part(then[path]):
            changes[path] = f"{path}, {_show(then[path])}, is gone"
        elif path not in then and _is_part(now[path]):
            changes[path] = f"{path}, {_show(now[path])}, is new"
        if len(changes) > _SHOWN:
            break
    return list(changes.values())


def _is_part(value: Any) -> bool:
    return isinstance(value, dict)


def _show(value: Any) -> str:
    return str(value["is"]) if _is_part(value) else repr(value)


def _data_changes(part: str, then: Outline, now: Outline) -> list[str]:
    changed = [path for path, value in now.items() if _differs(then, _key(part, path), value)]
    for path in changed:
        if path == "val_batches":
            return [f"val_batches was {then[path]} and is now {now[path]}"]
        if path in ("samples", "batches"):
            return [f"it had {then[path]} {path} and now has {now[path]}"]
    name = "data" if part == "data" else "val"
    return [f"{name}{path.removeprefix('data')} holds other values" for path in changed]


def _in_words(part: str, changes: list[str]) -> str | None:
    if not changes:
        return None
    names = {"model": "the model", "loss": "the loss", "data": "the data"}
    name = names.get(part) or f"the validation set {part.partition('/')[2]}".strip()
    more = "; and more" if len(changes) > _SHOWN else ""
    return f"{name} differs from the saved run's: {'; '.join(changes[:_SHOWN])}{more}."
