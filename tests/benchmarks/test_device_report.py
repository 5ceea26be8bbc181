"""The report keeps to its time, and has tests for each of its topics."""

import importlib

import pytest

from reference import ROOT


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("device_report")


def test_a_part_that_overruns_is_stopped_with_its_output_so_far(report, monkeypatch):
    monkeypatch.setattr(report, "_GRACE_S", 0.1)
    endless = "import signal; signal.signal(2, signal.SIG_IGN); print('one row'); signal.pause()"
    passed, text = report.run_benchmark("A table.", ["-S", "-c", endless], seconds=2)
    assert not passed and "its time was up" in text and "one row" in text


def test_each_topic_has_a_test(report):
    assert ROOT / "tests/devices/test_cuda.py" in report.files_with_device_tests()
    names = (ROOT / "tests/devices/test_cuda.py").read_text() + "".join(
        path.name for path in report.files_with_device_tests()
    )
    assert [word for word in report._TOPICS.values() if word not in names] == []
