"""What a run shows: a bar in a terminal or a notebook, and plain lines anywhere."""

import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TextIO

from hookfit.values.credentials import hide_secrets
from hookfit.values.printable import printable
from hookfit.values.types import Tree

_REDRAW_S = 0.1
_FIRST_LINE_S = 30.0
_BAR = (
    "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{remaining} left, {rate_fmt}{postfix}]"
)
_COUNTER = "{desc} {n_fmt} [{elapsed}, {rate_fmt}{postfix}]"


class Progress:
    """One bar for the whole run. Each epoch, validation or replay takes it over in turn."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._next_redraw = float("inf")
        self._notebook = _in_notebook()
        self._live = self._notebook or bool(sys.stderr and sys.stderr.isatty())
        self._bar: Any = None
        self._pass: tuple[str, int | None, str] | None = None
        self._began = self._done_before = self._done = 0.0
        self._summarised = False

    @property
    def _stream(self) -> TextIO:
        return sys.stdout if self._notebook else sys.stderr  # Notebooks show stderr in red.

    def begin(self, title: str, total: int | None, unit: str, done: float = 0) -> None:
        if not self.enabled:
            return
        title = printable(title)
        self._pass = title, total, unit
        self._began, self._done_before, self._done = perf_counter(), done, done
        self._next_redraw = self._began + (_REDRAW_S if self._live else _FIRST_LINE_S)
        if self._live:
            if self._bar is None:
                self._bar = self._new_bar(total)
            bar = self._bar
            bar.desc, bar.unit, bar.postfix = title, f" {unit}", None
            bar.bar_format = _BAR if total else _COUNTER
            bar.total = total
            bar.reset(total)
            bar.n = bar.initial = done
            bar.refresh()

    def _new_bar(self, total: int | None) -> Any:
        widgets = self._notebook and importlib.util.find_spec("ipywidgets")
        base = importlib.import_module("tqdm.notebook" if widgets else "tqdm").tqdm
        # The engine decides when to redraw, so tqdm's monitor thread is turned off.
        bar = type("Bar", (base,), {"monitor_interval": 0})
        options = {} if widgets else {"file": self._stream, "dynamic_ncols": True}
        return bar(total=total, leave=False, smoothing=0, bar_format="{desc}", **options)

    @contextmanager
    def aside(self, title: str, total: int | None) -> Iterator[None]:
        """Show another pass, then go back to the one that it interrupted."""
        interrupted, done, began, due = self._pass, self._done, self._began, self._next_redraw
        self.begin(title, total, "batch")
        yield
        if interrupted is None:
            self.end()
        else:
            self.begin(*interrupted, done)
            if not self._live:
                self._began, self._next_redraw = began, due

    def is_due(self) -> bool:
        """Whether it is time to call `show`."""
        return perf_counter() > self._next_redraw

    def show(self, done: int, loss: float | None) -> None:
        assert self._pass is not None
        title, total, unit = self._pass
        now, self._done = perf_counter(), done
        postfix = "" if loss is None else f"loss {loss:.4g}"
        if self._live:
            self._bar.n, self._bar.postfix = done, postfix
            self._bar.refresh()
            self._next_redraw = now + _REDRAW_S
            return
        spent = now - self._began
        rate = max(done - self._done_before, 1) / spent
        left = f"{duration((total - done) / rate)} left" if total and total > done else ""
        parts = (title, f"{unit} {done}/{total or '?'}", postfix, f"{rate:.3g} {unit}/s", left)
        self.write("  ".join(filter(None, parts)))
        # Keep a log file short: one line for each quarter of the pass, or, if its length is
        # unknown, each time that the elapsed time has doubled.
        self._next_redraw = now + max(_FIRST_LINE_S, total / rate / 4 if total else spent)

    def end(self) -> None:
        self._pass, self._next_redraw = None, float("inf")

    def expect_summary(self) -> None:
        self._summarised = False

    def summarise(self, title: str, record: Mapping[str, Tree]) -> None:
        """Print one line for a record, unless a plugin has printed its own summary."""
        if self.enabled and not self._summarised:
            values = [
                f"{key} {value:.4f}" if 0.01 <= abs(value) < 1000 else f"{key} {value:.4g}"
                for key, value in record.items()
                if "/" in key and isinstance(value, (int, float))
            ]
            self.write(printable("  ".join([title, *values, duration(record["elapsed_s"])])))

    def print(self, text: str, file: TextIO | None, summary: bool) -> None:
        self._summarised |= summary
        self.write(text, file or sys.stdout)

    def write(self, text: str, file: TextIO | None = None) -> None:
        if self._bar is not None:
            self._bar.clear()
        stream = file or self._stream
        try:
            print(printable(hide_secrets(str(text)), keep="\n\t"), file=stream, flush=True)
        except BrokenPipeError:
            # The reader has gone, as tee does at Ctrl-C, and that must not cost the run its last
            # save. Discard further output, as Python's documentation advises.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
        if self._bar is not None and self._pass is not None:
            self._bar.refresh()

    def close(self) -> None:
        self.end()
        if self._bar is not None:
            self._bar.total = None  # A notebook keeps an unfinished bar, and shows it in red.
            self._bar.close()
            self._bar = None


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
