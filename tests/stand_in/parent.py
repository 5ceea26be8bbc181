"""Running tests on the stand-in, which needs a process of its own because it changes torch."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

_TESTS = Path(__file__).parents[1]


class Child:
    """One process for all the device tests of a pytest process. It starts at its first use."""

    def __init__(self):
        self._process = None
        self.files = {_TESTS / "stand_in" / "outcomes.py"}  # What it collects as it starts.

    @functools.cached_property
    def problem(self):
        """Why the stand-in does not work with the installed torch, or None if it does."""
        if self._start():
            return None
        last_line = self._end_after_crash().strip().splitlines()[-1]
        return f"The stand-in device does not work with torch {torch.__version__}: {last_line}"

    def run(self, node_id):
        """The test's outcome, and the text that explains it."""
        if self._process is None and not self._start():
            return "failed", self._end_after_crash()
        try:
            print(json.dumps(node_id), file=self._process.stdin, flush=True)
            answer = self._process.stdout.readline()
        except BaseException:  # After a timeout, a late answer would be taken for the next test's.
            self._process.kill()
            self.close()
            raise
        return json.loads(answer) if answer else ("failed", self._end_after_crash())

    def close(self):
        if self._process is not None:
            process, self._process = self._process, None
            process.stdin.close()  # That ends its session.
            process.wait()
            process.stdout.close()
            self._folder.cleanup()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="stand-in-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        paths = [str(_TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
        arguments = [f"--basetemp={self._folder.name}/tests", *sorted(self.files)]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "stand_in.child", *arguments],
                cwd=_TESTS.parent,
                env=environment | {"PYTHONPATH": os.pathsep.join(paths)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        return bool(self._process.stdout.readline())

    def _end_after_crash(self):
        """Clean up after a process that has ended by itself, and return what it printed."""
        code = self._process.wait()
        printed = self._log.read_text(errors="replace")[-5000:]
        self.close()
        return f"The stand-in's process ended with code {code}.\n{printed}"


child = Child()


class InChild(pytest.Item):
    """Takes the place of a test, under the same name, and reports how it ended in the child."""

    @classmethod
    def replacing(cls, test):
        item = cls.from_parent(test.parent, name=test.name)
        item._place = test.reportinfo()
        item.own_markers.extend(test.own_markers)
        child.files.add(test.path)
        return item

    def runtest(self):
        if child.problem:
            pytest.skip(child.problem)
        outcome, text = child.run(self.nodeid)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)
        elif outcome == "skipped":
            pytest.skip(text)
        elif outcome == "xfailed":
            pytest.xfail(text)

    def reportinfo(self):
        return self._place
