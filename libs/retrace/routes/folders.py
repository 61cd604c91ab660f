"""Picture files as a recording: a folder of frames, a FAINT or ViNT topomap, or one picture."""

import functools
import itertools
import math
import re
from decimal import Decimal
from pathlib import Path

from retrace.errors import RetraceError
from retrace.routes import pictures
from retrace.routes.frames import Reel, Shot
from retrace.workers import ahead

DECODERS = 2  # Threads. At 4 Hz every picture is looked at, and decoding is half the work.
ROS2_SUFFIXES = (".db3", ".mcap")
# The last three cannot be read. They count, to be refused by name: skipping one would lose a frame.
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".heic",
    ".heif",
    ".avif",
)


def open_pictures(paths: list[Path]) -> Reel:
    return Reel(ahead(_shot, in_natural_order(paths), DECODERS), len(paths))


def _shot(path: Path) -> Shot:
    rgb = pictures.decode(path, str(path))
    return Shot(lambda: rgb, math.nan)


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [
        path
        for path in folder.iterdir()
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and not path.is_dir()
    ]


def in_natural_order(paths: list[Path]) -> list[Path]:
    # ROS writes seconds and nanoseconds as two whole numbers, often unpadded.
    whole = any(re.search(r"\d\.\d{9}$", path.stem) for path in paths)
    order = functools.partial(_natural_order, r"(\d+)" if whole else r"(\d+(?:\.\d+)?)")
    paths = sorted(paths, key=order)
    for first, second in itertools.pairwise(paths):
        if order(first) == order(second):
            raise RetraceError(
                f"cannot tell which of {first} and {second.name} comes first; rename or remove one"
            )
    return paths


def _natural_order(number: str, path: Path) -> list[str | Decimal]:
    """Put 2.jpg before 10.jpg, and a time of 7.25.jpg before 7.5.jpg."""
    parts = re.split(number, path.stem.casefold())
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]
