"""The format of a mirror: numbered manifests, and the parts of files that they list."""

import json
import os
import re
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hookfit_mirror.errors import MirrorError
from hookfit_mirror.folder import RECORD
from hookfit_mirror.store import MANIFESTS, PARTS, Store

FORMAT = 1
PART_BYTES = 8 * 2**20
PARTS_AT_ONCE = 4

_MANIFEST_NAME = re.compile(r"mirror-([0-9]{12})\.json")
_PART_NAME = re.compile(r"[A-Za-z0-9_.-]*\.([0-9a-f]{16})-([0-9]+)-[0-9a-f]{16}")


class Part(NamedTuple):
    """Up to `PART_BYTES` of a file, in the object `parts/<name>`, which never changes."""

    name: str
    size: int
    sha256: str


Files = dict[str, list[Part]]  # By path inside run_dir, with forward slashes.


class Writer(NamedTuple):
    """The job that holds the mirror's lease, or held it last."""

    token: str
    host: str
    pid: int
    lease_seconds: float
    ended: bool


def random_name() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Manifest:
    """A run's folder as it was at one moment.

    Attributes:
        mirror: A random name that the mirror keeps for life.
        revision: A random name that changes whenever `files` does.
        step: The run's step at that moment.
        before_fit: The top-level files and folders that the script writes before it calls `fit`.
    """

    writer: Writer
    mirror: str = field(default_factory=random_name)
    revision: str = field(default_factory=random_name)
    step: int = 0
    before_fit: list[str] = field(default_factory=list)
    files: Files = field(default_factory=dict)

    def encode(self) -> bytes:
        files = {path: [part._asdict() for part in parts] for path, parts in self.files.items()}
        fields = {"format": FORMAT, **vars(self), "writer": self.writer._asdict(), "files": files}
        return json.dumps(fields).encode()

    def new_part_name(self, path: str, term: int) -> str:
        """A name that no part has had. `term` is the number of the writer's first manifest."""
        label = re.sub(r"[^A-Za-z0-9_.-]", "_", path)[-100:].lstrip(".")
        return f"{label}.{self.mirror}-{term}-{random_name()}"

    def is_own_part(self, name: str, term: int) -> bool:
        """Whether this mirror's writer of `term`, or an earlier one, gave an object its name."""
        found = _PART_NAME.fullmatch(name)
        return found is not None and found[1] == self.mirror and int(found[2]) <= term


def manifest_name(number: int) -> str:
    return f"{MANIFESTS}/mirror-{number:012}.json"


def list_numbers(store: Store) -> list[int]:
    """The numbers of the manifests in the store, in rising order."""
    names = map(_MANIFEST_NAME.fullmatch, store.sizes(MANIFESTS))
    return sorted(int(found[1]) for found in names if found)


def read_newest(store: Store) -> tuple[int, Manifest | None]:
    """The highest number in use, and the newest whole manifest. It is (0, None) at a new URL."""
    numbers = list_numbers(store)
    while True:
        for number in reversed(numbers):
            try:
                fields = json.loads(store.read(manifest_name(number)) or b"")
            except ValueError:  # On a disk, a kill can cut a write short.
                continue
            return numbers[-1], _decode(fields, f"{store.address}/{manifest_name(number)}")
        earlier, numbers = numbers, list_numbers(store)
        if numbers == earlier:  # Or else a live run has replaced its manifest meanwhile.
            break
    if numbers and any(map(_PART_NAME.fullmatch, store.sizes(PARTS))):
        raise _damaged(f"{store.address}/{manifest_name(numbers[-1])}", "it is not valid JSON")
    return max(numbers, default=0), None


def _decode(fields: Any, where: str) -> Manifest:
    try:
        if fields["format"] > FORMAT:
            raise MirrorError(
                f"{where} has format {fields['format']}, and this hookfit-mirror reads up to "
                f"{FORMAT}. Upgrade hookfit-mirror."
            )
        writer = fields["writer"]
        manifest = Manifest(
            Writer(
                _matching(r"[0-9a-f]{16}", writer["token"]),
                str(writer["host"]),
                int(writer["pid"]),
                float(writer["lease_seconds"]),
                bool(writer["ended"]),
            ),
            _matching(r"[0-9a-f]{16}", fields["mirror"]),
            str(fields["revision"]),
            int(fields["step"]),
            list(map(str, fields["before_fit"])),
            {path: list(map(_decode_part, parts)) for path, parts in fields["files"].items()},
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(where, f"a field is missing or wrong ({error!r:.200})") from None
    for path in manifest.files:
        if not _stays_inside(path):
            raise _damaged(where, f"it lists {path!r:.200}, which is not a file inside a run_dir")
    return manifest


def _decode_part(fields: Any) -> Part:
    return Part(_matching(_PART_NAME, fields["name"]), int(fields["size"]), str(fields["sha256"]))


def _matching(pattern: str | re.Pattern[str], text: str) -> str:
    if not re.fullmatch(pattern, text):
        raise ValueError(text)
    return text


def _stays_inside(path: str) -> bool:
    forbidden = set("\0\\:" if os.name == "nt" else "\0")
    is_plain = all(name and not name.startswith(".") for name in path.split("/"))
    return is_plain and forbidden.isdisjoint(path) and path != RECORD


def _damaged(where: str, cause: str) -> MirrorError:
    return MirrorError(
        f"The manifest {where} is damaged: {cause}. Nothing was changed. Put back an earlier "
        "version of it, or mirror the run to another URL."
    )
