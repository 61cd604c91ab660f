"""One camera of a ROS bag as a recording. No ROS need be installed."""

import functools
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from retrace.errors import RetraceError, describe
from retrace.geometry import Array
from retrace.routes.bag_files import Bag
from retrace.routes.frames import Reel, Shot
from retrace.routes.ros_messages import Calibration, info_topic, to_rgb

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
INFO_TYPE = "sensor_msgs/msg/CameraInfo"

log = logging.getLogger(__name__)


def open_bag(path: Path, topic: str | None) -> Reel:
    path = path.parent if path.name == "metadata.yaml" else path
    with _reading(path), ExitStack() as stack:
        bag = Bag(path, stack)
        counts = bag.counts(*IMAGE_TYPES)
        topic = _choose(path, counts, topic)
        first = _picture(next(bag.messages(topic))[0], None, f"{topic} in {path}")
        lens = _calibration(bag, topic, first)
        shots = _shots(path, bag, topic, lens, stack.pop_all())
    return Reel(shots, counts[topic], lens.hfov_deg if lens else None)


def _choose(path: Path, counts: Counter[str], wanted: str | None) -> str:
    if not counts:
        raise RetraceError(f"{path} holds no images; record an Image or CompressedImage topic")
    matches = [name for name in counts if wanted is None or name.strip("/") == wanted.strip("/")]
    if len(matches) == 1:
        return matches[0]
    cause = "several image topics" if wanted is None else f"no images on {wanted}"
    listed = ", ".join(f"{name} ({count} frames)" for name, count in sorted(counts.items()))
    raise RetraceError(f"{path} has {cause}; choose one with --topic (topic= in Python): {listed}")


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
    with _reading(path), stack:
        last_stamp_s = delay_s = 0.0
        count = 0
        for count, (message, recorded_s) in enumerate(bag.messages(topic), 1):
            # The header says when the picture was taken, unless the driver leaves it as it was.
            stamp_s = message.header.stamp.sec + message.header.stamp.nanosec / 1e9
            if stamp_s not in (0, last_stamp_s):
                last_stamp_s, delay_s = stamp_s, recorded_s - stamp_s
            name = f"frame {count - 1} of {topic} in {path}"
            yield Shot(functools.partial(_picture, message, lens, name), recorded_s - delay_s)
        if count < (stated := bag.counts(*IMAGE_TYPES)[topic]):
            raise EOFError(f"it has {count} of its {stated} frames")


def _picture(message: Any, lens: Calibration | None, name: str) -> Array:
    try:
        rgb = to_rgb(message)
        return lens.undistort(rgb) if lens else rgb
    except RetraceError as error:
        raise RetraceError(f"{name}: {error}") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except RetraceError:
        raise
    except Exception as error:  # Damage surfaces from SQLite, YAML, three codecs and struct alike.
        raise RetraceError(
            f"the bag {path} is truncated, damaged or unreadable ({describe(error)}); copy it "
            "again, or mend it with `rosbag reindex` (ROS 1) or `ros2 bag reindex`"
        ) from None
