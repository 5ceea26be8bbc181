"""fsspec's SFTP client, with what a mirror needs of it."""

# mypy: disable-error-code="import-untyped,misc"

import weakref
from typing import Any
from urllib.parse import unquote, urlsplit

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem

_TIMEOUT_S = 60
_REQUEST_BYTES = 2**15  # The most that paramiko asks for in one request.


class SFTPClient(SFTPFileSystem):
    """One connection, for one thread at a time. It is closed when this object is dropped."""

    @staticmethod
    def _get_kwargs_from_urls(urlpath: str) -> dict[str, Any]:
        """A URL has an "@" or a "/" of the login as %40 or %2F, which fsspec leaves as they are."""
        found = urlsplit(urlpath)
        login = {"username": found.username, "password": found.password}
        options = {name: unquote(value) for name, value in login.items() if value}
        return {"host": found.hostname, **({"port": found.port} if found.port else {}), **options}

    def _connect(self) -> None:
        self.client = paramiko.SSHClient()
        weakref.finalize(self, self.client.close)
        # fsspec knows no host, so it would give the password to any server at that address.
        self.client.load_system_host_keys()
        policy = getattr(self, "host_key_policy", paramiko.AutoAddPolicy())  # New in fsspec.
        self.client.set_missing_host_key_policy(policy)
        self.client.connect(self.host, **{"timeout": _TIMEOUT_S, **self.ssh_kwargs})
        self.ftp = self.client.open_sftp()
        # Or else a connection that died in silence would hold an upload for ever.
        self.ftp.get_channel().settimeout(_TIMEOUT_S)

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite") -> None:
        """fsspec's own looks before it creates, so that two jobs could both take the lease."""
        with self.ftp.open(path, "wxb" if mode == "create" else "wb") as file:
            file.set_pipelined(True)  # Without a round trip for each request.
            file.write(memoryview(value)[:-1])
            # Only a write that is not pipelined reads the earlier answers, such as "disk full".
            file.set_pipelined(False)
            file.write(value[-1:])

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self.ftp.open(path, "rb") as file:
            size = file.stat().st_size
            start, end = start or 0, size if end is None else min(end, size)
            file.seek(start)
            if end - start > _REQUEST_BYTES:
                file.prefetch(end)
            offsets = range(start, end, _REQUEST_BYTES)
            return b"".join(file.read(min(_REQUEST_BYTES, end - offset)) for offset in offsets)
