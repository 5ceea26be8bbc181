"""The CSV format: turning records into rows, and reading and writing whole files."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from hookfit.toolkit import replace_file

Row = dict[str, str]

_INTEGER_COLUMNS = ("epoch", "step")
# A spreadsheet would run a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class NotThisLog(Exception):
    """A file cannot be continued as the run's log. The message says why."""


def to_row(record: Mapping[str, object]) -> Row:
    return {_cell(key): _cell(value) for key, value in record.items()}


def _cell(value: object) -> str:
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


def read(path: Path) -> tuple[list[str], list[Row], list[Row]]:
    """Read the columns, the complete rows, and a list with the last row if a crash cut it short."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        reader = csv.reader(io.StringIO(text, newline=""))
        lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except UnicodeError:
        raise NotThisLog("it is not UTF-8 text") from None
    except csv.Error as error:
        raise NotThisLog(f"it is not valid CSV: {error}") from None
    if not lines:
        raise NotThisLog("it is empty")
    _, columns = lines.pop(0)
    if not {"kind", *_INTEGER_COLUMNS} <= set(columns):
        raise NotThisLog("its first line does not name kind, epoch and step, separated by commas")
    if len(set(columns)) < len(columns):
        raise NotThisLog("two of its columns have the same name")

    torn = []
    if lines and len(lines[-1][1]) < len(columns) and not text.endswith(("\n", "\r")):
        torn = [dict(zip(columns, lines.pop()[1], strict=False))]
    return columns, [_parse_row(columns, cells, number) for number, cells in lines], torn


def _parse_row(columns: list[str], cells: list[str], number: int) -> Row:
    if len(cells) > len(columns):
        raise NotThisLog(f"line {number} has more cells than the header")
    row = dict(zip(columns, cells, strict=False))
    for name in _INTEGER_COLUMNS:
        if not (cell := row.get(name, "")).isdecimal():
            raise NotThisLog(f"line {number} has {cell!r:.40} as its {name}, not a whole number")
    return row


def write(path: Path, columns: list[str], rows: list[Row]) -> list[str]:
    """Replace the file atomically. Returns its columns: `columns`, then the rows' other keys."""
    columns = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    with replace_file(path) as temporary:
        temporary.write_bytes(encode(columns, [dict(zip(columns, columns, strict=True)), *rows]))
    return columns
