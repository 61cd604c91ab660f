"""ROS camera messages, from a bag or a live topic. Only their fields are used, and no ROS code."""

import re
from typing import Any

import cv2
import numpy as np

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.routes import pictures
from retrace.routes.calibration import Calibration

__all__ = ["Calibration", "info_topic", "to_rgb"]

# OpenCV names a mosaic by its second row, and ROS by its first.
_BAYER = {
    "rggb": cv2.COLOR_BayerBG2RGB,
    "bggr": cv2.COLOR_BayerRG2RGB,
    "gbrg": cv2.COLOR_BayerGR2RGB,
    "grbg": cv2.COLOR_BayerGB2RGB,
}
_LAYOUTS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    **{f"bayer_{order}": (1, code) for order, code in _BAYER.items()},
}
# For each encoding: bytes a value, values a pixel, and the conversion.
ENCODINGS: dict[str, tuple[int, int, int | None]] = {
    **{f"{name}{8 * size}": (size, *rest) for name, rest in _LAYOUTS.items() for size in (1, 2)},
    **dict.fromkeys(("yuv422", "uyvy"), (1, 2, cv2.COLOR_YUV2RGB_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), (1, 2, cv2.COLOR_YUV2RGB_YUY2)),
    "8uc1": (1, *_LAYOUTS["mono"]),
    "8uc3": (1, *_LAYOUTS["bgr"]),
    "8uc4": (1, *_LAYOUTS["bgra"]),
}


def to_rgb(message: Any) -> Array:
    """The checked picture in an Image or a CompressedImage."""
    compressed = not hasattr(message, "encoding")
    label = message.format if compressed else message.encoding
    if re.search("16[us]c1|32fc1|64fc1|depth", label.lower()):
        raise RetraceError(f"these are depth images ({label}); choose a colour or grey topic")
    if compressed:
        return _decompressed(bytes(message.data), label)
    if label.lower() not in ENCODINGS:
        raise RetraceError(
            f"cannot read the image encoding {label!r}; publish rgb8, bgr8, bgra8, mono8, "
            "yuv422_yuy2, Bayer or JPEG"
        )
    size, channels, conversion = ENCODINGS[label.lower()]
    height, width = message.height, message.width
    data = np.frombuffer(message.data, np.uint8)
    row_bytes = width * channels * size
    step = message.step or row_bytes
    paired = channels == 2  # Two YUV pixels share their colour.
    if not 0 < row_bytes <= step or not 0 < height * step <= len(data) or (paired and width % 2):
        raise RetraceError(
            f"{len(data):,} bytes in rows of {step} are not a {width}x{height} {label} image; "
            "check the camera's driver"
        )
    values = data[: height * step].reshape(height, step)[:, :row_bytes].copy()
    if size == 2:
        values = pictures.to_8_bits(values.view(">u2" if message.is_bigendian else "<u2"))
    values = values.reshape(height, width, channels)
    rgb = values if conversion is None else cv2.cvtColor(values, conversion)
    return pictures.checked(rgb, "the image")


def _decompressed(data: bytes, label: str) -> Array:
    if re.search("h26[45]|hevc", label.lower()):
        raise RetraceError(f"cannot read {label} messages; publish JPEG, PNG or raw images")
    rgb = pictures.decode(data, f"a {label or 'compressed'} image message")
    # image_transport compresses a mosaic as it is, like a grey picture.
    if (
        (mosaic := re.match(r"bayer_(\w{4})", label))
        and mosaic[1] in _BAYER
        and "bgr8" not in label
    ):
        return cv2.cvtColor(rgb[..., 0].copy(), _BAYER[mosaic[1]])
    return rgb


def info_topic(image_topic: str) -> str:
    """Where a camera publishes its calibration: beside its images."""
    return re.sub(r"[^/]*$", "camera_info", image_topic.removesuffix("/compressed"), count=1)
