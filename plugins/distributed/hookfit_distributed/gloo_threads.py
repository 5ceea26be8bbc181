"""Giving gloo's threads time to finish before a fork or an exit.

They enter the interpreter to release an exchange's tensors just after it has returned. A loader's
worker that is forked at that moment can inherit a held lock and hang, as it does on Python 3.10,
and an interpreter that is shutting down aborts the process.
"""

import atexit
import os
import time

_SETTLE_S = 0.02
_settled_at = 0.0


def note_exchange() -> None:
    global _settled_at
    _settled_at = time.monotonic() + _SETTLE_S


def _before_fork() -> None:
    if (left := _settled_at - time.monotonic()) > 0:
        time.sleep(left)


@atexit.register
def _before_exit() -> None:
    if _settled_at:  # The last exchange may have been one of torch's own, as in get_weights.
        time.sleep(5 * _SETTLE_S)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
