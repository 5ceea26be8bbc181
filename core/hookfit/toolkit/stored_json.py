"""Reading a stored JSON file, within limits and with checked types."""

import json
import re
import reprlib
import sys
import zlib
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

from hookfit.values.errors import UsageError

MAX_DEPTH = 32
MAX_VALUES = 4_000_000  # A value may take two bytes in the file, and fifty times that in memory.

_STRING_OR_FILLER = re.compile(r'"[^"]*"?|[^][{}"]+')
_STEP_IN_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}
_TYPE_NAMES = {
    str: "text",
    int: "a count",
    float: "a finite number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}

Damaged = Callable[[str], Exception]  # Makes the error to raise, from the words for its cause.


def read_json(
    source: Path | bytes,
    shape: object = object,
    *,
    damaged: Damaged | None = None,
    max_bytes: int = 64 * 2**20,
) -> Any:
    """The value in a JSON file, if the file is within the limits and the value has this shape.

    The limits are `max_bytes`, 32 levels of nesting and 4 million values. They are checked before
    the text is parsed. An `OSError` is passed on, as it says nothing about the file's content.

    Args:
        source: A file, or its bytes.
        shape: What the value must be like. See `check_json`.
        damaged: Makes the error from a cause such as "it is larger than 64 MiB". The default is a
            `UsageError` that names the file.

    Example:
        scores = read_json(state.run_dir / "scores.json", {"step": int, "values": [float]})
    """
    name = source if isinstance(source, Path) else "The JSON text"
    damaged = damaged or (lambda cause: UsageError(f"{name} is damaged: {cause}."))
    size = source.stat().st_size if isinstance(source, Path) else len(source)
    if size > max_bytes:
        raise damaged(f"it is larger than {max_bytes / 2**20:g} MiB")
    if isinstance(source, Path) and not source.is_file():  # A pipe or a device may never end.
        raise damaged("it is not a regular file")
    raw = source.read_bytes() if isinstance(source, Path) else source
    try:
        text = raw.decode(json.detect_encoding(raw))
        fault = _limit_passed(text)
        value = None if fault else json.loads(text)
    except ValueError as error:
        fault = f"it is not valid JSON ({error})"
    if fault:
        raise damaged(fault)
    check_json(value, shape, damaged)
    return value


def _limit_passed(text: str) -> str | None:
    """Python's parser has no limits, and overflows the stack if the recursion limit was raised."""
    # Each value follows a comma or a bracket, and each key has two quotes.
    if sum(map(text.count, ",[{")) > MAX_VALUES or text.count('"') > 4 * MAX_VALUES:
        return f"it has over {MAX_VALUES:,} values"
    without_escapes = text.replace("\\\\", "").replace('\\"', "")
    brackets = _STRING_OR_FILLER.sub("", without_escapes)
    if max(accumulate(map(_STEP_IN_DEPTH.__getitem__, brackets)), default=0) > MAX_DEPTH:
        return f"it is nested over {MAX_DEPTH} levels deep"
    return None


def check_json(value: object, shape: object, damaged: Damaged) -> None:
    """Raise `damaged(cause)` unless a value from JSON has this shape. The cause names the field.

    | Shape | Stands for |
    |---|---|
    | `str`, `bool`, `list`, `dict`, `object` | A value of that type |
    | `int` | A count: a whole number from 0 up to 2**63 |
    | `float` | Any finite number |
    | `[shape]` | A list of such values |
    | `{str: shape}` | An object with any keys, and such values |
    | `{"key": shape}` | An object with these keys, and maybe more. A missing one counts as null. |
    | `None`, `"min"` | That very value |
    | `(shape, shape)` | Any one of these |
    | A function | A value for which it returns something true, and raises nothing |

    Example:
        if manifest["format"] == 2:
            check_json(manifest, {"mode": ("min", "max"), "note": (str, None)}, UsageError)
    """
    if fault := _fault(value, shape, ""):
        raise damaged(fault)


def _fault(value: Any, shape: Any, place: str) -> str | None:
    """What is wrong with `value`, which stands at `place`. None if it has the shape."""
    if isinstance(shape, tuple):
        faults = [_fault(value, option, place) for option in shape]
        return faults[0] if all(faults) else None
    if not _fits(value, shape):
        subject = f"its {place.removeprefix('.')!r:.200}" if place else "it"
        if value is None and place:
            return f"{subject} is missing"
        kind = type(shape) if isinstance(shape, (list, dict)) else shape
        wrong = f"not {_TYPE_NAMES[kind]}" if kind in _TYPE_NAMES else "which is not allowed"
        return f"{subject} is {reprlib.repr(value):.80}, {wrong}"
    if isinstance(shape, list):
        found = (_fault(item, shape[0], f"{place}[{n}]") for n, item in enumerate(value))
    elif isinstance(shape, dict):
        fields = dict.fromkeys(value, shape[str]) if str in shape else shape
        found = (_fault(value.get(key), inner, f"{place}.{key}") for key, inner in fields.items())
    else:
        return None
    return next(filter(None, found), None)


def _fits(value: Any, shape: Any) -> bool:
    """Whether `value` has the shape, without a look inside a list or an object."""
    if shape is int:
        return type(value) is int and 0 <= value < 2**63
    if shape is float:
        return type(value) in (int, float) and abs(value) <= sys.float_info.max
    if isinstance(shape, type):
        return isinstance(value, shape)
    if not callable(shape):
        return type(value) is type(shape) and (isinstance(shape, (list, dict)) or value == shape)
    try:
        return bool(shape(value))
    except (TypeError, ValueError, OverflowError):
        return False


def json_checksum(value: object) -> int:
    """A CRC-32 that tells whether a stored value was edited. Spacing and key order do not count.

    Example:
        path.write_text(json.dumps({"scores": scores, "crc32": json_checksum(scores)}))
    """
    return zlib.crc32(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
