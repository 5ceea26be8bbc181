"""The few requests that a mirror makes of an fsspec file system."""

# mypy: disable-error-code="import-untyped"

import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from hookfit import UsageError
from hookfit_mirror.address import Address
from hookfit_mirror.errors import StoreError

T = TypeVar("T")

MANIFESTS, PARTS = "manifests", "parts"

_S3 = ("s3", "s3a")
_CLIENTS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_PAUSES_S = (0.1, 0.5)  # Before the second and the third try of a request.


class Store:
    """The objects under one URL, by names such as "parts/x". A failure is a `StoreError`."""

    def __init__(self, address: Address) -> None:
        self.address = address
        try:
            fsspec.get_filesystem_class(address.protocol)
        except ValueError:
            raise UsageError(
                f"fsspec knows no store {address.protocol!r}, which the mirror's URL {address} "
                "names. Common ones are s3://, gs:// and file://."
            ) from None
        except ImportError as error:
            client = _CLIENTS.get(address.protocol)
            fix = f"Run: pip install {client}" if client else f"fsspec says: {error}"
            raise UsageError(f"The client for {address} is not installed. {fix}") from error
        try:
            self._fs, root = fsspec.url_to_fs(address.url, **_options(address))
        except Exception as error:
            raise _failure(address, error) from None
        self._root = root.rstrip("/")
        self.folder = Path(self._root) if isinstance(self._fs, LocalFileSystem) else None

    def prepare_for_writing(self) -> None:
        """Make the folders, in a store that has them. A missing bucket is an error."""
        bucket = self._root.partition("/")[0]
        if self.folder or not bucket:
            for name in (MANIFESTS, PARTS):
                self._request(self._fs.makedirs, self._path(name), exist_ok=True)
            return

        def has_bucket() -> bool:
            try:
                self._fs.info(bucket)
            except FileNotFoundError:
                return False
            except PermissionError:  # The credentials may be good for one prefix alone.
                pass
            return True

        # Some servers would create a misspelt bucket at the first write.
        if not self._request(has_bucket):
            raise UsageError(
                f"The bucket {bucket!r} of the mirror {self.address} does not exist. Correct the "
                "URL or the endpoint, or create the bucket."
            )

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each object in `folder`, by its name there."""

        def list_folder() -> dict[str, int]:
            try:
                found = self._fs.ls(self._path(folder), detail=True)
            except FileNotFoundError:
                return {}
            return {each["name"].rpartition("/")[2]: each["size"] for each in found}

        return self._request(list_folder)

    def read(self, name: str) -> bytes | None:
        """An object's bytes, or None if it does not exist."""

        def get() -> bytes | None:
            with suppress(FileNotFoundError):
                return bytes(self._fs.cat_file(self._path(name)))
            return None

        return self._request(get)

    def read_together(self, sizes: Mapping[str, int]) -> list[bytes | None]:
        """Like `read`, for several objects of known size at once."""

        def get() -> list[bytes | None]:
            paths, ends = list(map(self._path, sizes)), list(sizes.values())
            found = self._fs.cat_ranges(paths, [0] * len(paths), ends, on_error="return")
            for each in found:
                if isinstance(each, Exception) and not isinstance(each, FileNotFoundError):
                    raise each
            return [None if isinstance(each, Exception) else each for each in found]

        return self._request(get)

    def write(self, objects: Mapping[str, bytes]) -> None:
        """Write objects, all at once where the client can."""
        if self.folder:
            for name, data in objects.items():
                self._request(_write_to_disk, self._path(name), data, "wb")
        else:
            self._request(self._fs.pipe, {self._path(k): data for k, data in objects.items()})

    def create(self, name: str, data: bytes) -> bool:
        """Write an object unless it exists. Of several who try that at once, one gets True."""
        path = self._path(name)

        def put() -> bool:
            try:
                if self.folder:
                    _write_to_disk(path, data, "xb")
                else:
                    self._fs.pipe_file(path, data, mode="create")
            except OSError as error:
                # Servers differ in how they say that the object exists.
                if isinstance(error, FileExistsError) or self._fs.exists(path):
                    return self.read(name) == data  # An earlier try may have got through.
                raise
            return True

        return self._request(put)

    def delete(self, names: Collection[str]) -> None:
        """Delete objects. They need not exist."""

        def remove(paths: list[str]) -> None:
            with suppress(FileNotFoundError):
                self._fs.rm(paths)

        paths = list(map(self._path, names))
        if paths and self._fs.async_impl:  # These delete many objects in one request.
            self._request(remove, paths)
        else:
            for path in paths:
                self._request(remove, [path])

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _request(self, request: Callable[..., T], *arguments: object, **options: object) -> T:
        pauses = list(_PAUSES_S)
        while True:
            try:
                return request(*arguments, **options)
            except StoreError:
                raise
            except Exception as error:  # Each client has errors of its own, and not all OSErrors.
                if not pauses or isinstance(error, PermissionError):
                    # Not chained: a traceback would print the client's message whole.
                    raise _failure(self.address, error) from None
            time.sleep(pauses.pop(0))


@contextmanager
def explaining_failures(address: Address) -> Iterator[None]:
    """Before training, a store that fails is most likely set up wrongly. Say how to mend that."""
    try:
        yield
    except StoreError as error:
        if address.protocol in _S3:
            fix = (
                "Check the endpoint (AWS_ENDPOINT_URL) and the credentials (AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY), or pass endpoint_url, key and secret in storage_options=. "
                "They must allow listing, reading, writing and deleting under this URL."
            )
        elif address.protocol in ("gs", "gcs"):
            fix = (
                "Check the credentials: set GOOGLE_APPLICATION_CREDENTIALS, or pass token in "
                "storage_options=."
            )
        else:
            fix = "Check the URL and storage_options=, and that you may read and write there."
        raise UsageError(f"The mirror {address} cannot be used: {error}. {fix}") from None


def _options(address: Address) -> dict[str, Any]:
    # A cached listing would hide another run's writes, and a cached client keeps old credentials.
    options = {**address.options, "use_listings_cache": False, "skip_instance_cache": True}
    if address.protocol in _S3:
        # botocore draws its pauses between tries from Python's global generator, which would
        # change a run's augmentation whenever the store fails. `_request` tries again instead.
        one_try = {"retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = {**one_try, **(options.get("config_kwargs") or {})}
    return options


def _failure(address: Address, error: Exception) -> StoreError:
    return StoreError(address.without_secrets(f"{type(error).__name__}: {error}").rstrip(". :"))


def _write_to_disk(path: str, data: bytes, mode: str) -> None:
    """fsspec's own write to a disk is not synced, and does not create a file atomically."""
    with open(path, mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
