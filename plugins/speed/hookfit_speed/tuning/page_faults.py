"""Whether keeping freed memory would pay, judged by the page faults of the run's real steps.

A trial cannot tell: what the allocator returns to the system depends on all else that is alive.
Keeping memory changes no result, so it can begin at any step.
"""

from time import perf_counter

from hookfit import State

_LOOKS = (2, 4, 16, 64)  # In steps from the start. The first two steps allocate what is kept.
_FAULT_S = 2e-6
_LEAST_SHARE = 0.02


class FaultWatch:
    """Counts page faults between a few early steps.

    Attributes:
        is_done: Whether it has taken its last look.
    """

    def __init__(self, state: State) -> None:
        self._due = [state.step + each for each in _LOOKS]
        self._mark: tuple[int, int, float] | None = None  # A step, the faults so far, the time.

    @property
    def is_done(self) -> bool:
        return not self._due

    def costly_faults(self, state: State) -> int:
        """How many faults a step causes, if that costs any process enough time. Otherwise 0."""
        if state.step < self._due[0]:
            return 0
        del self._due[0]
        before, self._mark = self._mark, (state.step, page_faults(), perf_counter())
        if before is None:
            return 0
        steps, faults, seconds = (now - then for now, then in zip(self._mark, before, strict=True))
        is_costly = steps > 0 and faults * _FAULT_S > _LEAST_SHARE * seconds
        everyones: list[int] = state.world.gather(round(faults / steps) if is_costly else 0)
        return max(everyones)


def page_faults() -> int:
    import resource  # Windows has no such module.

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
