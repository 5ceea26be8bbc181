"""A pytest session with the stand-in installed, which runs the tests that its parent names.

Its arguments are pytest's.
Each line of its input is a test's node ID. Each line of its output is JSON: first "ready", and
then an outcome and a text for each test.
"""

import json
import os
import sys

import pytest
import torch

from stand_in import asserts, backend


class RunOnRequest:
    """A pytest plugin that runs each collected test when it is asked for, and not before."""

    def __init__(self, requests, answers):
        self._requests, self._answers = requests, answers
        self._reports, self._collection_errors = [], []

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        self._answer("ready")
        for line in self._requests:
            if item := items.get(json.loads(line)):
                self._reports.clear()
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                self._answer(self._result())
            else:
                problem = "The stand-in's process did not collect this test."
                self._answer(["failed", "\n".join([problem, *self._collection_errors])])
        return True

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self._collection_errors.append(report.longreprtext)

    def _result(self):
        bad_value = asserts.repair()
        for report in self._reports:
            if report.failed:
                sections = (f"--- {title} ---\n{text}" for title, text in report.sections)
                return "failed", "\n".join([report.longreprtext, *sections])
        if bad_value:  # The test caught the error, but on CUDA its process would be lost.
            return "failed", f"The test left the device with a device-side assert: {bad_value}"
        for report in self._reports:
            if hasattr(report, "wasxfail") and report.skipped:
                return "xfailed", report.wasxfail
            if report.skipped:
                return "skipped", report.longrepr[2].removeprefix("Skipped: ")
        return "passed", ""

    def _answer(self, value):
        print(json.dumps(value), file=self._answers, flush=True)


def main():
    # Keep the two pipes to the parent apart from whatever pytest and the tests read and print.
    with open(os.dup(0)) as requests, open(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        torch.set_num_threads(1)
        backend.install()
        backend.check()
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", *sys.argv[1:]]
        pytest.main(options, plugins=[RunOnRequest(requests, answers)])


if __name__ == "__main__":
    main()
