"""Opening a recording of any kind, to read one frame at a time."""

import math
import numbers
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tqdm import tqdm

from retrace.errors import RetraceError, describe
from retrace.files import PathLike
from retrace.geometry import Array
from retrace.routes import folders, pictures
from retrace.routes.frames import FRAME_PERIOD_S, Frame, Recording, Reel, Shot, mend_times

__all__ = [
    "FRAME_PERIOD_S",
    "Frame",
    "Recording",
    "Source",
    "is_bag",
    "open_recording",
    "open_reel",
    "read_frames",
]

Source = PathLike | Recording | Iterable[Array | Frame]

BAG_SUFFIXES = (".bag", ".active", *folders.ROS2_SUFFIXES)
KINDS = "a video, a ROS bag or a folder of pictures"


def open_recording(
    source: Source, *, topic: str | None = None, progress: bool = False
) -> Recording:
    """Every frame of a source, upright and undistorted. `topic` chooses among a bag's cameras."""
    reel = open_reel(source, topic=topic, progress=progress, sparse=False)
    return Recording((Frame(shot.picture(), shot.time_s) for shot in reel.shots), reel.hfov_deg)


def read_frames(source: Source, *, progress: bool = False) -> Iterator[Array]:
    """A recording's pictures, without their times."""
    return (frame.rgb for frame in open_recording(source, progress=progress).frames)


def open_reel(
    source: Source, *, topic: str | None = None, progress: bool = False, sparse: bool = True
) -> Reel:
    """As `open_recording`, for a reader that does not need every frame's pixels.

    A `sparse` video is quickest at teaching's pace. Its pictures must be asked for in order.
    """
    if isinstance(source, str | os.PathLike):
        try:
            reel = _open_path(Path(source), topic, sparse)
        except OSError as error:
            raise RetraceError(f"cannot read {source} ({describe(error)}); give {KINDS}") from None
    elif isinstance(source, Iterable):
        _refuse_topic(topic, "this recording")
        frames, hfov_deg = source if isinstance(source, Recording) else (source, None)
        reel = Reel((_shot(*numbered) for numbered in enumerate(frames)), hfov_deg=hfov_deg)
    else:
        raise RetraceError(f"a recording is a path or RGB arrays, not {type(source).__name__}")
    return reel._replace(shots=_played(reel, progress))


def _open_path(path: Path, topic: str | None, sparse: bool) -> Reel:
    # Each kind's library is imported only when needed, as they take a while.
    path.stat()
    if not (path.is_dir() or path.is_file()):
        raise RetraceError(f"{path} is a device or a pipe; give {KINDS}")
    if is_bag(path):
        from retrace.routes.bags import open_bag

        return open_bag(path, topic)
    _refuse_topic(topic, str(path))
    if path.is_dir():
        if paths := folders.files_in(path, folders.SUFFIXES):
            return folders.open_pictures(paths)
        inside = sorted(each.name for each in path.iterdir() if not each.name.startswith("."))
        hint = f", perhaps one of those in it: {', '.join(inside[:8])}" if inside else ""
        raise RetraceError(f"{path} holds no pictures; give {KINDS}{hint}")
    if path.suffix.lower() in folders.SUFFIXES:
        return folders.open_pictures([path])
    from retrace.routes.video import open_video

    return open_video(path, sparse=sparse)


def is_bag(path: Path) -> bool:
    if path.is_dir():  # A folder of pictures may have a metadata.yaml of its own.
        return bool(folders.files_in(path, (*folders.ROS2_SUFFIXES, ".zstd"))) or (
            (path / "metadata.yaml").exists() and not folders.files_in(path, folders.SUFFIXES)
        )
    return path.suffix.lower() in BAG_SUFFIXES or path.name == "metadata.yaml"


def _refuse_topic(topic: str | None, name: str) -> None:
    if topic is not None:
        raise RetraceError(f"{name} is not a ROS bag, so it has no topics; leave out --topic")


def _shot(index: int, frame: Array | Frame) -> Shot:
    rgb, time_s = frame if isinstance(frame, Frame) else (frame, math.nan)
    if not isinstance(time_s, numbers.Real):
        raise RetraceError(f"frame {index} has the time {time_s!r}; pass seconds as a number")
    copy = pictures.checked(rgb, f"frame {index}").copy()  # A camera may fill its buffer again.
    return Shot(lambda: copy, float(time_s))


def _played(reel: Reel, progress: bool) -> Iterator[Shot]:
    shot = None
    shots = mend_times(reel.shots)
    for shot in tqdm(shots, "frames", reel.total, unit="frame", delay=1, disable=not progress):
        yield shot
    if shot is None:
        raise RetraceError("the recording is empty; pass at least one picture")
