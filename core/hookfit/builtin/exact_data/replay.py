"""Coming back to a position by loading every batch before it again, without the model."""

from copy import deepcopy

from hookfit.builtin.exact_data.agreement import Agreement
from hookfit.builtin.exact_data.countdown import Countdown
from hookfit.builtin.exact_data.reader import Reader
from hookfit.builtin.exact_data.recording import RecordingFeed
from hookfit.builtin.exact_data.saved import Landmark, SavedPass, SavedPlace, States
from hookfit.toolkit import forget_workers, kept_iterator


class Replay:
    """Reads the data again up to the position that `RecordingFeed.state_dict` saved.

    Attributes:
        reader: The pass that was read last.
    """

    def __init__(
        self, feed: RecordingFeed, saved: SavedPlace, epoch: int, agreement: Agreement
    ) -> None:
        self._feed, self._saved, self._epoch, self._agreement = feed, saved, epoch, agreement
        # Persistent workers keep their generators between passes, so every pass is repeated.
        self._passes = saved["passes"] if feed.source.persistent else saved["passes"][-1:]
        self.batches = sum(saved_pass["taken"] for saved_pass in self._passes)
        self.reader = Reader()

    def run(self, landmarks: list[Landmark], countdown: Countdown) -> int | None:
        """Read up to the position. Return the number of a batch that differs."""
        *earlier, latest = self._passes
        self.restart_workers(warm=self._passes[0]["warm"])
        for back, start in zip(range(len(earlier), 0, -1), earlier, strict=True):
            self._repeat(start, self._epoch - back, [], countdown)
        return self._repeat(latest, self._epoch, landmarks, countdown)

    def first_window(self, landmarks: list[Landmark], countdown: Countdown) -> int | None:
        """Read just one window, to see whether the data has changed."""
        start = self._passes[-1] | {
            "taken": landmarks[0]["to"] if landmarks else 1,
            "exhausted": False,
        }
        return self._repeat(start, self._epoch, landmarks[:1], countdown)

    def forget_states(self) -> None:
        """Do not give the data its saved states, because it has refused one."""
        self._passes = [saved_pass | {"keeper": None} for saved_pass in self._passes]

    def restart_workers(self, warm: bool) -> None:
        """Reset persistent workers. `warm` says that they were already running as the run began."""
        for loader in self._feed.source.persistent:
            if not warm:
                forget_workers(loader)
            elif kept_iterator(loader) is None:
                iter(loader)

    def load(self, state: States | None) -> bool:
        """Give the data a state from between two passes, if it takes one."""
        stateful = self._feed.source.between_passes
        if stateful is None or state is None:
            return False
        stateful.load_state_dict(deepcopy(state))
        return True

    def load_final_state(self) -> None:
        """Give the data the state that it had at the save, after its last pass."""
        latest, state = self._passes[-1], self._saved["keeper"]
        has_position = self.load(state) and self._feed.source.within_pass is not None
        # A loader restored at an epoch's end may yield one empty epoch. Consume it.
        if has_position and latest["exhausted"] and not self._open(latest, self._epoch).ends_at(0):
            self.load(state)

    def _open(self, start: SavedPass, epoch: int) -> Reader:
        self.reader = Reader()  # End the old workers first.
        self._feed.set_epoch(epoch)
        self.reader = self._feed.reopen(start)
        return self.reader

    def _repeat(
        self, start: SavedPass, epoch: int, landmarks: list[Landmark], countdown: Countdown
    ) -> int | None:
        """Read a pass again as far as it went. Return the number of a batch that differs."""
        feed, taken = self._feed, start["taken"]
        # A loader that has loaded a state may first finish the previous pass, so try twice.
        for tries_left in reversed(range(1 + self.load(start["keeper"]))):
            reader = self._open(start, epoch)
            with countdown.following(reader, epoch, taken):
                failed = [c["to"] for c in landmarks if not feed.matches_with_generators(reader, c)]
                reader.read_to(taken)
                if start["exhausted"] and not reader.ends_at(taken) and landmarks:
                    failed.append(reader.read)
            is_empty = taken > 0 and not reader.read
            starts_wrong = bool(landmarks) and landmarks[0]["to"] in failed
            is_other_pass = is_empty or (starts_wrong and feed.source.within_pass is not None)
            if not (tries_left and self._agreement.anywhere(is_other_pass)):
                break
        return min(failed, default=None)
