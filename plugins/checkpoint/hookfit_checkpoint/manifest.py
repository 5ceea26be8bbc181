"""Writing and reading a checkpoint's manifest.json, and checking its files against it."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookfit import ResumeError
from hookfit_checkpoint.tensorfile import file_checksum

FORMAT = 1
NAME = "manifest.json"
MODEL, STATE = "model.safetensors", "state.safetensors"
MAX_BYTES = 1 << 20
MAX_DEPTH = 8

Manifest = dict[str, Any]

_FIELDS = {"run": str, "step": int, "epoch": int, "versions": dict, "files": dict}
_SCORE = {"monitor": str, "mode": str, "value": float}
_OPTIONAL_FIELDS = {"score": _SCORE, "best": {**_SCORE, "step": int}}
_ADVICE = " Copy it again, or use another checkpoint."
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*"?|[][{}]', re.DOTALL)


class Damaged(ResumeError):
    """A checkpoint has changed since it was written. A resume may fall back to an earlier one."""

    @property
    def finding(self) -> str:
        """The message without its advice."""
        return str(self).removesuffix(_ADVICE)


def damaged(path: Path, cause: str) -> Damaged:
    return Damaged(f"{path} is damaged: {cause}.{_ADVICE}")


def write(folder: Path, fields: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, **fields}
    with (folder / NAME).open("wb") as file:
        file.write(
            json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=2).encode() + b"\n"
        )
        file.flush()
        os.fsync(file.fileno())


def _checksum(manifest: Mapping[str, Any]) -> int:
    # Computed from the values, because git or an editor may change the file's whitespace.
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def read(folder: Path) -> Manifest:
    manifest = _parse(folder)
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise damaged(folder, f"{NAME} names no format")
    if version > FORMAT:
        raise ResumeError(
            f"{folder} has format {version}, and this hookfit-checkpoint reads up to {FORMAT}. "
            "Upgrade hookfit-checkpoint."
        )
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise damaged(folder, f"{NAME} was edited, so it fails its checksum")
    wrong = [key for key, kind in _FIELDS.items() if type(manifest.get(key)) is not kind]
    wrong += [key for key, kinds in _OPTIONAL_FIELDS.items() if not _fits(manifest.get(key), kinds)]
    if wrong:
        raise damaged(folder, f"{NAME} has no valid {wrong[0]!r}")
    if sorted(manifest["files"]) != [MODEL, STATE]:
        raise damaged(folder, f"{NAME} must list {MODEL} and {STATE}, and no other file")
    return manifest  # type: ignore[no-any-return]


def _fits(field: object, kinds: Mapping[str, type]) -> bool:
    """Whether `field` is None, or a dict with exactly these keys and types."""
    return field is None or (
        isinstance(field, dict) and {key: type(value) for key, value in field.items()} == kinds
    )


def _parse(folder: Path) -> Any:
    path = folder / NAME
    if not path.is_file():
        raise damaged(folder, f"it has no {NAME}")
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise damaged(folder, f"{NAME} is larger than {MAX_BYTES >> 20} MiB")
    try:
        text = raw.decode(json.detect_encoding(raw))
        depth = 0
        for token in _STRING_OR_BRACKET.findall(text):
            depth += (token in "[{") - (token in "]}")
            if depth > MAX_DEPTH:
                raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
        return json.loads(text)
    except ValueError as error:
        raise damaged(folder, f"{NAME} cannot be read ({error})") from None


def verify(folder: Path, names: tuple[str, ...] = (MODEL, STATE)) -> Manifest:
    """Check the sizes and checksums of the named files, and return the manifest."""
    manifest = read(folder)
    listed = {name: manifest["files"][name] for name in names}
    for name, entry in listed.items():
        if not (folder / name).is_file():
            raise damaged(folder, f"it has no {name}")
        size = (folder / name).stat().st_size
        written = entry.get("bytes") if isinstance(entry, dict) else None
        if size != written:
            raise damaged(folder, f"{name} has {size} bytes, and {written} were written")
    for name, entry in listed.items():
        if file_checksum(folder / name) != entry.get("crc32"):
            raise damaged(folder, f"{name} fails its checksum")
    return manifest
