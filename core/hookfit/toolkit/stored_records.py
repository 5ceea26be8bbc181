"""Finding run folders, and reading records back from a CSV file that has one in each row."""

import csv
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hookfit.values.errors import UsageError

_KINDS = {"step": 0, "val": 1, "epoch": 2}  # Records of one step are made in this order.
_ALWAYS_NUMBERS = {"samples", "elapsed_s", "lr", "samples_per_s", "train/loss", "val/loss"}
# Numbers as Python and spreadsheets write them. Neither writes "007" or "1e3", so those are text.
_NUMBER = re.compile(r"-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+][0-9]+)?|inf)|nan|NaN")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+(?:[eE][-+][0-9]+)?")
_SWAP_MARKS = str.maketrans(",.", ".,")
_FORMULA_GUARDS = ("'=", "'+", "'-", "'@", "'\t", "'\r")

_Row = tuple[int, list[str]]  # A line's number, and its cells.


def find_folders(root: Path, is_wanted: Callable[[Path, list[str]], bool]) -> list[Path]:
    """`root` and the folders below it for which `is_wanted(folder, names_inside)` is true.

    They are sorted with numbers by value, so `fold-2` comes before `fold-10`. Hidden folders are
    left out. Links are followed, and a folder is listed once, under its own name if possible.

    Example:
        folders = find_folders(Path("runs"), lambda folder, names: "scores.json" in names)
    """
    found, seen = [], set()
    tops = [os.fspath(root)]
    for top in tops:  # Links are added to the list, so they are visited after the real folders.
        for folder, inner, files in os.walk(top):
            status = os.stat(folder)
            if (identity := (status.st_dev, status.st_ino or folder)) in seen:
                inner.clear()
                continue
            seen.add(identity)
            inner[:] = [name for name in inner if not name.startswith(".")]
            tops += filter(os.path.islink, (os.path.join(folder, name) for name in inner))
            if is_wanted(path := Path(folder), inner + files):
                found.append(path)
    return sorted(found, key=_natural_order)


def _natural_order(path: Path) -> list[float | str]:
    pieces = re.split(r"([0-9]+(?:\.[0-9]+)?)", str(path))
    return [float(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def read_records(path: Path, *, all_steps: bool = True) -> list[dict[str, Any]]:
    """The records in a CSV file, oldest first. A blank cell is a key that the record lacks.

    The file may have been sorted, given a title or saved with semicolons by a spreadsheet. A last
    row that a crash cut short is left out. Anything else is a `UsageError` that names the line.

    Args:
        path: A UTF-8 file with the columns `kind`, `epoch` and `step`, among others.
        all_steps: If False, keep only the `step` records that hold some key's latest value. This is
            several times faster.

    Example:
        losses = [record.get("val/loss") for record in read_records(Path("log.csv"))]
    """
    try:
        columns, rows, delimiter = _read_table(path.read_bytes().decode("utf-8-sig"))
        rows = _in_order(columns, rows)
        if not all_steps:
            rows = _without_older_steps(columns, rows)
        return _to_records(columns, rows, delimiter)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{path} cannot be read: {error}.") from None


def _read_table(text: str) -> tuple[list[str], list[_Row], str]:
    """The header, the rows below it, and the delimiter with which the header was found."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        for header in reader:
            columns = [_text(cell.strip()) for cell in header]
            if {"kind", "epoch", "step"} <= set(columns):
                rows = [(reader.line_num, cells) for cells in reader]
                if rows and len(rows[-1][1]) < len(columns) and not text.endswith(("\n", "\r")):
                    rows.pop()
                if twice := [name for name in columns if name and columns.count(name) > 1]:
                    raise ValueError(f"two columns are named {twice[0]!r}. Rename one")
                return columns, rows, delimiter
    raise ValueError("no line names the columns kind, epoch and step, in lower case")


def _in_order(columns: list[str], rows: list[_Row]) -> list[_Row]:
    """The rows that are records, in the order in which they were made. Notes are left out."""
    kind, epoch, step = map(columns.index, ("kind", "epoch", "step"))
    width, placed = len(columns), []
    for line, cells in rows:
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise ValueError(f"line {line} has more cells than the header")
            cells = (cells + [""] * width)[:width]
        try:
            place = int(cells[step]), int(cells[epoch]), _KINDS[cells[kind].strip()]
        except (ValueError, KeyError):
            if cells[kind].strip() not in _KINDS and not cells[step].strip().isdecimal():
                continue
            raise ValueError(
                f"line {line} has kind {cells[kind]!r:.40}, epoch {cells[epoch]!r:.40} and step "
                f"{cells[step]!r:.40}. A record has step, val or epoch, and two plain whole numbers"
            ) from None
        placed.append((place, line, cells))
    placed.sort()
    return [(line, cells) for _, line, cells in placed]


def _without_older_steps(columns: list[str], rows: list[_Row]) -> list[_Row]:
    kind = columns.index("kind")
    latest = {
        next((line for line, cells in reversed(rows) if cells[index]), None)
        for index in range(len(columns))
    }
    return [row for row in rows if row[1][kind] != "step" or row[0] in latest]


def _to_records(columns: list[str], rows: list[_Row], delimiter: str) -> list[dict[str, Any]]:
    has_commas = delimiter != "," and any(
        _DECIMAL_COMMA.fullmatch(cell.strip()) for _, cells in rows for cell in cells
    )
    records: list[dict[str, Any]] = [{} for _ in rows]
    for index, name in enumerate(columns):
        filled = {n: cell for n, row in enumerate(rows) if (cell := row[1][index].strip()) and name}
        cells = [cell.translate(_SWAP_MARKS) if has_commas else cell for cell in filled.values()]
        are_numbers = list(map(_NUMBER.fullmatch, cells))
        values: list[Any]
        if name in ("epoch", "step") or (all(are_numbers) and "".join(cells).isdecimal()):
            values = list(map(int, cells))
        elif all(are_numbers):
            values = list(map(float, cells))
        elif set(cells) <= {"True", "False"}:
            values = [cell == "True" for cell in cells]
        elif name in _ALWAYS_NUMBERS or (name.startswith(("train/", "val/")) and any(are_numbers)):
            line, wrong = rows[list(filled)[are_numbers.index(None)]]
            raise ValueError(
                f"line {line} has {wrong[index]!r:.40} as its {name}. Write a plain number, such "
                f"as {'1234,5' if has_commas else '1234.5'}"
            )
        else:
            values = cells if name == "kind" else [_text(rows[n][1][index]) for n in filled]
        for number, value in zip(filled, values, strict=True):
            records[number][name] = value
    return records


def _text(cell: str) -> str:
    """Remove the quote that keeps a spreadsheet from running text as a formula."""
    return cell[1:] if cell.startswith(_FORMULA_GUARDS) else cell
