"""Makes files behave as they do on Windows while another program has them open."""

import functools
import os
import sys
from fnmatch import fnmatch

from hookfit import hookimpl

_HOLDERS = []


class Holder:
    """While in use as a context, the existing files that match cannot be renamed or removed.

    As a plugin it holds them in the given epochs. Use it as a context then too.

    Args:
        patterns: Names of files, with wildcards.
        allows: "r" like a spreadsheet, "rw" like a program that follows a log, or "".
        epochs: When to hold the files. The default is always.
        new_too: Whether files that match cannot even be made.
    """

    def __init__(self, *patterns, allows="r", epochs=None, new_too=False):
        self.patterns, self.allows, self.epochs, self.new_too = patterns, allows, epochs, new_too
        self.is_holding = epochs is None
        self.refusals = 0

    def __enter__(self):
        _install()
        _HOLDERS.append(self)
        return self

    def __exit__(self, *error):
        _HOLDERS.remove(self)

    @hookimpl
    def on_epoch_start(self, state):
        self.is_holding = self.epochs is None or state.epoch in self.epochs

    def check(self, path, access):
        if not self.is_holding or access in self.allows or isinstance(path, int):
            return
        name = os.path.basename(os.fsdecode(path))
        matches = any(fnmatch(name, each) for each in self.patterns)
        if matches and (self.new_too or os.path.exists(path)):
            self.refusals += 1
            raise PermissionError(13, "Permission denied", str(path))


@functools.cache
def _install():
    sys.addaudithook(_audit)  # It sees every way to open a file, on every version of Python.


def _audit(event, arguments):
    for holder in _HOLDERS:
        if event == "open":
            holder.check(arguments[0], "w" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "r")
        elif event in ("os.rename", "os.remove"):
            for path in arguments[: 2 if event == "os.rename" else 1]:
                holder.check(path, "move")
