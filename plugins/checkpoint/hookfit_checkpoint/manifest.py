"""Writing and reading a checkpoint's manifest.json, and checking its files against it."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hookfit import ResumeError, UsageError
from hookfit.toolkit import check_json, json_checksum, read_json
from hookfit_checkpoint.tensorfile import file_checksum, read_metadata

FORMAT, SHARDED_FORMAT = 1, 3  # Format 2 is that of best.safetensors.
NAME = "manifest.json"
MODEL, STATE = "model.safetensors", "state.safetensors"
SAVE = "hookfit.save"  # The metadata with which a shard file names its save.
MAX_BYTES = 1 << 20

Manifest = dict[str, Any]
Sums = dict[str, dict[str, int]]  # The size and checksum of each file, by name.

_SCORE = {"monitor": str, "mode": ("min", "max"), "value": float}
_FIELDS = {
    "run": str,
    "step": int,
    "epoch": int,
    "score": (_SCORE, None),
    "best": ({**_SCORE, "step": int}, None),
    "interim": (bool, None),
    "versions": {str: str},
    "files": {str: {"bytes": int, "crc32": int}},
}
_SHARDED_FIELDS = {**_FIELDS, "processes": int, "save": str}
_ADVICE = " Copy it again, or use another checkpoint."
_OWN_FILE = re.compile(r"manifest\.json|(model|state)(\.rank-[0-9]+)?\.safetensors")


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
            json.dumps({**manifest, "crc32": json_checksum(manifest)}, indent=2).encode() + b"\n"
        )
        file.flush()
        os.fsync(file.fileno())


def read(folder: Path) -> Manifest:
    if not (folder / NAME).is_file():
        raise damaged(folder, f"it has no {NAME}")
    fault = partial(damaged, folder / NAME)
    manifest: Manifest = read_json(
        folder / NAME, {"format": int}, damaged=fault, max_bytes=MAX_BYTES
    )
    if (version := manifest["format"]) < FORMAT:
        raise fault("it names no format")
    if version not in (FORMAT, SHARDED_FORMAT):
        raise ResumeError(
            f"{folder} has format {version}, and this hookfit-checkpoint reads checkpoints of "
            f"formats {FORMAT} and {SHARDED_FORMAT}. Upgrade hookfit-checkpoint."
        )
    if manifest.pop("crc32", None) != json_checksum(manifest):
        raise fault("it was edited, so it fails its checksum")
    check_json(manifest, _SHARDED_FIELDS if version == SHARDED_FORMAT else _FIELDS, fault)
    files = manifest["files"]
    processes = manifest["processes"] = manifest["processes"] if version > FORMAT else None
    if processes is not None and not 0 < processes <= len(files):
        raise fault(f"it lists {len(files)} files for {processes} processes")
    if files.keys() != {*file_names(MODEL, processes), *file_names(STATE, processes)}:
        each = "" if processes is None else " for each rank"
        raise fault(f"it must list {MODEL} and {STATE}{each}, and no other file")
    return manifest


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
        if size != entry["bytes"]:
            raise damaged(folder, f"{name} has {size} bytes, and {entry['bytes']} were written")
    for name, entry in listed.items():
        if file_checksum(folder / name) != entry["crc32"]:
            raise damaged(folder, f"{name} fails its checksum")
    return manifest


def _step_of_other_save(path: Path, save: str) -> str | None:
    with suppress(SafetensorError, UsageError, KeyError):  # The checksum will tell.
        mark = read_json(read_metadata(path)[SAVE].encode(), {"save": str, "step": int})
        if mark["save"] != save:
            return f"at step {mark['step']}"
    return None
