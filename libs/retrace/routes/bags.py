"""One camera of a ROS bag as a recording. No ROS need be installed."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.routes.bag_files import Bag, reading
from retrace.routes.frames import Reel, Shot
from retrace.routes.ros_messages import Calibration, info_topic, to_rgb

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
INFO_TYPE = "sensor_msgs/msg/CameraInfo"

log = logging.getLogger(__name__)


def open_bag(path: Path, topic: str | None) -> Reel:
    with reading(path), ExitStack() as stack:
        bag = Bag(path, stack)
        if not (counts := bag.counts(*IMAGE_TYPES)):
            raise RetraceError(f"{path} holds no images; record an Image or CompressedImage topic")
        topic = bag.choose(counts, topic, "frames", "--topic (topic= in Python)")
        first = _picture(next(bag.messages(topic))[0], None, f"{topic} in {path}")
        lens = _calibration(bag, topic, first)
        shots = _shots(path, bag, topic, lens, stack.pop_all())
    return Reel(shots, counts[topic], lens.hfov_deg if lens else None)


def _calibration(bag: Bag, topic: str, first: Array) -> Calibration | None:
    """A calibration that cannot be used is no reason to lose the recording."""
    for name in bag.counts(INFO_TYPE):
        if name.strip("/") == info_topic(topic).strip("/"):
            try:
                lens = Calibration.of(next(bag.messages(name))[0], rectified="rect" in topic)
                if lens:
                    lens.undistort(first)
                return lens
            except RetraceError as error:
                log.warning("ignoring %s: %s", name, error)
    return None


def _shots(
    path: Path, bag: Bag, topic: str, lens: Calibration | None, stack: ExitStack
) -> Iterator[Shot]:
    with reading(path), stack:
        count = 0
        for count, (message, time_s) in enumerate(bag.messages(topic), 1):
            name = f"frame {count - 1} of {topic} in {path}"
            yield Shot(functools.partial(_picture, message, lens, name), time_s)
        if count < (stated := bag.counts(*IMAGE_TYPES)[topic]):
            raise EOFError(f"it has {count} of its {stated} frames")


def _picture(message: Any, lens: Calibration | None, name: str) -> Array:
    try:
        rgb = to_rgb(message)
        return lens.undistort(rgb) if lens else rgb
    except RetraceError as error:
        raise RetraceError(f"{name}: {error}") from None
