"""Trying the candidates one after another, each on top of those that were kept."""

import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from hookfit import Batch, State
from hookfit.toolkit import count_samples
from hookfit_speed.cutting import Cutter
from hookfit_speed.tuning.candidates import Candidate
from hookfit_speed.tuning.checks import Checks
from hookfit_speed.tuning.choice import Choice, as_code
from hookfit_speed.tuning.rehearsal import Rehearsal
from hookfit_speed.tuning.team import Dropped, Team
from hookfit_speed.tuning.verdict import Pairs, pays, saving

_SHARE = 0.04  # Of the run. The promise is 5%, and a measurement can take longer than expected.
_OPEN_ENDED_S = 5.0  # For a run whose length is not known.
_FEWEST_PASSES = 10  # With time for fewer, a search would find nothing.
_WANTED_PASSES = 20  # With time for fewer, a large model is timed on part of a batch.
_LARGE_MODEL = 10**6  # In parameters. A smaller model takes nearly as long for part of a batch.
_SAMPLE_S = 0.004  # Shorter work is repeated for about this long.
_SAMPLES_TO_COME = 40  # Repeats must leave time for so many further samples.
_PAGE_FAULT_S = 1e-6

Times = dict[str, float]  # The seconds of the "passes", of the "update", or of both.


class Search:
    """Finds the choice for a run.

    Args:
        model: The module that batches go through.
        seconds: The most that the search may take. None for a share of the run.

    Attributes:
        choice: What was kept.
        verdicts: A few words on each candidate, by its code.
    """

    def __init__(self, state: State, model: nn.Module, batch: Batch, seconds: float | None) -> None:
        self._state, self._seconds = state, seconds
        self._rehearsal = Rehearsal(state, model, batch)
        self._team = Team(state.world, self._rehearsal.now)
        self._checks = Checks(state, self._rehearsal, self._team)
        self._steps = None if state.total_steps is None else state.total_steps - state.step + 1
        self.choice: Choice = {}
        self.verdicts: dict[str, str] = {}
        self._speed_up = 1.0
        # The seconds of each part under the present choice, and how often a step contains it.
        self._times = {"passes": 0.0, "update": 0.0}
        self._counts: dict[str, float] = {"passes": state.settings["accumulate"], "update": 1}

    @property
    def tuned_s(self) -> float:
        """The time of a step under the present choice, without loading data."""
        return self._in_a_step(self._times)

    @property
    def plain_s(self) -> float:
        return self.tuned_s * self._speed_up

    @property
    def spent_s(self) -> float:
        return self._team.spent_s

    def _time_left(self) -> float:
        if self._seconds is not None:
            return self._seconds - self.spent_s
        allowed = _OPEN_ENDED_S if self._steps is None else _SHARE * self._steps * self.tuned_s
        return allowed - self.spent_s

    def run(self, candidates: Sequence[Candidate]) -> str | None:
        """Fill in the attributes. If nothing could be timed, return the reason."""
        share = self._share_of_batch()
        if not share:
            return "the run is too short to repay a search"
        with ExitStack() as stack:
            try:
                self._team.do(lambda: stack.enter_context(self._rehearsal.no_trace()))
                self._time_plain_step(share)
            except Dropped as failure:
                return f"a step cannot be tried, since {failure}"
            too_small = []
            for candidate in candidates:
                if self._try(candidate) is False:
                    too_small.append((candidate, self.choice))
            # A gain that was lost in the plain step's time may stand out in the tuned one's.
            for candidate, choice_then in too_small:
                is_open = candidate.name not in self.choice and not candidate.start_s
                if is_open and choice_then != self.choice and self._time_left() > self.spent_s:
                    self._try(candidate)
        self._team.do(lambda: None)
        return None

    def _share_of_batch(self) -> float:
        """How much of the batch a trial can afford. It is 0 if there is no time for a search."""
        if self._steps is None or self._seconds is not None:
            return 1.0
        passes: float = _SHARE * self._steps * self._counts["passes"]
        if passes >= _WANTED_PASSES:
            return 1.0
        if sum(each.numel() for each in self._state.model.parameters()) < _LARGE_MODEL:
            return float(passes >= _FEWEST_PASSES)
        samples = min(self._state.world.gather(count_samples(self._rehearsal.batch)))
        share = max(passes / _WANTED_PASSES, 2 / max(samples, 2))
        if passes >= _FEWEST_PASSES and share > 0.5:
            return 1.0
        return share if share <= 0.5 and passes / share >= _FEWEST_PASSES else 0.0

    def _time_plain_step(self, share: float) -> None:
        rehearsal, whole = self._rehearsal, self._rehearsal.batch
        samples = count_samples(whole)
        part = round(share * samples)

        def cut(count: int) -> None:
            rehearsal.batch = Cutter()(whole, samples, slice(count))

        if share < 1:
            self._team.do(lambda: cut(part))
        # The first pass and the first update are slower than the rest, so they are timed again.
        [self._times["passes"]] = self._team.largest(lambda: [self._checks.plain().seconds])
        self._times["update"] = self._times["passes"]
        self._times |= self._sample({}, ["update"], warm_up=True)
        self._times |= self._sample({}, ["passes"])
        if share < 1:
            # Some of a pass's time does not grow with the batch. Twice the samples show how much.
            self._team.do(lambda: cut(2 * part))
            growth = self._sample({}, ("passes",))["passes"] / self._times["passes"] - 1
            self._team.do(lambda: cut(part))
            self._counts["passes"] *= 1 + min(max(growth, 0), 1) * (1 / share - 1)

    def _try(self, candidate: Candidate) -> bool | None:
        """Keep the candidate if it pays. Return whether it does, or None if it was not timed."""
        choice = self.choice | {candidate.name: candidate.arguments}
        code = as_code(candidate.name, candidate.arguments)
        try:
            self._admit(candidate)
            if candidate.changes_results:
                self._checks.check(choice)
            verdict, pairs = self._race(candidate, choice)
        except Dropped as reason:
            self.verdicts.setdefault(code, f"dropped: {reason}")
            return None
        self._times |= {p: statistics.median(a[p] for a, _ in pairs) for p in candidate.parts}
        gain = min(saving(self._in_steps(pairs)) / self.tuned_s, 0.99)
        if not verdict:
            slower = f"dropped: {-gain:.0%} slower"
            self.verdicts[code] = slower if gain < -0.1 else "dropped: no clear gain"
            return False
        if candidate.name in self.choice:
            replaced = as_code(candidate.name, self.choice[candidate.name])
            self.verdicts[replaced] += ", and then replaced"
        self._times |= {p: statistics.median(b[p] for _, b in pairs) for p in candidate.parts}
        self.choice, self._speed_up = choice, self._speed_up / (1 - gain)
        self.verdicts[code] = f"kept: saves {gain:.0%}"
        return True

    def _admit(self, candidate: Candidate) -> None:
        """Raise `Dropped` if the candidate is not worth trying."""
        if candidate.name == "matmul-precision" and self._checks.uses_autocast(self.choice):
            raise Dropped("AMP already covers it")
        once_s = sum(self._times[part] for part in candidate.parts)
        runs = 1 + candidate.changes_results + candidate.warms_up
        run_s = math.inf if self._steps is None else self._steps * self.tuned_s
        if candidate.start_s + runs * once_s > self._time_left() or candidate.start_s > run_s / 10:
            raise Dropped("there is no time to try it")

    def _race(self, candidate: Candidate, choice: Choice) -> tuple[bool, list[tuple[Times, Times]]]:
        """Time the present choice and this one in turns, until there is a verdict."""
        parts, warms_up = candidate.parts, candidate.warms_up
        taken_before: list[Times] = []
        if candidate.name == "keep-memory":
            taken_before = self._samples_with_plain_allocator(candidate)
        elif self._time_left() < _WANTED_PASSES * sum(self._times.values()):
            taken_before = [{part: self._times[part] for part in parts}]
        reserve_s = self._time_left() / 2  # For the candidates that follow.
        pairs: list[tuple[Times, Times]] = []
        while True:
            if taken_before:
                without = taken_before.pop()
            else:
                without = self._sample(self.choice, parts, warm_up=warms_up)
            began_s = self.spent_s
            pairs.append((without, self._sample(choice, parts, warm_up=warms_up)))
            next_s = (self.spent_s - began_s) * (1 if taken_before else 2)
            is_last = self._time_left() - next_s < (reserve_s if len(pairs) >= 10 else 0)
            is_last |= candidate.name == "keep-memory" and not taken_before
            least_s = candidate.least_gain * self.tuned_s
            # When time is short, none goes to a candidate that does not look like paying.
            is_last |= self._time_left() < 10 * next_s and saving(self._in_steps(pairs)) < least_s
            verdict = pays(self._in_steps(pairs), least_s, is_last=is_last)
            if verdict is not None:
                return verdict, pairs

    def _samples_with_plain_allocator(self, candidate: Candidate) -> list[Times]:
        """glibc's own thresholds cannot be read, and so cannot be switched back and forth.

        So these times are all taken first, and the allocator is touched only if page faults take
        enough of a step.
        """
        began_s = self.spent_s
        samples = [self._sample(self.choice, candidate.parts, warm_up=True)]
        faults = self._team.largest(lambda: [self._in_a_step(self._rehearsal.page_faults)])[0]
        if faults * _PAGE_FAULT_S < candidate.least_gain * self.tuned_s:
            raise Dropped("a step causes few page faults")
        affordable = int(self._time_left() / max(self.spent_s - began_s, 1e-6) / 3)
        more = range(min(affordable, 10) - 1)
        return samples + [self._sample(self.choice, candidate.parts, warm_up=True) for _ in more]

    def _sample(self, choice: Choice, parts: Sequence[str], *, warm_up: bool = False) -> Times:
        """The seconds of each part. Each is the median of several, if the time allows that."""
        once_s = max(sum(self._times[part] for part in parts), 1e-5)
        wanted = max(3, min(int(_SAMPLE_S / once_s), 15))
        repeats = max(1, min(wanted, int(self._time_left() / once_s / _SAMPLES_TO_COME)))

        def measure() -> list[float]:
            return [self._rehearsal.seconds(choice, x, repeats, warm_up=warm_up) for x in parts]

        return dict(zip(parts, self._team.largest(measure), strict=True))

    def _in_a_step(self, times: Times) -> float:
        return sum(seconds * self._counts[part] for part, seconds in times.items())

    def _in_steps(self, pairs: list[tuple[Times, Times]]) -> Pairs:
        return [(self._in_a_step(a), self._in_a_step(b)) for a, b in pairs]
