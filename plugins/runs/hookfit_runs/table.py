"""Printing values and tables, for a terminal, a pipe or a spreadsheet."""

import csv
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence

from wcwidth import wcswidth

from hookfit.toolkit import printable

ABSENT = "-"

_GAP = "  "
_WIDEST_CELL = 40
_LOOKS_LIKE_NO_TEXT = re.compile(
    r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf|nan|true|false|none|-|['\"\[{].*|", re.I
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Table = Sequence[Sequence[str]]  # The first row is the header.


def setting_text(name: str, value: object) -> str:
    """A value in full. Text is quoted where it could be taken for something else, as '007' is."""
    if value is ...:
        return ABSENT
    if name == "command" and isinstance(value, list):
        return printable(shlex.join(map(str, value)))
    if isinstance(value, str):
        is_plain = value.isprintable() and value == " ".join(value.split())
        return value if is_plain and not _LOOKS_LIKE_NO_TEXT.fullmatch(value) else repr(value)
    return repr(value)


def score_text(value: object, digits: int = 5) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"
    return setting_text("", ... if value is None else value)


def print_table(table: Table, *, may_wrap: bool = False) -> None:
    """Print aligned columns. A pipe gets each row whole, on one line.

    A terminal gets the columns that do not fit in further blocks, each with the first column again,
    and long cells shortened. With `may_wrap`, long cells go on in the next lines instead.
    """
    columns = [[_encodable(printable(cell)) for cell in each] for each in zip(*table, strict=True)]
    if not sys.stdout.isatty():
        blocks = [columns]
    elif may_wrap:
        blocks = [_wrapped(columns, shutil.get_terminal_size().columns)]
    else:
        blocks = list(_in_blocks(columns, shutil.get_terminal_size().columns))
    print("\n\n".join(map(_aligned, blocks)))


def print_csv(rows: Sequence[Sequence[object]]) -> None:
    """Print values in full. Text that a spreadsheet would run as a formula gets a leading quote.

    A terminal gets control characters as escapes. A pipe gets the text as it is.
    """
    is_terminal = sys.stdout.isatty()

    def cell(value: object) -> object:
        if not isinstance(value, (str, list)):
            return value
        text = _encodable(printable(str(value)) if is_terminal else str(value))
        return f"'{text}" if text.startswith(_FORMULA_STARTS) else text

    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(cell, row) for row in rows)


def _aligned(columns: list[list[str]]) -> str:
    padded = []
    for column in columns:
        widths = list(map(_width, column))
        widest = max(widths)
        padded.append([c + " " * (widest - w) for c, w in zip(column, widths, strict=True)])
    return "\n".join(_GAP.join(row).rstrip(" ") for row in zip(*padded, strict=True))


def _in_blocks(columns: list[list[str]], room: int) -> Iterator[list[list[str]]]:
    if sum(max(map(_width, each)) + len(_GAP) for each in columns) - len(_GAP) <= room:
        yield columns
        return
    first = [_shortened(cell, room // 2) for cell in columns[0]]
    room -= max(map(_width, first))
    widest = min(_WIDEST_CELL, room - len(_GAP))
    block, used = [first], 0
    for column in columns[1:]:
        column = [_shortened(cell, widest) for cell in column]
        needed = len(_GAP) + max(map(_width, column))
        if used and used + needed > room:
            yield block
            block, used = [first], 0
        block.append(column)
        used += needed
    yield block


def _wrapped(columns: list[list[str]], room: int) -> list[list[str]]:
    widths = [max(map(_width, column)) for column in columns]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > room and max(widths) > 2:
        widths[widths.index(max(widths))] -= 1
    wrapped: list[list[str]] = [[] for _ in columns]
    for row in zip(*columns, strict=True):
        cells = [list(_pieces(cell, width)) for cell, width in zip(row, widths, strict=True)]
        height = max(map(len, cells))
        for column, lines in zip(wrapped, cells, strict=True):
            column += lines + [""] * (height - len(lines))
    return wrapped


def _pieces(text: str, width: int) -> Iterator[str]:
    piece = ""
    for character in text:
        if piece and _width(piece + character) > width:
            yield piece
            piece = ""
        piece += character
    yield piece


def _shortened(text: str, width: int) -> str:
    """Leave out the middle. Names and paths most often differ at their ends."""
    if _width(text) <= width:
        return text
    start = next(_pieces(text, (width - 3) // 3))
    end = next(_pieces(text[::-1], width - 3 - _width(start)))[::-1]
    return f"{start}...{end}"


def _width(text: str) -> int:
    return len(text) if text.isascii() else wcswidth(text)


def _encodable(text: str) -> str:
    """Escape what the output's encoding lacks, as a pipe's on Windows often does."""
    if text.isascii():
        return text
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
