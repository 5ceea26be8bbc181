"""What the bytecode says, which differs from one version of Python to the next."""

import time

from hookfit.toolkit import Code, uses_of

STEPS = 0


def hook(self, state, key):
    global STEPS
    STEPS += 1
    if not self.ready:
        self.file, self.ready = open, True
    if self.stage != (stage := state.epoch):
        self.stage = stage
    self.losses.append(state.loss)
    self.by_step[state.step] = 1
    self.cache[key] = 1
    self.parts["kl"] = 1
    self.began = time.monotonic()
    self.count, self.ended = 1, time.time()
    self.output = 1
    return self.output


def test_reads_tests_and_assignments():
    (uses,) = uses_of([hook, len])
    code = Code([hook])
    assert uses.globals[0] == "STEPS"
    assert {"ready", "stage", "epoch"} <= uses.tested and "loss" not in uses.tested
    assert {"by_step", "cache", "kl", "file", "ready", "stage"} <= uses.assigned.keys()
    assert uses.read.isdisjoint({"losses", "by_step", "cache", "kl", "parts"})
    assert "ready" in code.conditions("file") and "stage" not in code.conditions("file")
    assert "began" in uses.from_clock and "count" not in uses.from_clock
    assert code.is_output("output") and not code.is_output("STEPS")
