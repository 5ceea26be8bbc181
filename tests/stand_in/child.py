"""A pytest session with the stand-in installed, which runs the tests that its parent names.

Each line of its input is a test's node ID. Each line of its output is JSON: first "ready", and
then an outcome and a text for each test.
"""

import json
import os
import sys

import pytest
import torch

from stand_in import backend


class RunOnRequest:
    """A pytest plugin that collects a file when one of its tests is first asked for."""

    def __init__(self, requests, answers):
        self._requests, self._answers = requests, answers
        self._items, self._reports = {}, []

    def pytest_collection(self):
        return True

    def pytest_runtestloop(self, session):
        self._answer("ready")
        for line in self._requests:
            self._reports.clear()
            node_id = json.loads(line)
            if node_id not in self._items:
                found = session.perform_collect([node_id.partition("::")[0]])
                self._items.update({item.nodeid: item for item in found})
            if node_id in self._items:
                session.config.hook.pytest_runtest_protocol(
                    item=self._items[node_id], nextitem=None
                )
            self._answer(self._result())
        return True

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self._reports.append(report)

    def _result(self):
        for report in self._reports:
            if report.failed:
                sections = (f"--- {title} ---\n{text}" for title, text in report.sections)
                return "failed", "\n".join([report.longreprtext, *sections])
        for report in self._reports:
            if hasattr(report, "wasxfail") and report.skipped:
                return "xfailed", report.wasxfail
            if report.skipped:
                return "skipped", report.longrepr[2].removeprefix("Skipped: ")
        if not self._reports:
            return "failed", "The stand-in's process did not collect a test of this name."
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
