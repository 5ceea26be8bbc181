"""The file of the best weights: where it is, its score, and the checksum that it carries."""

import json
import os
import re
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO

from safetensors import SafetensorError

from hookfit import ResumeError, UsageError
from hookfit.toolkit import read_json
from hookfit_checkpoint import beside_model
from hookfit_checkpoint.contents import Contents, errors_as_damage
from hookfit_checkpoint.folders import Score
from hookfit_checkpoint.manifest import Damaged, damaged
from hookfit_checkpoint.tensorfile import file_checksum, read_metadata

BEST = "best.safetensors"
FORMAT = 3
# A file with only the model's weights keeps this format, which earlier releases read too. Format 1
# has no "format" key and no checksum.
_MODEL_ONLY_FORMAT = 2

_ABOUT, _CHECKSUM = "hookfit.best", "hookfit.crc32"
_BLANK = "00000000"  # Stands in for the checksum's digits while it is computed.
_DIGITS = re.compile(rb'"hookfit\.crc32":"([0-9a-f]{8})"')
_WAITING = re.compile(r"best\.safetensors\.new-([0-9]+)")


def waiting(run_dir: Path) -> list[Path]:
    """Best weights that could not replace `best.safetensors` while it was open, oldest first."""
    found = [path for path in run_dir.glob(f"{BEST}.new-*") if _WAITING.fullmatch(path.name)]
    return sorted(found, key=_number)


def next_waiting(run_dir: Path) -> Path:
    return run_dir / f"{BEST}.new-{max(map(_number, waiting(run_dir)), default=0) + 1}"


def _number(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def files(run_dir: Path) -> list[Path]:
    """`best.safetensors` if it exists, and then the files that wait to replace it."""
    return [path for path in (run_dir / BEST, *waiting(run_dir)) if os.path.lexists(path)]


def newest(path: Path) -> Path:
    """For a `best.safetensors`, the last file that waits to replace it. Otherwise `path`."""
    return [path, *waiting(path.parent)][-1] if path.name == BEST else path


def about_best(path: Path) -> dict[str, Any]:
    """The run, step and score of a file of best weights. Empty if this plugin did not write it."""
    try:
        return dict(read_json(read_metadata(path)[_ABOUT].encode(), {"value": float, "step": int}))
    except (OSError, SafetensorError, UsageError, KeyError):
        return {}


def score_of(about: Score) -> Score:
    """The part of `about_best` that manifests repeat."""
    return {key: about.get(key) for key in ("monitor", "mode", "value", "step")}


def write(path: Path, weights: Contents, about: Score, cancelled: Event) -> None:
    """Write the file, and then put its checksum into its own header."""
    has_more = any(name.startswith(beside_model.PREFIX) for name in weights.tensors)
    version = FORMAT if has_more else _MODEL_ONLY_FORMAT
    weights.metadata |= {_ABOUT: json.dumps({"format": version, **about}), _CHECKSUM: _BLANK}
    crc = weights.write(path, cancelled)["crc32"]
    with path.open("r+b") as file:
        digits = _DIGITS.search(_read_header(file))
        assert digits is not None
        file.seek(digits.start(1))
        file.write(b"%08x" % crc)
        file.flush()
        os.fsync(file.fileno())


def verify(path: Path) -> None:
    """Raise if a safetensors file fails the checksum that it carries. It need not carry one."""
    with errors_as_damage(path):
        has_checksum = _CHECKSUM in read_metadata(path)
    version = about_best(path).get("format", 1)
    if type(version) is int and version > FORMAT:
        raise ResumeError(
            f"{path} has format {version}, and this hookfit-checkpoint reads up to {FORMAT}. "
            "Upgrade hookfit-checkpoint."
        )
    if (has_checksum or version != 1) and not _matches_checksum(path):
        raise damaged(path, "it fails its checksum")


def is_intact(path: Path) -> bool:
    try:
        verify(path)
    except (Damaged, PermissionError):
        return False
    return True


def _matches_checksum(path: Path) -> bool:
    with path.open("rb") as file:
        header = _read_header(file)
    digits = _DIGITS.search(header)
    if digits is None:
        return False
    return file_checksum(path, header[: digits.start(1)] + _BLANK.encode()) == int(digits[1], 16)


def _read_header(file: BinaryIO) -> bytes:
    """The start of a safetensors file: the length of its JSON header, and that header."""
    length = file.read(8)
    return length + file.read(int.from_bytes(length, "little"))
