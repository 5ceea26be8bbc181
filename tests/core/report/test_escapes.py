"""The bar, the engine's lines and hookfit's messages show control characters as escapes."""

import sys

import pytest

from hookfit import HookfitWarning, ResumeError, fit, hookimpl
from reference import make_batches, make_model

TEXT, SHOWN = "a\x1b[2J\x07b", r"a\x1b[2J\x07b"


class Talker:
    @hookimpl
    def transform_record(self, record):
        return {**record, f"val/{TEXT}": 0.5}

    @hookimpl
    def on_fit_start(self, state):
        state.print(f"Note:\n\t{TEXT}")
        with state.progress_bar(f"Title {TEXT}", 1) as show:
            show(1)

    @hookimpl
    def get_stop_reason(self, state):
        return TEXT if state.history else None


def test_the_bar_and_the_lines(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit(make_model(), make_batches(4), epochs=3, plugins=[Talker()])
    printed = "".join(capsys.readouterr())
    assert "\x1b[2J" not in printed and "\x07" not in printed
    for start in ("Note:\n\t", "Title ", "val/", "Stopped: "):
        assert start + SHOWN in printed


@pytest.mark.parametrize("kind", [ResumeError, HookfitWarning])
def test_errors_and_warnings(kind):
    assert str(kind(f"runs/{TEXT} is empty.\nFill it.")) == f"runs/{SHOWN} is empty.\nFill it."
