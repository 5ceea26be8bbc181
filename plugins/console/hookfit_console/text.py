"""Formatting numbers and times for a terminal."""

import math
import unicodedata

from hookfit.toolkit import printable


def value(key: str, item: object) -> str:
    """A record's value, in the form that suits its key."""
    if item is None:
        return "-"
    if not isinstance(item, float):
        return " ".join(str(item).split())
    if not math.isfinite(item):
        return str(item)
    if key in ("time", "elapsed_s"):
        return duration(item)
    if key in ("samples_per_s", "tokens_per_s"):
        return f"{item:,.0f}" if item >= 100 else f"{item:.3g}"
    if key == "lr" or 0 < abs(item) < 0.001 or abs(item) >= 1e7:
        return f"{item:.2e}"
    return f"{item:.4f}" if abs(item) < 1000 else f"{item:.1f}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def out_of(done: int, total: int | None) -> str:
    return f"{done}/{total}" if total else str(done)


def width(text: str) -> int:
    """How many cells of a terminal the text takes, once its control characters are escapes."""
    text = printable(text)
    wide = sum(unicodedata.east_asian_width(each) in "WF" for each in text)
    return len(text) + wide - sum(bool(unicodedata.combining(each)) for each in text)


def right(text: str, cells: int) -> str:
    """Right-align the text. Unlike `str.rjust`, this allows for wide characters and escapes."""
    return " " * (cells - width(text)) + printable(text)
