"""ROS depth messages as metres."""

import re
import struct
from typing import Any

import cv2
import numpy as np

from retrace.errors import RetraceError
from retrace.geometry import Array

TYPES = {"16uc1": "u2", "mono16": "u2", "32fc1": "f4"}  # Millimetres, and metres.
PREAMBLE = struct.Struct("<iff")  # Of compressedDepth: a format, and how floats were quantised.


def is_depth(message: Any) -> bool:
    return _encoding(message) in TYPES


def to_depth_m(message: Any) -> Array:
    """Float32, with NaN where there is no reading."""
    if not is_depth(message):
        raise RetraceError(
            f"these are not depth images ({_encoding(message)}); choose a 16UC1 or 32FC1 topic, "
            "or give --mapper rgb"
        )
    values = _raw(message) if hasattr(message, "encoding") else _decompressed(message)
    depth_m = values.astype(np.float32) / (1000 if values.dtype.kind == "u" else 1)
    return np.where((depth_m > 0) & np.isfinite(depth_m), depth_m, np.nan)


def _encoding(message: Any) -> str:
    label = message.encoding if hasattr(message, "encoding") else message.format
    return re.split("[; ]", label.lower())[0]


def _raw(message: Any) -> Array:
    kind = np.dtype("<>"[bool(message.is_bigendian)] + TYPES[_encoding(message)])
    data, row_bytes = np.frombuffer(message.data, np.uint8), message.width * kind.itemsize
    step = message.step or row_bytes
    if not 0 < row_bytes <= step or not 0 < message.height * step <= len(data):
        raise RetraceError(
            f"{len(data):,} bytes are not a {message.width}x{message.height} depth image; check "
            "the camera's driver"
        )
    return data[: message.height * step].reshape(-1, step)[:, :row_bytes].copy().view(kind)


def _decompressed(message: Any) -> Array:
    data = bytes(message.data)
    start = data.find(b"\x89PNG", 0, PREAMBLE.size + 4)
    png = np.frombuffer(data[start:], np.uint8)
    values = cv2.imdecode(png, cv2.IMREAD_UNCHANGED) if start >= 0 else None
    if values is None or values.ndim != 2 or values.dtype != np.uint16:
        raise RetraceError(f"cannot read {message.format!r} depth; record it raw, or as 16-bit PNG")
    if _encoding(message) != "32fc1":
        return values
    _, scale, offset = PREAMBLE.unpack_from(data)
    return np.where(values > 0, scale / np.maximum(values - offset, 1e-6), 0.0)
