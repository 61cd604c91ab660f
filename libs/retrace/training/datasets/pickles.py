"""Pickled arrays, read without running anything that the file names.

numpy's own unpickling trusts the shapes and type flags that it is given. So stand-ins only note
what the file says, and arrays are made afterwards, for the fields asked for and at a checked size.
"""

import io
import math
import pickle
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from retrace.errors import describe
from retrace.geometry import Array

MAX_BYTES = 2**23
MAX_TUPLES = 50_000  # Hashing tuples nested much deeper would overflow the stack.


def dumps(arrays: dict[str, Array]) -> bytes:
    """Under numpy 1's name for its module, which numpy 2 reads too."""
    return pickle.dumps(arrays, 3).replace(b"cnumpy._core.", b"cnumpy.core.", 1)


def load(path: Path) -> dict[Any, Any]:
    """A pickled dict, whose values are for `numbers`. Raises ValueError."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise ValueError(f"no file of up to {MAX_BYTES:,} bytes is there")
        data, tuples = path.read_bytes(), 0
        # The unpickler allocates for a stated length or slot before it looks. This scan does not.
        for code, slot, _ in pickletools.genops(data):
            tuples += code.name.startswith("TUPLE")
            if tuples > MAX_TUPLES or (code.name.endswith("PUT") and int(slot or 0) > len(data)):
                raise ValueError("it holds too many objects")
        fields = _Unpickler(io.BytesIO(data), encoding="latin1").load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(describe(error)) from None
    if not isinstance(fields, dict):
        raise ValueError("it does not hold a dict")
    return fields


def numbers(value: Any, largest: tuple[int, ...]) -> Array:
    """A loaded value as float64, with no axis longer than in `largest`. Raises ValueError."""
    try:
        with np.errstate(all="ignore"):
            return np.array(_unpacked(value, largest), float)
    except (TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError("it is not an array of numbers") from None


def _unpacked(value: Any, largest: tuple[int, ...]) -> Any:
    if isinstance(value, _Array):
        _check_shape(value.shape, largest)
        array = value.made()
        return _unpacked(array.tolist(), largest) if array.dtype == object else array
    if isinstance(value, list | tuple):
        _check_shape((len(value),), largest)
        return [_unpacked(item, largest[1:]) for item in value]
    if not isinstance(value, int | float):
        raise TypeError
    return value


def _check_shape(shape: tuple[int, ...], largest: tuple[int, ...]) -> None:
    if len(shape) > len(largest):
        raise ValueError("its shape has too many axes")
    for size, most in zip(shape, largest, strict=False):
        if not 0 <= size <= most:
            raise ValueError(f"its shape has an axis of {size:,} where the most is {most:,}")


@dataclass
class _Dtype:
    code: Any
    byte_order: Any = "="

    def __setstate__(self, state: Any) -> None:
        self.byte_order = state[1]


@dataclass
class _Array:
    data: Any = None
    dtype: Any = None
    shape: Any = None
    order: Any = "C"

    def __setstate__(self, state: Any) -> None:
        _, self.shape, self.dtype, fortran, self.data = state
        self.order = "F" if fortran else "C"

    def made(self) -> Array:
        if not re.fullmatch(r"[fiuO]\d\d?", self.dtype.code):
            raise TypeError
        dtype = np.dtype(self.dtype.code).newbyteorder(self.dtype.byte_order)
        if len(self.data) != math.prod(self.shape) * (1 if dtype.hasobject else dtype.itemsize):
            raise ValueError("its data does not fit its shape")
        data = self.data.encode("latin1") if isinstance(self.data, str) else self.data
        flat = np.fromiter(data, object) if dtype.hasobject else np.frombuffer(data, dtype)
        return flat.reshape(self.shape, order=self.order)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": lambda: None,
    "numpy.dtype": lambda code, *_: _Dtype(code),
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _Array(data, dtype, ()),
    "numpy.core.numeric._frombuffer": lambda *parts: _Array(*parts[:4]),
    "collections.OrderedDict": lambda: {},
    # Protocol 2 has no bytes, and spells them as text.
    "_codecs.encode": lambda text, _: text,
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get(f"{module.replace('._core', '.core')}.{name}")
        if stand_in is None:
            raise ValueError(f"it needs {module}.{name}, and only arrays and lists are read")
        return lambda *arguments: stand_in(*arguments)  # A new one, as a pickle can alter it.
