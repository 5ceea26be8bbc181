"""The plainest way to hand out the training batches, and to come back to a place in them."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch

from hookfit.data.iterables import data_parts, iterate
from hookfit.tensors.rng import Generators
from hookfit.values.attributes import has_method
from hookfit.values.state import State
from hookfit.values.types import Batch, Batches, StateDict


class Feed:
    """Hands out this process's training batches, one pass over the data after another.

    A resume reads the pass again up to its place, and trusts that it gets the same batches. The
    built-in plugin `exact-data` returns a subclass from `transform_feed`, which makes sure of that.
    A feed of your own takes the place of that one, so it needs "no:exact-data". To watch or change
    the batches, use `transform_data`.

    Args:
        given: The data before `transform_data`.
        data: The data after it, which is what gets iterated.
        devices: `state.devices`.
        is_borrowed: Whether the data was given to `train_epoch`, which may get other data next.
            This class has no use for it, but a subclass that compares batches does.

    Attributes:
        passes_opened: How many passes have been opened.
        taken: How many batches this pass has yielded.
        latest: The batches that `take` last returned in this pass.
        batches: The rest of this pass.
        global_generators: Those of torch, the devices, Python and NumPy.

    Example:
        class ListFeed(Feed):
            def catch_up(self, state, saved, *, in_epoch, may_replay):
                self.open()
                self.taken = saved["taken"]
                self.batches = iter(self.data[self.taken :])

        @hookimpl
        def transform_feed(state, feed):
            return ListFeed(feed.given, feed.data, state.devices, feed.is_borrowed)

        fit(model, batches, plugins=[transform_feed, "no:exact-data"])
    """

    def __init__(
        self, given: Batches, data: Batches, devices: Sequence[torch.device], is_borrowed: bool
    ) -> None:
        self.given, self.data, self.is_borrowed = given, data, is_borrowed
        self.passes_opened = self.taken = 0
        self.latest: list[Batch] = []
        self.batches: Iterator[Batch] = iter(())
        self.global_generators = Generators(devices=devices)
        self._pass_starts: list[StateDict] = []

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on every part of the data that has it. `epoch` is `state.epoch`."""
        for part in data_parts(self.given, self.data):
            if has_method(part, "set_epoch"):
                part.set_epoch(epoch - 1)  # From 0, as `for epoch in range(epochs)` counts.

    def open(self) -> None:
        """Start a pass."""
        self._pass_starts = [{"rng": self.global_generators.capture()}]  # They decide a shuffle.
        self.passes_opened, self.taken, self.latest = self.passes_opened + 1, 0, []
        self.batches = iterate(self.data)

    def take(self, count: int) -> list[Batch]:
        """The next `count` batches, or those that are left."""
        batches = list(islice(self.batches, count))
        self.taken += len(batches)
        self.latest = batches or self.latest
        if len(batches) < count:
            self.close()
        return batches

    def undo_failed_take(self) -> bool:
        """After an error in `take`, undo what it did. Return whether a snapshot would be right.

        It would not in a pass's first window: `on_epoch_start` has run, but no step has.
        """
        return self.taken > 0

    def close(self) -> None:
        """End the pass, and with it any workers that are not persistent."""
        self.batches = iter(())

    def state_dict(self) -> StateDict:
        """The place in the data. "passes" has the generators as the latest pass started.

        A subclass may add keys, and list earlier passes too.
        """
        return {"taken": self.taken, "passes": self._pass_starts}

    def catch_up(self, state: State, saved: StateDict, *, in_epoch: bool, may_replay: bool) -> None:
        """Come back to a saved place, and leave the global generators as they are.

        Args:
            saved: What `state_dict` gave, perhaps that of another class of feed. If the number of
                processes has changed, it has another `taken`, and `divided_anew` is set.
            in_epoch: Whether the saved pass goes on. If not, the next call is `set_epoch`.
            may_replay: False if the caller would rather start the pass again than wait for it.
        """
        if not (in_epoch and saved["passes"]):
            return
        with self.global_generators.kept():
            self.set_epoch(state.epoch)
            self.global_generators.restore(saved["passes"][-1]["rng"])
            self.open()
            if may_replay:
                for _ in range(saved["taken"]):
                    self.take(1)

    def compare_with_saved(self, state: State, saved: StateDict) -> None:
        """A resumed run trains no further. Call `state.note_difference` if this is other data."""
