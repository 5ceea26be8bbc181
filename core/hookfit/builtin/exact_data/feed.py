"""The feed that a run gets from `exact-data`."""

from typing import Any

from hookfit import State
from hookfit.builtin.exact_data.catch_up import CatchUp
from hookfit.builtin.exact_data.recording import RecordingFeed
from hookfit.builtin.exact_data.saved import read_place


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
