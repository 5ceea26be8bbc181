"""Finding the header and the records' rows in a CSV file, which a user may have saved again."""

import csv
import re
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

KINDS = ("step", "val", "epoch")  # Records of one step are made in this order.
UNNAMED = "Unnamed: "  # How pandas starts the name of a column that has none.

_MAX_BYTES = 2**30
_PLACE = ("kind", "epoch", "step")
# pandas writes "1.0" once a column has a blank cell. But "1.000" and "1,000" may be a thousand.
_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,18})(?:[.,](?:0{1,2}|0{4,}))?\s*")

Row = tuple[int, list[str]]  # A line's number, and its cells.


class StoredTable(NamedTuple):
    """A CSV file's cells, as text.

    Attributes:
        columns: Their names, each different. One without a name gets one like "Unnamed: 0".
        rows: The line number and the cells of each record. Its kind, epoch and step are spelt as
            hookfit writes them. It may have fewer cells than there are columns.
        others: The same for titles, notes, a last row that a crash cut short, and the rows in
            `faults`.
        faults: A message for each row that looks like a record, but has no valid place in a run.
        delimiter: A comma, a semicolon or a tab.
    """

    columns: list[str]
    rows: list[Row]
    others: list[Row]
    faults: list[str]
    delimiter: str


def read_table(path: Path) -> StoredTable:
    """The cells of a log, for a plugin that writes it again. To get values, call `read_records`.

    A file that is no such log, or is larger than 1 GiB, is a `ValueError` that gives the cause.

    Example:
        table = read_table(Path("log.csv"))
        rows = [dict(zip(table.columns, cells)) for line, cells in table.rows]
    """
    if path.stat().st_size > _MAX_BYTES or not path.is_file():
        raise ValueError("it is larger than 1 GiB, or is not a regular file")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
        delimiter, start, columns = _find_header(lines)
        reader = csv.reader(lines, delimiter=delimiter)
        rows = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except UnicodeError:
        raise ValueError("it is not UTF-8 text. Save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise ValueError(f"it is not valid CSV: {error}") from None

    titles = [(line, [" ".join(cells).strip()]) for line, cells in rows if line < start]
    rows = [row for row in rows if row[0] > start]
    table = StoredTable(columns, [], titles, [], delimiter)
    if rows and len(rows[-1][1]) < len(columns) and not lines[-1].endswith(("\n", "\r")):
        table.others.append(rows.pop())
    _sort_into(table, rows)
    return table


def _find_header(lines: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line number and the columns."""
    for delimiter in ",;\t":
        reader = csv.reader(lines, delimiter=delimiter)
        with suppress(csv.Error):  # With the wrong delimiter, a wide row is too long for one cell.
            for cells in reader:
                if {cell.strip().lower() for cell in cells}.issuperset(_PLACE):
                    return delimiter, reader.line_num, _column_names(cells)
    raise ValueError("no line names the columns kind, epoch and step")


def _column_names(header: list[str]) -> list[str]:
    names = header
    if not set(names).issuperset(_PLACE):
        names = [name.strip() for name in names]
    if not set(names).issuperset(_PLACE):  # The header was put in capitals. "val/mAP" was not.
        names = [name.lower() if name[:1].isupper() else name for name in names]
        names = [name.lower() if name.lower() in _PLACE else name for name in names]
    taken = set(names)
    free = (name for n in count() if (name := f"{UNNAMED}{n}") not in taken)
    names = [name if name.strip() else next(free) for name in names]
    commonest, times = Counter(name.strip() for name in names).most_common(1)[0]
    if times > 1:
        raise ValueError(f"two columns are named {commonest!r:.80}. Rename one")
    return names


def _sort_into(table: StoredTable, rows: list[Row]) -> None:
    """Add each row to the table's records or to its other rows."""
    places = [table.columns.index(name) for name in _PLACE]
    at_kind, at_epoch, at_step = places
    width = len(table.columns)
    # Blank cells may end every row. In one row alone, they show that its values were shifted.
    longest = max(width, min((len(cells) for _, cells in rows), default=0))
    for line, cells in rows:
        if len(cells) > longest or "".join(cells[width:]).strip():
            raise ValueError(f"line {line} has more cells than the header")
        del cells[width:]
        kind, epoch, step = (cells[at] if at < len(cells) else "" for at in places)
        is_kind = kind.strip().lower() in KINDS
        whole_epoch, whole_step = _WHOLE_NUMBER.fullmatch(epoch), _WHOLE_NUMBER.fullmatch(step)
        if is_kind and whole_epoch and whole_step:
            cells[at_kind] = kind.strip().lower()
            cells[at_epoch], cells[at_step] = whole_epoch[1], whole_step[1]
            table.rows.append((line, cells))
            continue
        table.others.append((line, cells))
        if is_kind or whole_step:
            table.faults.append(
                f"line {line} has kind {kind!r:.40}, epoch {epoch!r:.40} and step {step!r:.40}. "
                "A record has step, val or epoch, and two plain whole numbers"
            )
