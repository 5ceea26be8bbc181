"""Bringing the data to a saved position: by a seek if that proves right, and else by a replay."""

from hookfit import State
from hookfit.builtin.exact_data.agreement import Agreement
from hookfit.builtin.exact_data.countdown import Countdown
from hookfit.builtin.exact_data.reader import Reader
from hookfit.builtin.exact_data.recording import RecordingFeed
from hookfit.builtin.exact_data.replay import Replay
from hookfit.builtin.exact_data.saved import SavedPlace
from hookfit.builtin.exact_data.seek import Seek
from hookfit.builtin.fingerprint import fingerprint, same_batch
from hookfit.toolkit import is_one_shot, iterate, warn_inexact


class CatchUp:
    """One return to a saved place. All processes make it together.

    Args:
        in_epoch: Whether the saved pass goes on. If not, only its effects on the next one matter.
        may_replay: False if the caller would rather have an inexact resume than wait.
    """

    def __init__(
        self, feed: RecordingFeed, saved: SavedPlace, state: State, in_epoch: bool, may_replay: bool
    ) -> None:
        self._feed, self._saved, self._state, self._epoch = feed, saved, state, state.epoch
        self._in_epoch, self._may_replay = in_epoch, may_replay
        self._landmarks = saved["checks"] or []
        self._agreement = Agreement(state.world, is_transformed=feed.data is not feed.given)
        self._anywhere = self._agreement.anywhere
        self._replay = Replay(feed, saved, state.epoch, self._agreement)

    def run(self, same_object: bool) -> Reader | None:
        """The pass at the saved position, or None if that position belongs to other data.

        Args:
            same_object: Whether the data is the very object that the saved run was reading.
        """
        feed, source, saved, replay = self._feed, self._feed.source, self._saved, self._replay
        if not all(loader.in_order for loader in source.with_workers):
            warn_inexact("a loader with in_order=False hands out batches as they happen to come.")
            self._landmarks = []
        if self._in_epoch and same_object and is_one_shot(feed.data):
            return Reader(iterate(feed.data))
        if not self._in_epoch:
            needless = same_object and not source.persistent
            if needless or is_one_shot(feed.given) or saved["checks"] is None:
                return Reader()

        before = feed.own_generators.capture(), source.state_between_passes()
        reader, differs = self._come_back()
        if not self._in_epoch:
            reader = Reader(reports=reader.reports)
            if differs and saved["passing"]:
                replay.restart_workers(warm=False)
                feed.own_generators.restore(before[0])
                replay.load(before[1])
                return None
            state = source.state_between_passes()
            both_known = saved["keeper"] is not None and state is not None
            if both_known and self._anywhere(not same_batch(state, fingerprint(saved["keeper"]))):
                replay.load_final_state()  # A hook changed it after the pass.
        if differs:
            warn_inexact(
                f"batch {differs} of {'this' if self._in_epoch else 'the last'} epoch differs from "
                "the one that was trained on. The data changed, or it keeps state or draws random "
                "numbers that cannot be replayed. Give it set_epoch, its own seeded generator, or "
                "state_dict and load_state_dict."
            )
        return reader

    def _come_back(self) -> tuple[Reader, int | None]:
        """Also return the number of a batch that differs."""
        replay = self._replay
        if not self._in_epoch and not self._anywhere(self._may_carry_state()):
            differs = replay.first_window(self._landmarks, self._countdown(1))
        elif reader := self._seek():
            return reader, None
        elif self._may_replay or all(self._agreement.gather(self._replay_is_quick())):
            differs = replay.run(self._landmarks, self._countdown(replay.batches))
        else:
            return self._start_again(), None
        return replay.reader, differs

    def _may_carry_state(self) -> bool:
        """Whether the data may keep state between epochs, apart from the saved generators."""
        source = self._feed.source
        # From the second epoch on, a generator hidden in the dataset makes the first batch differ,
        # which is noticed. In the first epoch it does not, so later batches are compared too.
        unproven = self._epoch == 1 and not source.with_workers
        keeps_state = bool(source.persistent) or source.between_passes is not None
        return unproven or source.has_custom_iter or keeps_state

    def _countdown(self, total: int) -> Countdown:
        return Countdown(self._state, total)

    def _seek(self) -> Reader | None:
        seek = Seek(self._feed, self._saved, self._epoch, self._countdown(self._saved["taken"]))
        for start in self._starts_to_try(seek):
            journal = self._feed.note_data()
            try:
                reader, is_same = seek.run(start, journal)
            except Exception:
                # The saved state may be that of other data. A replay raises any other error again.
                self._replay.forget_states()
                reader, is_same = None, False
            if all(self._agreement.gather(is_same)):
                return reader
            if not (self._may_replay or self._anywhere(reader is None)):
                warn_inexact(
                    "the data did not come back to the same batches from its saved state, and "
                    "replay=False declined to load the earlier ones again."
                )
                return reader
            del reader  # End its workers.
            journal.undo()
        return None

    def _starts_to_try(self, seek: Seek) -> list[int]:
        """The latest start, and then that of the pass, if every process has such a one."""
        starts = {start for start in seek.starts if self._may_replay or not seek.loads_all(start)}
        offers = self._agreement.gather(starts)
        if seek.stride > 1:  # The processes read one stream, and must do so from the same place.
            offers = [starts := starts.intersection(*offers)]
        to_try = []
        if all(any(start > 0 for start in offer) for offer in offers):
            to_try.append(max(starts))
        if all(0 in offer for offer in offers):
            to_try.append(0)
        return to_try

    def _replay_is_quick(self) -> bool:
        """Whether a replay loads nothing, or no more than the first window."""
        first = self._landmarks[0]["to"] if self._landmarks else 0
        return isinstance(self._feed.given, (list, tuple)) or self._replay.batches <= first

    def _start_again(self) -> Reader:
        effect = "This epoch's data starts again" if self._in_epoch else "It starts afresh"
        warn_inexact(
            f"the data cannot seek, and replay=False declined to load its batches again. {effect}."
        )
        if not self._in_epoch:
            return Reader()
        self._feed.set_epoch(self._epoch)
        return self._feed.reopen(self._saved["passes"][-1])
