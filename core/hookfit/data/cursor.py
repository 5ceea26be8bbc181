"""The run's place in its training data."""

from collections.abc import Sequence

from hookfit.data.feed import Feed
from hookfit.data.iterables import empty_error, length, one_shot_error
from hookfit.data.refills import Refills
from hookfit.values.snapshot_layout import Snapshot
from hookfit.values.state import State
from hookfit.values.types import Batch, StateDict
from hookfit.values.world import World


class Cursor:
    """Which data is in use, and how far the current epoch has come.

    Args:
        feed: The data that was given to `init`, if any.
        may_replay: Whether a resume may load earlier batches again, if the data cannot seek.

    Attributes:
        default: The feed that was given to `init`.
        feed: The feed in use. `train_epoch` may be given other data.
        batches_per_epoch: In the process that has the most. None for data without a length.
        first_length: What `batches_per_epoch` was before the first epoch.
        position: How many of those batches have been trained on.
        cut_short: Whether a hook has raised `SkipEpoch` in this epoch.
        to_skip: How many of the next batches to pass over without training on them.
        was_dropped: Whether some resume of this run has left out the place in the data.
    """

    def __init__(self, feed: Feed | None, world: World, *, may_replay: bool = True) -> None:
        self.default, self._world = feed, world
        self.position, self.cut_short = 0, False
        self._to_reach: StateDict | None = None  # A loaded position that the data is not yet at.
        self._may_replay, self.to_skip, self.was_dropped = may_replay, 0, False
        self.use(feed)

    def use(self, feed: Feed | None) -> None:
        self.feed, self._refills = feed, Refills()
        self._refills.are_possible = feed is not None and type(feed.given) not in (list, tuple)
        self.batches_per_epoch = self.first_length = self._length()

    def _length(self) -> int | None:
        lengths = self._world.gather(None if self.feed is None else length(self.feed.data))
        return None if None in lengths else max(lengths)

    @property
    def _feed(self) -> Feed:
        assert self.feed is not None
        return self.feed

    @property
    def at_end(self) -> bool:
        """Whether the epoch is known to have no batch left."""
        return self.cut_short or self.position == self.batches_per_epoch

    def catch_up(self, state: State) -> None:
        """After a resume, bring the data to the saved position. Otherwise do nothing."""
        if self._to_reach is not None:
            in_epoch = state.in_epoch and not self.cut_short
            self._feed.catch_up(
                state, self._to_reach, in_epoch=in_epoch, may_replay=self._may_replay
            )
            self._to_reach = None

    def compare_with_saved(self, state: State) -> None:
        """In place of `catch_up`, for a resumed run that trains no further."""
        if self.feed is not None and self._to_reach is not None:
            self.feed.compare_with_saved(state, self._to_reach)

    def rewind(self, epoch: int) -> None:
        """Go back to the start, and call `set_epoch` on the data."""
        self.position, self.cut_short = 0, False
        self._feed.set_epoch(epoch)

    def length_has_changed(self) -> bool:
        """Read the data's length again. `set_epoch` or a hook may have changed it."""
        before, self.batches_per_epoch = self.batches_per_epoch, self._length()
        return self.batches_per_epoch != before

    def open(self) -> None:
        """Make the data's iterator for this epoch."""
        self._feed.open()

    def take(self, count: int) -> tuple[list[Batch], Sequence[Batch]]:
        """This process's next `count` batches or fewer, and the latest ones that it has had."""
        feed = self.feed
        assert feed is not None
        while self.to_skip and any(self._world.gather(bool(feed.take(1)))):
            self.position, self.to_skip = self.position + 1, self.to_skip - 1
        if count == 1 or not self._refills.are_possible:
            return feed.take(count), feed.latest
        feed.batches = self._refills.copying(feed.batches)
        batches = feed.take(count)
        self._refills.end_window(batches)
        return batches, feed.latest

    def undo_failed_take(self) -> bool:
        return self._feed.undo_failed_take()

    def move(self, batches: int, *, cut_short: bool) -> None:
        self.position += batches
        self.cut_short = cut_short

    def end_epoch(self) -> None:
        self._feed.close()
        if not self.position:
            raise one_shot_error("data") if self._feed.passes_opened > 1 else empty_error("data")

    def close(self) -> None:
        for feed in (self.feed, self.default):
            if feed is not None:
                feed.close()

    def state_dict(self) -> StateDict | None:
        """This process's position in the data."""
        return self._to_reach or (self.feed.state_dict() if self.feed else None)

    def load(self, saved: Snapshot) -> None:
        """Take over a saved position. The data is not read until `catch_up`."""
        progress = saved["progress"]
        self.position, self.cut_short = progress["position"], progress["cut"]
        self.to_skip, self.was_dropped = progress["to_skip"], progress["data_was_dropped"]
        first, latest = saved["setup"]["batches_per_epoch"], progress["batches_per_epoch"]
        if self.batches_per_epoch in (first, latest) and None not in (first, latest):
            self.first_length, self.batches_per_epoch = first, latest  # The data is the same.
        places = [process["data"] for process in saved["processes"]]
        self._to_reach = places[self._world.rank % len(places)]
        if len(places) != self._world.size and places[0] is not None:
            # The number of processes has changed. Go on from the same share of the epoch.
            if self.batches_per_epoch and self.position == latest:
                self.position = self.batches_per_epoch
            else:
                taken = sum(place["taken"] for place in places if place is not None)
                self.position = max(taken // self._world.size, int(self.position > 0))
            self._to_reach = places[0] | {"taken": self.position, "divided_anew": True}
