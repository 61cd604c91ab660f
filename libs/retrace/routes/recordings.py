"""Recordings: a folder of pictures, or arrays, read one frame at a time."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path

from tqdm import tqdm

from retrace.errors import RetraceError, describe
from retrace.files import PathLike
from retrace.geometry import Array
from retrace.routes import pictures

Source = PathLike | Iterable[Array]

FRAME_PERIOD_S = 0.25  # Pictures carry no times, so they play at 4 Hz.
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
UNREADABLE_SUFFIXES = (
    ".heic",
    ".heif",
    ".avif",
)  # Refused by name: skipping one would lose a frame.


def read_frames(source: Source, *, progress: bool = False) -> Iterator[Array]:
    """Yield a recording's checked pictures in order."""
    total = None
    if isinstance(source, str | os.PathLike):
        paths = _picture_files(Path(source))
        total = len(paths)
        frames = (pictures.decode(path, str(path)) for path in paths)
    elif isinstance(source, Iterable):
        frames = (pictures.checked(rgb, f"frame {index}") for index, rgb in enumerate(source))
    else:
        raise RetraceError(f"a recording is a folder or RGB arrays, not {type(source).__name__}")
    empty = True
    for rgb in tqdm(frames, "frames", total, unit="frame", delay=1, disable=not progress):
        empty = False
        yield rgb
    if empty:
        raise RetraceError("the recording is empty; pass at least one picture")


def _picture_files(folder: Path) -> list[Path]:
    try:
        paths = [
            path
            for path in folder.iterdir()
            if path.suffix.lower() in SUFFIXES + UNREADABLE_SUFFIXES
            and not path.name.startswith(".")
            if not path.is_dir()
        ]
    except OSError as error:
        raise RetraceError(
            f"cannot read {folder} ({describe(error)}); give a folder of pictures"
        ) from None
    if not paths:
        raise RetraceError(
            f"{folder} holds no pictures; give the folder with the frames ({', '.join(SUFFIXES)})"
        )
    # ROS writes seconds and nanoseconds as two whole numbers, often unpadded.
    whole = any(re.search(r"\d\.\d{9}$", path.stem) for path in paths)
    order = functools.partial(_natural_order, r"(\d+)" if whole else r"(\d+(?:\.\d+)?)")
    paths.sort(key=order)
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
