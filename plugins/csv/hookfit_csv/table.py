"""The CSV format: turning records into rows, and reading and writing whole files."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from hookfit.toolkit import read_table, replace_file

Row = dict[str, str]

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
    """Read the columns, the records' rows, and the others, such as notes or a row cut short."""
    try:
        table = read_table(path)
    except ValueError as cause:
        raise NotThisLog(str(cause)) from None
    if table.delimiter != ",":  # Its numbers may have decimal commas, and the new ones would not.
        raise NotThisLog("its cells are not separated by commas")
    rows, others = (
        [dict(zip(table.columns, cells, strict=False)) for _, cells in lines]
        for lines in (table.rows, table.others)
    )
    return table.columns, rows, others


def write(path: Path, columns: list[str], rows: list[Row]) -> list[str]:
    """Replace the file atomically. Returns its columns: `columns`, then the rows' other keys."""
    columns = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    with replace_file(path) as temporary:
        temporary.write_bytes(encode(columns, [dict(zip(columns, columns, strict=True)), *rows]))
    return columns
