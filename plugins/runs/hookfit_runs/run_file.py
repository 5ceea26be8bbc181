"""The format of `run.json`: writing it, and reading it with checks. `docs/runs.md` describes it."""

import json
import math
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from hookfit import UsageError
from hookfit.toolkit import flatten, replace_file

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
_TYPES = {
    "run_id": str,
    "status": str,
    "updated": str,
    "starts": list,
    "modes": dict,
    "last": dict,
    "min": dict,
    "max": dict,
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
    try:
        info = json.loads(path.read_bytes())
        version = info.get("format") if isinstance(info, dict) else None
        if type(version) is not int:
            raise UsageError(f"{path} has no format number, so RunInfo did not write it.")
        if version > FORMAT:
            raise UsageError(
                f"{path} has format {version}, and this version reads up to {FORMAT}. "
                "Upgrade hookfit-runs."
            )
        _check(info)
        info["last"] = {key: _from_json(value) for key, value in info["last"].items()}
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None
    return dict(info)


def _check(info: Info) -> None:
    """Raise a ValueError if a part that readers rely on is missing or of another type."""
    for part, kind in _TYPES.items():
        if not isinstance(info.get(part), kind):
            raise ValueError(f"{part!r} is missing or is not a {kind.__name__}")
    datetime.fromisoformat(info["updated"])
    extremes = [*info["min"].values(), *info["max"].values()]
    are_valid = {
        "starts": info["starts"] and all(_has(each, time=str) for each in info["starts"]),
        "modes": all(mode in ("min", "max") for mode in info["modes"].values()),
        "min or max": all(_has(each, value=(int, float), step=int) for each in extremes),
        "hardware or plugins": _has(info, hardware=dict, plugins=dict),
    }
    for part, is_valid in are_valid.items():
        if not is_valid:
            raise ValueError(f"its {part} cannot be used")


def _has(entry: object, **types: type | tuple[type, ...]) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(k), t) for k, t in types.items())


def _as_json(value: object) -> object:
    """JSON has no NaN or infinity. As text they would look like a record's own text."""
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return value if is_finite else {_NOT_FINITE: str(value)}


def _from_json(value: Any) -> object:
    return float(value.get(_NOT_FINITE, "")) if isinstance(value, dict) else value
