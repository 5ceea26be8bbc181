"""Bringing the data to a saved position: by a seek if that proves right, and else by a replay."""

from typing import TYPE_CHECKING, TypeVar

from hookfit.data.batching import is_one_shot
from hookfit.data.checks import Check
from hookfit.data.reader import Reader
from hookfit.data.replay import Replay
from hookfit.data.seek import Seek
from hookfit.report.progress import Progress
from hookfit.tensors import rng
from hookfit.tensors.fingerprint import fingerprint, same_batch
from hookfit.values.errors import warn_inexact
from hookfit.values.types import StateDict
from hookfit.values.world import World

if TYPE_CHECKING:
    from hookfit.data.feed import Feed

T = TypeVar("T")


class CatchUp:
    """One return to the position that `Feed.state_dict` saved. All processes make it together.

    Args:
        in_epoch: Whether the saved pass goes on. If not, only its effects on the next one matter.
        may_replay: False if the caller would rather have an inexact resume than wait.
    """

    def __init__(
        self,
        feed: "Feed",
        saved: StateDict,
        *,
        epoch: int,
        in_epoch: bool,
        world: World,
        progress: Progress,
        may_replay: bool,
    ) -> None:
        self._feed, self._saved, self._epoch, self._in_epoch = feed, saved, epoch, in_epoch
        self._world, self._may_replay = world, may_replay
        # A plugin that divides the data puts a new object in its place, in every process.
        self._is_shared = all(world.gather(feed.data is not feed.given))
        self._checks: list[Check] = saved["checks"] or []
        self._replay = Replay(feed, saved, epoch, progress, self._anywhere, world.rank == 0)

    def run(self, same_object: bool) -> Reader | None:
        """The pass at the saved position, or None if that position belongs to other data.

        Args:
            same_object: Whether the data is the very object that the saved run was reading.
        """
        feed, source, saved, replay = self._feed, self._feed.source, self._saved, self._replay
        if not all(loader.in_order for loader in source.with_workers):
            warn_inexact("a loader with in_order=False hands out batches as they happen to come.")
            self._checks = []
        if self._in_epoch and same_object and is_one_shot(feed.data):
            return Reader(iter(feed.data))
        if not self._in_epoch:
            needless = same_object and not source.persistent
            if needless or is_one_shot(feed.given) or saved["checks"] is None:
                return Reader()

        before = rng.capture_generators(feed.generators), source.state_between_passes()
        reader, differs = self._come_back()
        if not self._in_epoch:
            reader = Reader(mailbox=reader.mailbox)
            if differs and saved["passing"]:
                replay.restart_workers(warm=False)
                rng.restore_generators(before[0], feed.generators)
                replay.load(before[1])
                return None
            state = source.state_between_passes()
            has_state = saved["keeper"] is not None and state is not None
            if has_state and self._anywhere(not same_batch(state, fingerprint(saved["keeper"]))):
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
            differs = replay.first_window(self._checks)
        elif reader := self._seek():
            return reader, None
        elif self._may_replay or self._is_quick():
            differs = replay.run(self._checks)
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

    def _seek(self) -> Reader | None:
        seek = Seek(self._feed, self._saved, self._epoch)
        for start in self._agreed(set(seek.starts)):
            reader, is_same = seek.run(start)
            if not self._anywhere(not is_same):
                return reader
            if not self._may_replay:
                warn_inexact(
                    "the data did not come back to the same batches from its saved state, and "
                    "replay=False declined to load the earlier ones again."
                )
                return reader
            del reader  # End its workers.
            seek.hidden.put_back()
        return None

    def _agreed(self, starts: set[int]) -> list[int]:
        """Where to try to start: the latest place, and then the start of the pass."""
        stride = (self._saved.get("seek") or {}).get("stride") or 1
        offers: list[set[int]] = self._gather(starts)
        if stride > 1:  # The processes read one stream, and must do so from the same place.
            starts = set.intersection(*offers)
        elif not all(offers):
            return []
        tries = sorted({max(starts), *(starts & {0})}, reverse=True) if starts else []
        return tries[: min(self._gather(len(tries)))]

    def _is_quick(self) -> bool:
        """Whether a replay loads nothing, or no more than the first window."""
        first = self._checks[0]["to"] if self._checks else 0
        is_list = isinstance(self._feed.given, (list, tuple))
        is_early = sum(each["taken"] for each in self._saved["passes"]) <= first
        return not self._anywhere(not (is_list or is_early))

    def _start_again(self) -> Reader:
        effect = "This epoch's data starts again" if self._in_epoch else "It starts afresh"
        warn_inexact(
            f"the data cannot seek, and replay=False declined to load its batches again. {effect}."
        )
        if not self._in_epoch:
            return Reader()
        self._feed.set_epoch(self._epoch)
        return self._feed.reopen(self._saved["passes"][-1])

    def _gather(self, value: T) -> list[T]:
        """The value of each process whose passes must start together with this one's."""
        return self._world.gather(value) if self._is_shared else [value]

    def _anywhere(self, condition: bool) -> bool:
        return any(self._gather(condition))
