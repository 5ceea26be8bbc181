"""A test for each outcome. Only the child collects these, so that its reports can be checked."""

import pytest


def test_passed():
    pass


def test_failed():
    raise ValueError("on purpose")


def test_skipped():
    pytest.skip("on purpose")
