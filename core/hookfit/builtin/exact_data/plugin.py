"""Giving a run a feed that can come back to its exact place."""

from collections.abc import Generator, Iterable
from typing import Any

from torch.utils.data import DataLoader

from hookfit import Batch, Data, Feed, PluginError, State, hookimpl
from hookfit.builtin.exact_data.feed import ExactFeed
from hookfit.builtin.exact_data.first_batches import SavedFirstBatch, WatchedSet
from hookfit.builtin.exact_data.validation import workers_as_new
from hookfit.toolkit import advisory, data_parts


class ExactData:
    """Bring the data back to the same batches after a resume, and warn if that fails."""

    def __init__(self) -> None:
        self._val_loaders: list[DataLoader[Any]] = []  # Those that have persistent workers.
        self._of_training: set[int] = set()  # The ids of such loaders in the training data.
        self._watched: dict[str, WatchedSet] = {}  # By "val" or "val/<set>".
        self._saved: dict[str, SavedFirstBatch | None] = {}

    @hookimpl(trylast=True)
    def transform_data(self, state: State, data: Iterable[Batch]) -> WatchedSet | None:
        if state.split != "val" or not state.optimizers:
            return None
        self._val_loaders += _persistent_loaders(data)
        state.add_cleanup(self._val_loaders.clear)
        state.add_cleanup(self._watched.clear)
        # `describe` compares a list. With several processes, a pass may need all of them.
        if isinstance(data, (list, tuple)) or state.world.size > 1:
            return None
        part = "val" if state.val_set is None else f"val/{state.val_set}"
        self._watched[part] = WatchedSet(state, data)
        return self._watched[part]

    def state_dict(self) -> dict[str, SavedFirstBatch | None]:
        return {part: watched.state_dict() for part, watched in self._watched.items()}

    def load_state_dict(self, saved: dict[str, SavedFirstBatch | None]) -> None:
        self._saved = saved

    @hookimpl(tryfirst=True)
    def on_fit_start(self, state: State) -> None:
        for part, watched in self._watched.items():
            if saved := self._saved.get(part):
                with advisory(state, f"The comparison of {part} with the saved run's"):
                    if watched.differs_from(state, saved):
                        name = f"the validation set {part.partition('/')[2]}".strip()
                        cause = (
                            f"{name} differs from the saved run's: it begins with another batch."
                        )
                        state.note_difference(part, cause)

    @hookimpl(wrapper=True)
    def run_validation(self) -> Generator[None, Any, Any]:
        # One that training uses too gets new workers for each validation anyway.
        with workers_as_new([x for x in self._val_loaders if id(x) not in self._of_training]):
            return (yield)

    @hookimpl
    def transform_feed(self, state: State, feed: Feed) -> Feed:
        self._of_training.update(map(id, _persistent_loaders(feed.data)))
        return ExactFeed(feed, state)

    @hookimpl(trylast=True, specname="transform_feed")
    def refuse_another_feed(self, state: State, feed: Feed) -> None:
        if not isinstance(feed, ExactFeed):
            names = " or ".join(map(repr, state.hooks.plugins_with("transform_feed")))
            raise PluginError(
                f"Plugin {names} has replaced the feed with which 'exact-data' checks a resume. "
                "If the new feed finds its place by itself, add 'no:exact-data' to plugins=. To "
                "watch or change the batches, use transform_data."
            )


def _persistent_loaders(data: Data) -> list[DataLoader[Any]]:
    loaders = (part for part in data_parts(data) if isinstance(part, DataLoader))
    return [loader for loader in loaders if loader.persistent_workers]
