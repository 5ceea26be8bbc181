"""The local side of a mirror: which files of `run_dir` count, and which revision they are."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from hookfit import UsageError
from hookfit.toolkit import read_json, replace_file

RECORD = "hookfit-mirror.json"  # Not hidden, so that `rm -r run_dir/*` takes it along.
WORK = ".mirror"  # For downloads under way, links to files being uploaded, and files set aside.

_RECORD_FORMAT = 1


@dataclass
class Listing:
    """What a folder holds, by relative path. The folder itself is "".

    Attributes:
        files: The regular files that are mirrored.
        folders: The folders that are not hidden.
        busy: Those of them that hold a hidden folder, where a plugin may be renaming one.
        links: The symbolic links to folders outside.
    """

    files: dict[str, os.stat_result] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    busy: set[str] = field(default_factory=set)
    links: set[str] = field(default_factory=set)

    def identities(self) -> dict[str, int]:
        """These change when a file is added, replaced or removed, and not when it grows."""
        return {path: status.st_ino for path, status in self.files.items()}


def list_folder(run_dir: Path) -> Listing:
    """Raises FileNotFoundError if something is renamed or deleted while it is being listed."""
    listing, pending = Listing(), [""]
    for folder in pending:
        listing.folders.add(folder)
        with os.scandir(run_dir / folder) as entries:
            for entry in entries:
                path = f"{folder}/{entry.name}" if folder else entry.name
                is_folder = entry.is_dir(follow_symlinks=False)
                if entry.name.startswith("."):  # Plugins hide their locks and unfinished files.
                    if is_folder and path != WORK:
                        listing.busy.add(folder)
                elif is_folder:
                    pending += [path] if path != "lost+found" else []  # Only root can read that.
                elif entry.is_file(follow_symlinks=False):
                    if path != RECORD and not path.endswith((".tmp", ".lock")):
                        listing.files[path] = os.lstat(entry.path)
                elif entry.is_dir() and not is_inside(Path(entry.path), run_dir):
                    listing.links.add(path)
    return listing


def is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def top_name(path: str) -> str:
    return path.partition("/")[0]


def read_record(run_dir: Path) -> dict[str, list[str]]:
    """For each mirror of this folder, by name: the revisions that the folder is no older than."""

    def damaged(cause: str) -> UsageError:
        return UsageError(
            f"{run_dir / RECORD} is damaged, or from a newer release: {cause}. Delete it, and the "
            "folder will be compared with the mirror file by file."
        )

    shape = {"format": _RECORD_FORMAT, "mirrors": {str: [str]}}
    try:
        return dict(read_json(run_dir / RECORD, shape, damaged=damaged)["mirrors"])
    except FileNotFoundError:
        return {}


def write_record(run_dir: Path, mirror: str, revisions: list[str]) -> None:
    fields = {"format": _RECORD_FORMAT, "mirrors": {**read_record(run_dir), mirror: revisions}}
    with replace_file(run_dir / RECORD) as temporary:
        temporary.write_text(json.dumps(fields) + "\n", encoding="utf-8")
