"""Watching the ordinary steps of a run: those with no record, validation or occasional check."""

import contextlib
import os

import pytest
import torch

from hookfit import fit, hookimpl
from stand_in.waits import count_waits

# The engine looks closely at a run's first steps, at powers of two and at an epoch's last step.
_AFTER, _UNTIL = 9, 11
STEPS = _UNTIL + 2  # How many steps the data must last.


class _Watch:
    """Counts from the end of one step to the end of a later one, so fetching is included."""

    def __init__(self, stack):
        self.stack, self.waits = stack, None

    @hookimpl(trylast=True)
    def on_step_end(self, state):
        if state.step == _AFTER:
            self.waits = self.stack.enter_context(count_waits(state.device))
        elif state.step == _UNTIL:
            self.stack.close()


def assert_waits_a_step(expected, model, data, *, plugins=(), **options):
    with contextlib.ExitStack() as stack:
        watch = _Watch(stack)
        state = fit(model, data, plugins=[*plugins, watch], **options)
    assert state.step > _UNTIL and state.device.type != "cpu"
    steps = _UNTIL - _AFTER
    assert len(watch.waits) == expected * steps, f"In {steps} steps:\n" + "\n".join(watch.waits)


def moved(batches, device):
    return [tuple(each.to(device) for each in batch) for batch in batches]


slow_on_the_stand_in = pytest.mark.skipif(
    not (torch.cuda.is_available() or os.environ.get("EVERY_PROGRAM")),
    reason="takes minutes on the stand-in; set EVERY_PROGRAM=1",
)
