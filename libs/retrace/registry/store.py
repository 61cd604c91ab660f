"""Objects by key, in a folder or wherever fsspec reaches, such as s3://bucket/prefix."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from retrace.errors import NotFoundError, RetraceError, StateError, UnavailableError, describe
from retrace.files import atomic_path


class Store:
    """An object appears whole or not at all: by rename in a folder, and by nature in S3."""

    def __init__(self, url: str) -> None:
        try:
            # Other processes write here too, so a listing must never be remembered.
            self._fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise RetraceError(
                f"cannot open the store ({describe(error)}); give a folder, or s3://BUCKET/PREFIX "
                "with the `s3` extra installed"
            ) from None
        self._is_folder = isinstance(self._fs, LocalFileSystem)

    def put(self, key: str, data: bytes) -> None:
        with self._at(key) as path:
            if self._is_folder:
                with atomic_path(path) as scratch:
                    scratch.write_bytes(data)
            else:
                self._fs.pipe_file(path, data)

    def get(self, key: str) -> bytes:
        with self._at(key) as path:
            return self._fs.cat_file(path)

    def fetch(self, key: str, target: Path) -> None:
        """Copy to a local file; on one disk, by a link, which takes no more room."""
        with atomic_path(target) as scratch, self._at(key) as path:
            if self._is_folder:
                with suppress(OSError):
                    os.link(path, scratch)
            if not scratch.exists():
                self._fs.get_file(path, str(scratch))

    def exists(self, key: str) -> bool:
        try:
            with self._at(key) as path:  # fsspec's own `exists` takes any failure for a no.
                return self._fs.info(path)["type"] == "file"
        except NotFoundError:
            return False

    def names(self, folder: str) -> list[str]:
        try:
            with self._at(folder) as path:
                names = (entry.rpartition("/")[2] for entry in self._fs.ls(path, detail=False))
                return sorted(name for name in names if not name.startswith("."))
        except NotFoundError:
            return []

    def delete(self, key: str) -> None:
        """An object, or a folder of them."""
        with suppress(NotFoundError), self._at(key) as path:
            self._fs.rm(path, recursive=True) if self._fs.isdir(path) else self._fs.rm_file(path)

    @contextmanager
    def _at(self, key: str) -> Iterator[str]:
        try:
            yield f"{self._root}/{key}"
        except FileNotFoundError:
            raise NotFoundError(f"the store has no {key}; check RETRACE_STORE") from None
        except PermissionError as error:  # Waiting will not help.
            raise StateError(
                f"the store refused {key} ({describe(error)}); check its credentials"
            ) from None
        except RetraceError:
            raise
        except Exception as error:  # Each file system raises its own.
            raise UnavailableError(f"the store failed on {key}: {describe(error)}") from None
