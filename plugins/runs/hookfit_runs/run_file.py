"""The format of `run.json`: writing it, and reading it with checks. `docs/runs.md` describes it."""

import json
import math
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from hookfit import UsageError
from hookfit.toolkit import check_json, flatten, read_json, replace_file

FILENAME = "run.json"
FORMAT = 1

# The parts that say what the run was. The others say how it went.
SETTINGS = (
    "config",
    "arguments",
    "model",
    "optimizers",
    "plugins",
    "seed",
    "command",
    "directory",
    "git",
    "versions",
    "hardware",
)
_NOT_FINITE = "not_finite"
_EXTREMES = {str: {"value": float, "step": int}}
_FIELDS = {
    "run_id": str,
    "status": str,
    "reason": (str, None),
    "updated": lambda text: datetime.fromisoformat(text).timestamp() >= 0,
    "plugins": dict,
    "hardware": dict,
    "starts": [{"time": str, "resumed": (bool, None)}],
    "modes": {str: ("min", "max")},
    "last": {str: (float, str, bool, None, {_NOT_FINITE: ("nan", "inf", "-inf")})},
    "min": _EXTREMES,
    "max": _EXTREMES,
}

Info = dict[str, Any]


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def settings_of(info: Info) -> dict[str, Any]:
    """The settings by their dotted names, such as `config.lr`."""
    flat = flatten({part: info[part] for part in SETTINGS if info.get(part) not in (None, {})})
    # Whether a plugin was used is a setting too, even if it has no arguments.
    return flat | {f"plugins.{name}": True for name in info.get("plugins") or ()}


def identity(value: object) -> object:
    """A stand-in that is equal for equal settings. Unlike in Python, True differs from 1."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    is_number = type(value) in (int, float) and value == value
    return value if is_number or isinstance(value, str) else (type(value), repr(value))


def write(path: Path, info: Info) -> None:
    last = {key: _as_json(value) for key, value in info["last"].items()}
    text = json.dumps({**info, "last": last}, indent=2, ensure_ascii=False, allow_nan=False)
    with replace_file(path) as temporary:
        # A file name that is not valid Unicode becomes an escape, which JSON allows.
        temporary.write_bytes(f"{text}\n".encode(errors="backslashreplace"))


def read(path: Path) -> Info:
    """The file's content. A damaged, foreign or newer file is a `UsageError` that names it."""

    def damaged(cause: str) -> UsageError:
        return UsageError(f"{path} is damaged: {cause}.")

    try:
        info = read_json(path, damaged=damaged)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if not isinstance(info, dict) or "format" not in info:
        raise UsageError(f"{path} has no format number, so RunInfo did not write it.")
    check_json(info, {"format": int}, damaged)
    if (version := info["format"]) > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this version reads up to {FORMAT}. "
            "Upgrade hookfit-runs."
        )
    check_json(info, _FIELDS, damaged)
    if not info["starts"]:
        raise damaged("its 'starts' is empty")
    return info | {"last": {key: _from_json(value) for key, value in info["last"].items()}}


def _as_json(value: object) -> object:
    """JSON has no NaN or infinity. As text they would look like a record's own text."""
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return value if is_finite else {_NOT_FINITE: str(value)}


def _from_json(value: Any) -> object:
    return float(value[_NOT_FINITE]) if isinstance(value, dict) else value
