"""A bag's odometry as planar poses, on the clock of its frames."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrace.errors import RetraceError
from retrace.files import PathLike
from retrace.geometry import Array, compose, relative
from retrace.routes.bag_files import Bag, reading

ODOMETRY_TYPE = "nav_msgs/msg/Odometry"
MAX_GAP_S = 0.6  # Odometry at 2 Hz still passes.
MAX_DISORDER_S = 1.0
MAX_SPEED_M_S = 25.0
MAX_YAW_RATE_RAD_S = 6.0

log = logging.getLogger(__name__)


class Odometry(NamedTuple):
    times_s: Array  # Strictly rising.
    poses: Array  # (N, 3), with yaw unwrapped.

    def poses_at(self, times_s: Array) -> Array:
        """Interpolated, shape (..., 3). NaN before the first pose, after the last, and in a gap."""
        poses = np.stack([np.interp(times_s, self.times_s, axis) for axis in self.poses.T], -1)
        edges_s = np.concatenate([[-np.inf], self.times_s, [np.inf]])
        before_s = edges_s[np.searchsorted(self.times_s, times_s, "right")]
        after_s = edges_s[np.searchsorted(self.times_s, times_s, "left") + 1]
        return np.where((after_s - before_s <= MAX_GAP_S)[..., None], poses, np.nan)


def read_odometry(bag: PathLike, topic: str | None = None) -> Odometry:
    """Messages that hold no pose are left out, and resets are joined up, each with a warning."""
    path = Path(bag)
    if not path.exists():
        raise RetraceError(f"there is no {path}; give a ROS 1 or ROS 2 bag")
    with reading(path), ExitStack() as stack:
        opened = Bag(path, stack)
        if not (counts := opened.counts(ODOMETRY_TYPE)):
            raise RetraceError(f"{path} holds no odometry; record a nav_msgs/Odometry topic too")
        topic = opened.choose(counts, topic, "poses", "--odometry-topic")
        rows = np.fromiter(_rows(opened, topic), np.dtype((float, 7)))
        if len(rows) < counts[topic]:
            raise EOFError(f"it has {len(rows)} of its {counts[topic]} poses")
    name = f"{topic} in {path}"
    times_s, x_m, y_m, x, y, z, w = _in_order(_with_poses(rows, name), name).T
    yaw_rad = np.unwrap(np.arctan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z))
    return Odometry(times_s, _joined(times_s, np.column_stack([x_m, y_m, yaw_rad]), name))


def _rows(bag: Bag, topic: str) -> Iterator[tuple[float, ...]]:
    for message, time_s in bag.messages(topic):
        place, turn = message.pose.pose.position, message.pose.pose.orientation
        yield time_s, place.x, place.y, turn.x, turn.y, turn.z, turn.w


def _with_poses(rows: Array, name: str) -> Array:
    good = rows[(np.abs(rows) < 1e12).all(axis=1)]  # Which NaN is not.
    good = good[np.abs(np.linalg.norm(good[:, 3:], axis=1) - 1) < 0.1]
    cause = "a position that is not finite or an orientation that is not a unit quaternion"
    if not len(good):
        raise RetraceError(f"every message of {name} has {cause}; check the driver that sends it")
    if len(good) < len(rows):
        log.warning("leaving out %d messages of %s with %s", len(rows) - len(good), name, cause)
    return good


def _in_order(rows: Array, name: str) -> Array:
    late_s = np.maximum.accumulate(rows[:, 0]) - rows[:, 0]
    if late_s.max() > MAX_DISORDER_S:
        first = np.argmax(late_s > MAX_DISORDER_S)
        raise RetraceError(
            f"time goes back by {late_s[first]:.1f} s at message {first} of {name}, so poses "
            "cannot be matched to pictures; cut the bag in two there"
        )
    return rows[np.unique(rows[:, 0], return_index=True)[1]]


def _joined(times_s: Array, poses: Array, name: str) -> Array:
    """Carry on from the last pose wherever the next is further off than the robot could go."""
    steps, periods_s = relative(poses[:-1], poses[1:]), np.diff(times_s)
    steps_m = np.hypot(steps[:, 0], steps[:, 1])
    moving_m_s = (steps_m / periods_s)[steps_m > 0.02 * periods_s]
    usual_m_s = np.percentile(moving_m_s, 90, method="lower") if len(moving_m_s) else 0.0
    jumps = np.flatnonzero(
        (steps_m > 0.2 + min(1 + 3 * usual_m_s, MAX_SPEED_M_S) * periods_s)
        | (np.abs(steps[:, 2]) > 0.3 + MAX_YAW_RATE_RAD_S * periods_s)
    )
    if not len(jumps):
        return poses
    log.warning(
        "%s is reset or jumps %d times, first %.1f s in; joining it up",
        *(name, len(jumps), times_s[jumps[0]] - times_s[0]),
    )
    parts = np.split(poses, jumps + 1)
    for index, part in enumerate(parts[1:], 1):
        parts[index] = compose(parts[index - 1][-1], relative(part[0], part))
    poses = np.concatenate(parts)
    poses[:, 2] = np.unwrap(poses[:, 2])
    return poses
