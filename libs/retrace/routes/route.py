"""A taught route, and its file: a zip of `route.json` and one JPEG per keyframe."""

import bisect
import functools
import hashlib
import io
import itertools
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from retrace.errors import RetraceError, describe
from retrace.files import Header, PathLike, atomic_path
from retrace.geometry import Array
from retrace.routes import pictures
from retrace.routes.frames import Reel, Shot
from retrace.routes.keyframes import select_keyframes
from retrace.routes.pictures import DEFAULT_HFOV_DEG, Lens
from retrace.routes.recordings import FRAME_PERIOD_S, Source, open_reel
from retrace.routes.spool import Spool

STORED_WIDTH_PX = 640
MAX_KEYFRAMES = 100_000
MAX_ENTRY_BYTES = 4 * 2**20


class RouteCamera(Lens):
    """The camera that taught a route, with the size of its upright pictures."""

    width: PositiveInt
    height: PositiveInt


class RouteHeader(Header):
    camera: RouteCamera
    frames: PositiveInt
    source_indices: tuple[NonNegativeInt, ...]
    frame_period_s: PositiveFloat = FRAME_PERIOD_S

    @model_validator(mode="after")
    def _indices_rise(self) -> "RouteHeader":
        if not 1 <= len(self.source_indices) <= MAX_KEYFRAMES:
            raise ValueError(f"a route has 1 to {MAX_KEYFRAMES:,} keyframes")
        if any(a >= b for a, b in itertools.pairwise((*self.source_indices, self.frames))):
            raise ValueError("source_indices must rise, and stay below frames")
        return self


@dataclass(frozen=True)
class Route:
    """Keyframes in order. Pictures are the truth, so a route outlives any model."""

    camera: RouteCamera
    frames: int  # In the taught recording.
    source_indices: tuple[int, ...] = field(repr=False)  # Each keyframe's place in the recording.
    jpegs: Sequence[bytes] = field(repr=False)
    frame_period_s: float = FRAME_PERIOD_S  # The mean, in the taught recording.

    def __len__(self) -> int:
        return len(self.jpegs)

    @property
    def id(self) -> str:
        """Enough to tell two routes apart, at the same cost for any length."""
        ends = self.jpegs[0] + self.jpegs[-1] + repr((self.frames, len(self))).encode()
        return hashlib.sha256(ends).hexdigest()[:16]

    def keyframe_at(self, frame: int) -> int:
        """The keyframe nearest to a frame of the taught recording."""
        after = min(bisect.bisect_left(self.source_indices, frame), len(self) - 1)
        return min(max(after - 1, 0), after, key=lambda k: abs(self.source_indices[k] - frame))

    def picture(self, keyframe: int) -> Array:
        return pictures.decode(self.jpegs[keyframe], f"keyframe {keyframe} of the route")

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one file, atomically. An existing one is replaced only with `overwrite`."""
        with atomic_path(path, replace=overwrite) as scratch, scratch.open("wb") as stream:
            self._write(stream)

    def to_bytes(self) -> bytes:
        self._write(stream := io.BytesIO())
        return stream.getvalue()

    def _write(self, stream: BinaryIO) -> None:
        header = RouteHeader(
            camera=self.camera,
            frames=self.frames,
            source_indices=self.source_indices,
            frame_period_s=self.frame_period_s,
        )
        with zipfile.ZipFile(stream, "w") as file:
            # A bare ZipInfo has a fixed date, so the same route gives the same bytes.
            file.writestr(zipfile.ZipInfo("route.json"), header.model_dump_json())
            for keyframe, jpeg in enumerate(self.jpegs):
                file.writestr(zipfile.ZipInfo(_entry_name(keyframe)), jpeg)

    @classmethod
    def load(cls, source: PathLike | BinaryIO | bytes) -> "Route":
        """Read a route, which then needs its file no more. Checksums catch damage in any entry."""
        path = source if isinstance(source, str | os.PathLike) else "the data"
        try:
            with zipfile.ZipFile(
                io.BytesIO(source) if isinstance(source, bytes) else source
            ) as file:
                header = RouteHeader.parse(_read(file, "route.json"), path)
                names = map(_entry_name, range(len(header.source_indices)))
                jpegs = Spool(_read(file, name) for name in names)
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise RetraceError(
                f"cannot read the route {path} ({describe(error)}); `retrace teach` makes one"
            ) from None
        except (
            zipfile.BadZipFile,
            zlib.error,
            OSError,
            EOFError,
            KeyError,
            ValueError,
            RuntimeError,
        ) as error:
            raise RetraceError(
                f"{path} is truncated, damaged or not a route ({describe(error)}); "
                "copy it again, or teach it again"
            ) from None
        return cls(
            header.camera, header.frames, header.source_indices, jpegs, header.frame_period_s
        )


def teach(
    source: Source,
    hfov_deg: float | None = None,
    *,
    topic: str | None = None,
    progress: bool = False,
) -> Route:
    """Make a route from a video, a bag, pictures, a Recording, or RGB uint8 arrays or Frames.

    `hfov_deg` is by default what a bag's camera_info says, or else 110.
    """
    return teach_reel(open_reel(source, topic=topic, progress=progress), hfov_deg)


def teach_reel(reel: Reel, hfov_deg: float | None) -> Route:
    lens = Lens(hfov_deg=(reel.hfov_deg or DEFAULT_HFOV_DEG) if hfov_deg is None else hfov_deg)
    shots = _OneCamera(reel.shots)
    indices: list[int] = []
    jpegs = Spool()
    for index, rgb in select_keyframes(shots):
        if len(jpegs) == MAX_KEYFRAMES:
            raise RetraceError(f"over {MAX_KEYFRAMES:,} keyframes; teach the route in parts")
        indices.append(index)
        jpegs.append(pictures.to_jpeg(pictures.at_most(rgb, STORED_WIDTH_PX)))
    camera = RouteCamera(hfov_deg=lens.hfov_deg, width=shots.width, height=shots.height)
    period_s = shots.seconds / (shots.count - 1) if shots.seconds > 0 else FRAME_PERIOD_S
    return Route(camera, shots.count, tuple(indices), jpegs, period_s)


@dataclass
class _OneCamera:
    """Counts frames as they pass, and holds those that are looked at to the shape of the first."""

    shots: Iterable[Shot]
    count: int = 0
    seconds: float = 0.0
    width: int = 0
    height: int = 0

    def __iter__(self) -> Iterator[Shot]:
        for index, shot in enumerate(self.shots):
            if index == 0:
                began_s = shot.time_s
            self.count, self.seconds = index + 1, shot.time_s - began_s
            yield Shot(functools.partial(self._picture, index, shot), shot.time_s)

    def _picture(self, index: int, shot: Shot) -> Array:
        rgb = shot.picture()
        height, width = rgb.shape[:2]
        if index == 0:
            self.width, self.height = width, height
        if not pictures.same_shape((width, height), (self.width, self.height)):
            raise RetraceError(
                f"frame {index} is {width}x{height} but the first is {self.width}x"
                f"{self.height}; a route needs one camera, so remove stray pictures"
            )
        return rgb


def _entry_name(keyframe: int) -> str:
    return f"keyframes/{keyframe:06d}.jpg"


def _read(file: zipfile.ZipFile, name: str) -> bytes:
    entry = file.getinfo(name)
    # JPEGs hardly deflate, so the second limit stops only a file that was built to swell.
    if entry.file_size > min(MAX_ENTRY_BYTES, 100 * entry.compress_size):
        raise ValueError(f"{name} unpacks to {entry.file_size:,} bytes")
    with file.open(entry) as stream:  # With no size, it would trust the packed one.
        return stream.read(entry.file_size + 1)
