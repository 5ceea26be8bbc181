"""CUDA's device-side asserts: after a kernel has met a bad value, the device fails for good.

Which values are bad is decided by the CPU's kernels, and not by hookfit's own checks.
"""

import contextlib
import re

import torch

_BAD_VALUE = re.compile(
    r"out of (the )?(range|bounds)|must be between|should be between|invalid max index"
    r"|probability tensor contains|invalid multinomial distribution|has to be a number between"
    r"|Expected p_in >= 0|invalid Poisson rate|Number of elements of source|repeats can not be"
    r"|Expected Tensor with single nonzero value|Assertion is failed"
)
_CHECKED_BY_THE_HOST = re.compile(r"Dimension out of range")
_causes = []


@contextlib.contextmanager
def asserting():
    """The context of every kernel and copy."""
    if not _causes:
        try:
            yield
            return
        except (IndexError, RuntimeError) as error:
            if not _BAD_VALUE.search(str(error)) or _CHECKED_BY_THE_HOST.search(str(error)):
                raise
            _causes.append(str(error))
    raise torch.AcceleratorError(f"device-side assert triggered: {_causes[0]}")


def repair():
    """Make the device work again, as a new process would. Returns why it had failed, or None."""
    return _causes.pop() if _causes else None
