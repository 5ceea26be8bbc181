"""Handing out batches, and noting what a resume needs to come back to the same place."""

import os
from contextlib import suppress
from copy import deepcopy
from typing import Any
from weakref import WeakValueDictionary

from hookfit import Batch, Feed, State
from hookfit.builtin.exact_data.landmarks import Landmarks
from hookfit.builtin.exact_data.reader import Reader, ReadPlan, open_pass
from hookfit.builtin.exact_data.saved import Landmark, SavedPass, SavedPlace
from hookfit.builtin.exact_data.source import Source
from hookfit.builtin.hidden.keeper import Keeper, merged, name_lost
from hookfit.builtin.program import data_roots, stop_reads
from hookfit.toolkit import Generators, Journal, Walk, data_parts, kept_iterator

# The data objects that runs of this process have stopped reading, by the name of the position at
# which they stopped. A resume that is given the very same object may not need to replay it.
_stopped_at: WeakValueDictionary[str, object] = WeakValueDictionary()


class RecordingFeed(Feed):
    """Notes the generators' states as each pass starts, and keeps landmarks of some windows.

    Attributes:
        source: What the data is made of.
        keeper: Of the values in the data that the run has changed.
        own_generators: Those inside the data.
        all_generators: Those and the global ones.
    """

    def __init__(self, plain: Feed, state: State) -> None:
        given, data = plain.given, plain.data
        super().__init__(given, data, state.devices, plain.is_borrowed)
        self.source = Source(given, data)
        self._walk_options: dict[str, Any] = {
            "data": [given, data],
            "skip": [state.model, *state.optimizers],
        }
        self.keeper = Keeper(data_roots(data_parts(given)), stop_reads(state), **self._walk_options)
        walk = Walk(data_roots([given, data]), **self._walk_options)
        self.own_generators = Generators(walk.generators())
        self.all_generators = Generators(self.own_generators.named, devices=state.devices)
        self._landmarks = Landmarks(self.source, self.global_generators, self.all_generators)
        self._passes: list[SavedPass] = []
        self._windows = 0
        self._is_exhausted = self._has_failed = False
        self._pass_name = ""

    def open(self) -> None:
        persistent = self.source.persistent
        start = SavedPass(
            rng=self.all_generators.capture(),
            warm=any(kept_iterator(loader) is not None for loader in persistent),
            keeper=self.source.state_between_passes(),
            values=deepcopy(self.keeper.save(in_epoch=True)[0]),
            taken=0,
            exhausted=False,
        )
        # Persistent workers keep their generators between passes, so a replay repeats every pass.
        self._passes = [*self._passes_so_far(), start] if persistent else [start]
        self.passes_opened, self.taken, self.latest = self.passes_opened + 1, 0, []
        self._windows, self._is_exhausted = 0, False
        self._landmarks.start([])
        self._forget_stop()
        self.batches, self._landmarks.reports = open_pass(self.data, self.source)

    def take(self, count: int) -> list[Batch]:
        self._windows += 1
        if self._windows >= self._landmarks.next_due:
            read = self._landmarks.read
            window = read(self.batches, count, self._windows, self.taken, self.latest)
        else:
            window = []
            for batch in self.batches:  # Cheaper than islice, for the usual count of one.
                window.append(batch)
                if len(window) == count:
                    break
        if window:
            self.taken += len(window)
            self.latest = window
        if len(window) < count:
            self._is_exhausted = True
            self.close()
        return window

    def undo_failed_take(self) -> bool:
        self._has_failed = True
        self._landmarks.undo_failed_read()
        return super().undo_failed_take()

    def close(self) -> None:
        super().close()
        with suppress(TypeError):  # A list cannot be weakly referenced, and has no position.
            _stopped_at[f"{self._pass_name}/{self.taken}"] = self.given

    def state_dict(self) -> dict[str, Any]:
        source, landmarks = self.source, self._landmarks
        values, lost = self.keeper.save(in_epoch=not self._is_exhausted)
        name_lost(lost)
        passes = self._passes_so_far()
        if passes and "values" in passes[-1]:  # The data may have more of them by the resume.
            passes[-1]["values"] = merged(self.keeper.first_values(values), passes[-1]["values"])
        place = SavedPlace(
            taken=self.taken,
            passes=passes,
            values=values,
            checks=landmarks.saved(self.data, self.taken, self.latest),
            seek={"stride": source.stride, "workers": source.workers, "draws": landmarks.draws},
            # A fetch that failed has moved the data's generators. A resume brings them here.
            generators={} if self._has_failed else self.all_generators.capture(),
            keeper=source.state_between_passes() if self._passes else None,
            place=f"{self._pass_name}/{self.taken}",
            passing=self.is_borrowed and self.passes_opened == 1,
        )
        return dict(place)

    def _passes_so_far(self) -> list[SavedPass]:
        if not self._passes:
            return []
        *earlier, latest = self._passes
        return [*earlier, latest | {"taken": self.taken, "exhausted": self._is_exhausted}]

    def _forget_stop(self) -> None:
        self._pass_name = os.urandom(8).hex()
        for place in [place for place, data in _stopped_at.items() if data is self.given]:
            del _stopped_at[place]

    # The rest serves a resume.

    def claim_stop(self, saved: SavedPlace) -> bool:
        """Whether the saved run stopped at that place in this very object. Only one may go on."""
        is_same_object = _stopped_at.get(saved["place"]) is self.given
        self._forget_stop()
        return is_same_object

    def go_on_from(self, saved: SavedPlace, reader: Reader) -> None:
        """Take over a pass that has been read up to the saved place."""
        self.own_generators.restore(saved["generators"])
        if saved["checks"] is not None and "values" in saved:
            self.keeper.load(saved["values"])
        self.batches, self.latest = reader.batches, reader.latest
        self._passes, self.passes_opened = list(saved["passes"]), 1 if saved["passing"] else 2
        self.taken, self._is_exhausted = saved["taken"], saved["passes"][-1]["exhausted"]
        self._windows, self._landmarks.reports = 0, reader.reports
        self._landmarks.start(saved["checks"] or [])

    def reopen(
        self, start: SavedPass, plan: ReadPlan | None = None, gaps: dict[int, int] | None = None
    ) -> Reader:
        """Start a saved pass again, with the generators and the data's values as they were then."""
        self.go_back_to(start)
        return Reader(*open_pass(self.data, self.source, plan), plan.gaps if plan else gaps)

    def go_back_to(self, start: SavedPass) -> None:
        self.all_generators.restore(start["rng"])
        if "values" in start:
            self.keeper.load(deepcopy(start["values"]))

    def note_data(self) -> Journal:
        """So that a seek that fails leaves no trace for the replay."""
        return Journal(data_roots([self.given]), **self._walk_options)

    def matches_with_generators(self, reader: Reader, landmark: Landmark) -> bool:
        """`reader.matches`, with the global generators as they were before that window."""
        reader.read_to(landmark["from"])
        if "rng" in landmark:
            self.global_generators.restore(landmark["rng"])
        return reader.matches(landmark)
