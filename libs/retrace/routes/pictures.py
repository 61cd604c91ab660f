"""Pictures in memory (RGB, uint8, height x width x 3), and as files."""

import base64
import io
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
from PIL import Image, ImageOps
from pydantic import Field

from retrace.errors import RetraceError, describe
from retrace.files import Record
from retrace.geometry import Array

DEFAULT_HFOV_DEG = 110.0
MIN_SIDE_PX = 16
MAX_ASPECT = 8
MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM")


class Lens(Record):
    """What a user need know of a camera: the angle across its upright picture."""

    hfov_deg: Annotated[float, Field(ge=10, le=360)] = DEFAULT_HFOV_DEG


def checked(rgb: object, name: str = "the picture") -> Array:
    if not isinstance(rgb, np.ndarray):
        raise RetraceError(f"{name} is a {type(rgb).__name__}; pass a numpy array of RGB uint8")
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3:
        raise RetraceError(
            f"{name} is {rgb.dtype} of shape {rgb.shape}; pass RGB uint8, shape (height, width, 3)"
        )
    if min(rgb.shape[:2]) < max(MIN_SIDE_PX, max(rgb.shape[:2]) / MAX_ASPECT):
        raise RetraceError(
            f"{name} is {rgb.shape[1]}x{rgb.shape[0]} pixels (shape {rgb.shape}); it needs "
            f"{MIN_SIDE_PX} pixels a side, and sides within {MAX_ASPECT} to 1"
        )
    return rgb


def same_shape(size: tuple[int, int], other: tuple[int, int]) -> bool:
    """Whether one (width, height) is the other scaled, but for rounding."""
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= 0.02


def halved(picture: Array, width: int, height: int) -> Array:
    """Halved as often as leaves it at least this large."""
    while picture.shape[1] >= 2 * width and picture.shape[0] >= 2 * height:
        half_height, half_width = picture.shape[0] // 2, picture.shape[1] // 2
        even = picture[: 2 * half_height, : 2 * half_width]
        picture = cv2.resize(even, (half_width, half_height), interpolation=cv2.INTER_AREA)
    return picture


def resized(picture: Array, width: int, height: int) -> Array:
    """Resize without aliasing. Halving first is several times faster than one area resize."""
    picture = halved(picture, width, height)
    method = cv2.INTER_AREA if picture.shape[1] >= width else cv2.INTER_LINEAR
    return cv2.resize(picture, (width, height), interpolation=method)


def squashed(rgb: Array, width: int, height: int) -> Array:
    """Antialiased bilinear resizing, as the papers' models were trained with."""
    return np.asarray(Image.fromarray(rgb).resize((width, height), Image.Resampling.BILINEAR))


def at_most(rgb: Array, width: int) -> Array:
    if rgb.shape[1] <= width:
        return rgb
    return resized(rgb, width, rgb.shape[0] * width // rgb.shape[1])


def to_8_bits(deep: Array) -> Array:
    """Keep the top bits that are in use: cameras often fill only the low 10 or 12 of 16."""
    return (deep >> max(0, int(deep.max()).bit_length() - 8)).astype(np.uint8)


def to_jpeg(rgb: Array, quality: int = 88) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(rgb).save(stream, "JPEG", quality=quality)
    return stream.getvalue()


def data_url(rgb: Array, width: int) -> str:
    """A small copy, to put in a page."""
    return f"data:image/jpeg;base64,{base64.b64encode(to_jpeg(at_most(rgb, width), 65)).decode()}"


def decode(source: bytes | Path, name: str = "a stored picture") -> Array:
    """Read a picture file, turned upright as its EXIF tag says."""
    try:
        stream = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(stream, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion clips to white.
                rgb = np.dstack([to_8_bits(np.asarray(image))] * 3)
            else:
                rgb = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RetraceError(
            f"cannot read {name} ({describe(error)}); save it as JPEG or PNG, or remove it"
        ) from None
    return checked(rgb, name)
