"""The file format: reading it back, and writing it without ever losing a row."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from hookfit.toolkit import replace_file

Row = dict[str, str]

_NUMBERED = ("epoch", "step")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_row(record: Mapping[str, Any]) -> Row:
    return {_cell(key): _cell(value) for key, value in record.items()}


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    return "" if value is None else repr(value)


def encode(columns: list[str], rows: Iterable[Row]) -> bytes:
    lines = []
    for row in rows:
        line = io.StringIO()
        # Before Python 3.13 a lone carriage return is quoted only if the terminator has one.
        csv.writer(line, lineterminator="\r\n").writerow([row.get(name, "") for name in columns])
        lines.append(line.getvalue()[:-2] + "\n")
    return "".join(lines).encode(errors="backslashreplace")


def read(path: Path) -> tuple[list[str], list[Row], list[Row]] | None:
    """Columns, rows, and a last row that a crash cut short. None if the file is not understood."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        columns, *lines = filter(any, csv.reader(io.StringIO(text, newline="")))
    except (ValueError, csv.Error):
        return None
    rows = [dict(zip(columns, line, strict=False)) for line in lines]
    is_torn = lines and len(lines[-1]) < len(columns) and not text.endswith(("\n", "\r"))
    torn = [rows.pop()] if is_torn else []
    understood = (
        len(set(columns)) == len(columns)
        and {"kind", *_NUMBERED} <= set(columns)
        and all(len(line) <= len(columns) for line in lines)
        and all(row.get(name, "").isdecimal() for row in rows for name in _NUMBERED)
    )
    return (columns, rows, torn) if understood else None


def write(path: Path, columns: list[str], rows: Iterable[Row]) -> None:
    """Replace the file in one move, so that a crash leaves the old one or the new."""
    with replace_file(path) as temporary:
        temporary.write_bytes(encode(columns, [dict(zip(columns, columns, strict=True)), *rows]))


def unused_name(path: Path) -> Path:
    """`metrics.1.csv`, or the first such name that is free."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
