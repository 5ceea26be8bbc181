"""The feed that a run gets from `exact-data`."""

from typing import Any

from hookfit import Batch, State
from hookfit.builtin.exact_data.catch_up import CatchUp
from hookfit.builtin.exact_data.first_batches import has_changed
from hookfit.builtin.exact_data.recording import RecordingFeed
from hookfit.builtin.exact_data.saved import read_place
from hookfit.toolkit import advisory


class ExactFeed(RecordingFeed):
    """Comes back to a place by a seek or a replay, and checks that it gets the same batches."""

    def catch_up(
        self, state: State, saved: dict[str, Any], *, in_epoch: bool, may_replay: bool
    ) -> None:
        if not saved["passes"]:
            return
        place = read_place(saved)
        is_same_object = self.claim_stop(place)
        catch_up = CatchUp(self, place, state, in_epoch=in_epoch, may_replay=may_replay)
        with self.global_generators.kept():
            reader = catch_up.run(is_same_object)
        if reader is not None:
            self.go_on_from(place, reader)

    def compare_with_saved(self, state: State, saved: dict[str, Any]) -> None:
        """Read the last epoch's first batch again, if that alone is sure to come out the same."""
        place, source = read_place(saved), self.source
        # Persistent workers carry their random numbers over from the passes before the last.
        is_repeatable = len(place["passes"]) == 1 and not place["passing"] and not state.inexact
        is_in_order = all(loader.in_order for loader in source.with_workers)
        is_in_memory = isinstance(self.data, (list, tuple))  # `describe` compares those.
        if is_in_memory or state.world.size > 1 or not (is_repeatable and is_in_order):
            return
        if not place["checks"] or place["checks"][0]["from"] or source.between_passes is not None:
            return
        first = place["checks"][0]

        def read() -> list[Batch]:
            self.set_epoch(state.epoch)
            reader = self.reopen(place["passes"][0])
            reader.read_to(first["to"])
            return reader.latest

        with advisory(state, "The comparison of the data with the saved run's"):
            if has_changed(state, self.data, first["marks"], read, read):
                cause = "the data differs from the saved run's: it begins with another batch."
                state.note_difference("data", cause)
