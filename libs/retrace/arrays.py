"""Named arrays in a safetensors file, with a header and checksums. Loading one runs no code."""

import zlib
from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from retrace.files import H, Header, PathLike, atomic_path, reading
from retrace.geometry import Array

# The header's, and then each array's by name. Early files have none.
_CHECKSUMS = "checksums"


def checksum(array: Array, name: str = "") -> int:
    layout = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode())
    return zlib.crc32(np.ascontiguousarray(array).data, layout)


def save_arrays(path: PathLike, header: Header, arrays: Mapping[str, Array]) -> None:
    text = header.model_dump_json()
    stored = {name: np.asarray(arrays[name], order="C") for name in sorted(arrays)}
    sums = [zlib.crc32(text.encode()), *map(checksum, stored.values(), stored)]
    stored[_CHECKSUMS] = np.array(sums, np.uint32)
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(stored, {"header": text}))


def load_arrays(
    path: PathLike, kind: type[H], fix: str, *, skip: tuple[str, ...] = ()
) -> tuple[H, dict[str, Array]]:
    """Those whose names end with one of `skip` are not read."""
    with reading(path, fix), safetensors.safe_open(path, "numpy") as file:
        header = kind.parse(text := file.metadata()["header"], path)
        names = sorted(present := set(file.keys()))
        arrays = {name: file.get_tensor(name) for name in names if not name.endswith(skip)}
        if _CHECKSUMS in present:
            names.remove(_CHECKSUMS)
            of_header, *others = arrays.pop(_CHECKSUMS).tolist()
            if len(others) != len(names) or of_header != zlib.crc32(text.encode()):
                raise ValueError("its header does not match its checksum")
            for name, expected in zip(names, others, strict=True):
                if name in arrays and checksum(arrays[name], name) != expected:
                    raise ValueError(f"{name} does not match its checksum")
    return header, arrays
