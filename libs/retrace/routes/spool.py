"""A route's JPEGs. An hour's are a gigabyte, so all but the first few wait on disk."""

import operator
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import IO, Any, overload

from retrace.errors import LimitError, describe

MEMORY_BYTES = 32 * 2**20


class Spool(Sequence[bytes]):
    """Filled by one thread, then read by any. Its file has no name, so none is ever left behind."""

    def __init__(self, jpegs: Iterable[bytes] = ()) -> None:
        self._ends = [0]
        self._held: list[bytes] = []
        self._file: IO[bytes] | None = None
        for jpeg in jpegs:
            self.append(jpeg)

    def append(self, jpeg: bytes) -> None:
        end = self._ends[-1] + len(jpeg)
        if end <= MEMORY_BYTES:
            self._held.append(jpeg)
        else:
            self._write(jpeg)
        self._ends.append(end)

    def _write(self, jpeg: bytes) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=_folder())  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.write(jpeg)
            self._file.flush()
        except OSError as error:
            raise LimitError(
                f"cannot keep a long route's pictures in {_folder() or 'a temporary folder'} "
                f"({describe(error)}); set TMPDIR to a folder on a disk with room"
            ) from None

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        if self._file is None or at < len(self._held):
            return self._held[at]
        start, end = self._ends[at : at + 2]
        return os.pread(self._file.fileno(), end - start, start - self._ends[len(self._held)])

    def __eq__(self, other: object) -> bool:
        same_length = isinstance(other, Sequence) and len(self) == len(other)
        return same_length and all(map(operator.eq, self, other))  # type: ignore[call-overload]

    def __hash__(self) -> int:
        return hash(self._ends[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (list(self),)


def _folder() -> str | None:
    """/tmp is often memory, and /var/tmp is not."""
    return os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else None)
