"""Writing and reading a checkpoint's manifest.json, and checking its files against it."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hookfit import ResumeError
from hookfit_checkpoint.tensorfile import file_checksum, read_metadata

FORMAT, SHARDED_FORMAT = 1, 3  # Format 2 is that of best.safetensors.
NAME = "manifest.json"
MODEL, STATE = "model.safetensors", "state.safetensors"
SAVE = "hookfit.save"  # The metadata with which a shard file names its save.
MAX_BYTES = 1 << 20
MAX_DEPTH = 8

Manifest = dict[str, Any]
Sums = dict[str, dict[str, int]]  # The size and checksum of each file, by name.

_FIELDS = {"run": str, "step": int, "epoch": int, "versions": dict, "files": dict}
_SHARDED_FIELDS = {**_FIELDS, "processes": int, "save": str}
_SCORE = {"monitor": str, "mode": str, "value": float}
_OPTIONAL_FIELDS = {"score": _SCORE, "best": {**_SCORE, "step": int}}
_ADVICE = " Copy it again, or use another checkpoint."
_OWN_FILE = re.compile(r"manifest\.json|(model|state)(\.rank-[0-9]+)?\.safetensors")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*"?|[][{}]', re.DOTALL)


class Damaged(ResumeError):
    """A checkpoint has changed since it was written. A resume may fall back to an earlier one."""

    @property
    def finding(self) -> str:
        """The message without its advice."""
        return str(self).removesuffix(_ADVICE)


def damaged(path: Path, cause: str) -> Damaged:
    return Damaged(f"{path} is damaged: {cause}.{_ADVICE}")


def file_names(kind: str, processes: int | None) -> list[str]:
    """`MODEL` or `STATE` itself, or in a sharded save the file of that kind for each rank."""
    if processes is None:
        return [kind]
    return [kind.replace(".", f".rank-{rank}.") for rank in range(processes)]


def is_own_file(name: str) -> bool:
    """Whether a checkpoint can have a file of this name."""
    return bool(_OWN_FILE.fullmatch(name))


def write(folder: Path, fields: Mapping[str, Any]) -> None:
    manifest = {"format": SHARDED_FORMAT if "processes" in fields else FORMAT, **fields}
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
    if version not in (FORMAT, SHARDED_FORMAT):
        raise ResumeError(
            f"{folder} has format {version}, and this hookfit-checkpoint reads checkpoints of "
            f"formats {FORMAT} and {SHARDED_FORMAT}. Upgrade hookfit-checkpoint."
        )
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise damaged(folder, f"{NAME} was edited, so it fails its checksum")
    required = _SHARDED_FIELDS if version == SHARDED_FORMAT else _FIELDS
    wrong = [key for key, kind in required.items() if type(manifest.get(key)) is not kind]
    wrong += [key for key, kinds in _OPTIONAL_FIELDS.items() if not _fits(manifest.get(key), kinds)]
    if wrong:
        raise damaged(folder, f"{NAME} has no valid {wrong[0]!r}")
    files = manifest["files"]
    processes = manifest["processes"] = manifest["processes"] if version > FORMAT else None
    if processes is not None and not 0 < processes <= len(files):
        raise damaged(folder, f"{NAME} has no valid 'processes'")
    if files.keys() != {*file_names(MODEL, processes), *file_names(STATE, processes)}:
        each = "" if processes is None else " for each rank"
        raise damaged(folder, f"{NAME} must list {MODEL} and {STATE}{each}, and no other file")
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


def verify(
    folder: Path, kinds: tuple[str, ...] = (MODEL, STATE), share: slice = slice(None)
) -> Manifest:
    """Check the sizes and checksums of the files of these kinds, and return the manifest.

    Args:
        share: Which ranks' files to check, so that several processes can divide the work.
    """
    manifest = read(folder)
    names = (name for kind in kinds for name in file_names(kind, manifest["processes"])[share])
    listed = {name: manifest["files"][name] for name in names}
    for name, entry in listed.items():
        if not (folder / name).is_file():
            raise damaged(folder, f"it has no {name}")
        if manifest["processes"] and (step := _step_of_other_save(folder / name, manifest["save"])):
            raise damaged(folder, f"it has shards from two saves. {name} is from another, {step}")
        size = (folder / name).stat().st_size
        written = entry.get("bytes") if isinstance(entry, dict) else None
        if size != written:
            raise damaged(folder, f"{name} has {size} bytes, and {written} were written")
    for name, entry in listed.items():
        if file_checksum(folder / name) != entry.get("crc32"):
            raise damaged(folder, f"{name} fails its checksum")
    return manifest


def _step_of_other_save(path: Path, save: str) -> str | None:
    with suppress(SafetensorError, ValueError, TypeError, KeyError):  # The checksum will tell.
        mark = json.loads(read_metadata(path)[SAVE])
        if mark["save"] != save:
            return f"at step {mark['step']}"
    return None
