"""Bringing a mirror's files back into a folder."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from hookfit import HookfitWarning, UsageError
from hookfit.toolkit import check_flag, unused_name
from hookfit_mirror.address import Address
from hookfit_mirror.errors import DamagedPart, MirrorError
from hookfit_mirror.folder import WORK, is_inside, list_folder, read_record, top_name, write_record
from hookfit_mirror.manifest import PARTS_AT_ONCE, Files, Manifest, Part, read_newest
from hookfit_mirror.store import PARTS, Store, explaining_failures

_TRIES_WHILE_LIVE = 5


def download(
    url: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    skip_damaged: bool = False,
) -> Path:
    """Get a mirrored run as plain files, without training. The run may still be going on.

    Args:
        url: The URL that `Mirror` was given.
        folder: A new or empty folder.
        storage_options: As for `Mirror`.
        skip_damaged: Leave out the files that fail their checksums, with a warning for each.
            Otherwise such a file is an error.

    Returns:
        The folder.

    Example:
        folder = download("s3://bucket/runs/first", "first")
        load_weights(model, folder / "best.safetensors")
    """
    address, target = Address(url, storage_options), Path(folder).expanduser()
    skip_damaged = check_flag("skip_damaged", skip_damaged, owner="download")
    if target.exists() and (not target.is_dir() or any(target.glob("[!.]*"))):
        raise UsageError(f"{target} is in use. Download {address} into a new or empty folder.")
    with explaining_failures(address):
        manifest = _fetch_newest(Store(address), target, skip_damaged)
    _move_in(target)
    write_record(target, manifest.mirror, [manifest.revision])
    return target


def _fetch_newest(store: Store, folder: Path, skip_damaged: bool) -> Manifest:
    """A live run may prune a file before it is downloaded. Then its next manifest is tried."""
    for _ in range(_TRIES_WHILE_LIVE):
        manifest = read_newest(store)[1]
        if manifest is None or not manifest.files:
            raise UsageError(
                f"{store.address} holds no mirrored run. Pass the URL that Mirror got."
            )
        try:
            _fetch(store, manifest, manifest.files, folder, skip_damaged)
        except DamagedPart:
            if _is_newest(store, manifest):
                raise
        else:
            return manifest
    raise MirrorError(
        f"The run at {store.address} prunes its files faster than they can be downloaded. "
        "Try again once it has ended."
    )


def _is_newest(store: Store, manifest: Manifest) -> bool:
    newest = read_newest(store)[1]
    return newest is None or newest.revision == manifest.revision


def bring_back(
    store: Store, manifest: Manifest, run_dir: Path, say: Callable[[str], None], *, is_copy: bool
) -> None:
    """Make `run_dir` at least as new as the mirror. No local file is deleted or overwritten.

    Args:
        is_copy: Whether this is another machine's folder and not rank 0's. It has no work that
            the mirror lacks, so it is made equal to the mirror.
    """
    run_dir.mkdir(parents=True, exist_ok=True)
    revisions = read_record(run_dir).get(manifest.mirror)
    local = set(list_folder(run_dir).files)
    wanted = {path: parts for path, parts in manifest.files.items() if path not in local}
    stale: list[str] = []
    if is_copy or manifest.revision not in (revisions or ()):
        run_names = set(map(top_name, manifest.files)).difference(manifest.before_fit)
        for path in sorted(local):
            parts = manifest.files.get(path)
            if parts is not None and _has_content(run_dir / path, parts):
                continue
            if top_name(path) in run_names:
                stale.append(path)
                wanted |= {} if parts is None else {path: parts}
            elif parts is not None and not is_copy:  # The script has just written it again.
                wanted[_name_beside(path, [*local, *manifest.files, *wanted])] = parts
        if stale and revisions is None and not is_copy:
            raise UsageError(
                f"{run_dir} did not come from the mirror {store.address}, and the two differ in "
                f"{_listed(stale)}. Nothing was changed. To go on with the mirrored run (step "
                f"{manifest.step}), move those away or pass an empty run_dir=. To mirror this "
                "folder, pass a new URL."
            )
    else:
        # A missing file may have been lost, and comes back. A folder that was moved does not.
        moved = {_last_names(path): path for path in local.difference(manifest.files)}
        for path, parts in list(wanted.items()):
            if (twin := moved.get(_last_names(path))) and _has_content(run_dir / twin, parts):
                del wanted[path]
    for path in wanted:
        if not is_inside((run_dir / path).parent, run_dir):
            raise UsageError(
                f"The mirror {store.address} has {path}, which a symbolic link in {run_dir} would "
                "put outside that folder. Remove the link, or pass another run_dir=."
            )

    if wanted:
        megabytes = sum(part.size for parts in wanted.values() for part in parts) / 1e6
        say(f"Bringing back {megabytes:.1f} MB of step {manifest.step} from {store.address}.")
    _fetch(store, manifest, wanted, run_dir)
    if manifest.revision not in (revisions or ()):
        # If this is cut short, the next start finds a folder that is older than the mirror.
        write_record(run_dir, manifest.mirror, [])
    if stale:
        aside = _set_aside(run_dir, stale)
        say(
            f"{run_dir} was older than the mirror {store.address}, which another job has written "
            f"to since. The run goes on from the mirror. Moved to {aside}: {_listed(stale)}."
        )
    _move_in(run_dir)
    write_record(run_dir, manifest.mirror, [manifest.revision])


def _incoming(run_dir: Path) -> Path:
    return run_dir / WORK / "incoming"


def _fetch(
    store: Store, manifest: Manifest, files: Files, run_dir: Path, skip_damaged: bool = False
) -> None:
    """Download and check files in a hidden folder, where no plugin takes them for whole."""
    shutil.rmtree(_incoming(run_dir), ignore_errors=True)
    try:
        for path, parts in files.items():
            try:
                _fetch_file(store, parts, _incoming(run_dir) / path)
            except DamagedPart as fault:
                finding = f"{path} is damaged in the mirror {store.address}: {fault}."
                if not skip_damaged:
                    raise DamagedPart(
                        f"{finding} Nothing was brought back. To get the other files, call "
                        "hookfit_mirror.download(url, folder, skip_damaged=True), and train on "
                        "from that folder with a new URL."
                    ) from None
                if not _is_newest(store, manifest):
                    raise  # It may only have been pruned.
                (_incoming(run_dir) / path).unlink()
                warnings.warn(f"{finding} It is left out.", HookfitWarning, stacklevel=4)
    except BaseException as error:
        shutil.rmtree(_incoming(run_dir), ignore_errors=True)
        if isinstance(error, OSError):
            raise MirrorError(
                f"The mirror {store.address} cannot be brought back to {run_dir}: {error}. "
                "Make room there, or choose another folder."
            ) from error
        raise


def _fetch_file(store: Store, parts: list[Part], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as file:
        for start in range(0, len(parts), PARTS_AT_ONCE):
            batch = parts[start : start + PARTS_AT_ONCE]
            sizes = {f"{PARTS}/{part.name}": part.size for part in batch}
            found = dict(zip(sizes, store.read_together(sizes), strict=True))
            for part in batch:
                if (data := found[name := f"{PARTS}/{part.name}"]) is None:
                    raise DamagedPart(f"{name} is missing")
                if not _is_part(data, part):
                    raise DamagedPart(f"{name} fails its checksum")
                file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _is_part(data: bytes, part: Part) -> bool:
    return len(data) == part.size and hashlib.sha256(data).hexdigest() == part.sha256


def _has_content(path: Path, parts: list[Part]) -> bool:
    if path.stat().st_size != sum(part.size for part in parts):
        return False
    with path.open("rb") as file:
        return all(_is_part(file.read(part.size), part) for part in parts)


def _move_in(run_dir: Path) -> None:
    """Move the downloaded files to their places. A new folder appears whole, in one rename."""

    def merge(source: Path, target: Path) -> None:
        for path in list(source.iterdir()):
            place = target / path.name
            if path.is_dir() and place.is_dir():
                merge(path, place)
                continue
            if os.path.lexists(place):  # A link, or a file where a folder belongs.
                place.rename(unused_name(place))
            path.rename(place)

    if _incoming(run_dir).exists():
        merge(_incoming(run_dir), run_dir)
        shutil.rmtree(_incoming(run_dir))
    with suppress(OSError):
        (run_dir / WORK).rmdir()


def _set_aside(run_dir: Path, paths: list[str]) -> Path:
    aside = unused_name(run_dir / WORK / "set-aside")
    for path in paths:
        (aside / path).parent.mkdir(parents=True, exist_ok=True)
        (run_dir / path).rename(aside / path)
        with suppress(OSError):  # An empty folder would look like a damaged checkpoint.
            for parent in list(PurePosixPath(path).parents)[:-1]:
                (run_dir / parent).rmdir()
    return aside


def _name_beside(path: str, taken: Iterable[str]) -> str:
    """A name such as `train.1.log`."""
    whole, taken = PurePosixPath(path), set(taken)
    names = (str(whole.with_name(f"{whole.stem}.{number}{whole.suffix}")) for number in count(1))
    return next(name for name in names if name not in taken)


def _last_names(path: str) -> tuple[str, ...]:
    return PurePosixPath(path).parts[-2:]


def _listed(paths: list[str]) -> str:
    return ", ".join(sorted(set(map(top_name, paths))))
