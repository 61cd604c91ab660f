"""One camera of a ROS bag as a recording. No ROS need be installed."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.routes.bag_files import Bag, reading
from retrace.routes.depth import is_depth, to_depth_m
from retrace.routes.frames import Reel, Shot
from retrace.routes.ros_messages import Calibration, info_topic, to_rgb

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
INFO_TYPE = "sensor_msgs/msg/CameraInfo"
Decode = Callable[[Any], Array]

log = logging.getLogger(__name__)


def open_bag(path: Path, topic: str | None, *, depth: bool = False) -> Reel:
    """With `depth`, its pictures are metres."""
    decode = to_depth_m if depth else to_rgb
    with reading(path), ExitStack() as stack:
        bag = Bag(path, stack)
        if not (counts := bag.counts(*IMAGE_TYPES)):
            raise RetraceError(f"{path} holds no images; record an Image or CompressedImage topic")
        if depth and topic is None:
            deep = {name: n for name, n in counts.items() if is_depth(next(bag.messages(name))[0])}
            counts = Counter(deep) or counts
        topic = bag.choose(counts, topic, "frames", "--topic (topic= in Python)")
        first = _picture(decode, next(bag.messages(topic))[0], None, f"{topic} in {path}")
        lens = _calibration(bag, topic, first)
        shots = _shots(path, bag, topic, decode, lens, stack.pop_all())
    return Reel(shots, counts[topic], lens.hfov_deg if lens else None, lens)


def _calibration(bag: Bag, topic: str, first: Array) -> Calibration | None:
    """A calibration that cannot be used is no reason to lose the recording."""
    beside = info_topic(topic.replace("/compressedDepth", "/compressed"))
    for name in bag.counts(INFO_TYPE):
        if name.strip("/") == beside.strip("/"):
            try:
                lens = Calibration.of(next(bag.messages(name))[0], rectified="rect" in topic)
                if lens:
                    lens.undistort(first)
                return lens
            except RetraceError as error:
                log.warning("ignoring %s: %s", name, error)
    return None


def _shots(
    path: Path, bag: Bag, topic: str, decode: Decode, lens: Calibration | None, stack: ExitStack
) -> Iterator[Shot]:
    with reading(path), stack:
        count = 0
        for count, (message, time_s) in enumerate(bag.messages(topic), 1):
            name = f"frame {count - 1} of {topic} in {path}"
            yield Shot(functools.partial(_picture, decode, message, lens, name), time_s)
        if count < (stated := bag.counts(*IMAGE_TYPES)[topic]):
            raise EOFError(f"it has {count} of its {stated} frames")


def _picture(decode: Decode, message: Any, lens: Calibration | None, name: str) -> Array:
    try:
        picture = decode(message)
        return lens.undistort(picture) if lens else picture
    except RetraceError as error:
        raise RetraceError(f"{name}: {error}") from None
