"""Planar poses. A pose is (x_m, y_m, yaw_rad): x forward, y left, yaw anticlockwise.

Every function takes any leading axes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# "Arc" is distance along a route in which turning counts too, so that it keeps growing while the
# robot turns on the spot. This is about the distance it drives in the time it turns a radian.
ARC_M_PER_RAD = 0.45


def wrap(angle_rad: Array) -> Array:
    return (angle_rad + np.pi) % (2 * np.pi) - np.pi


def relative(world_from_base: Array, world_from_other: Array) -> Array:
    """Return base_from_other: the other pose as the base sees it."""
    delta = np.subtract(world_from_other, world_from_base, dtype=float, order="C")
    _turn(delta, -world_from_base[..., 2:])
    delta[..., 2] = wrap(delta[..., 2])
    return np.asarray(delta)


def compose(world_from_base: Array, base_from_other: Array) -> Array:
    """Return world_from_other. Yaw is not wrapped."""
    step = np.empty(np.broadcast(world_from_base, base_from_other).shape)
    step[...] = base_from_other
    _turn(step, world_from_base[..., 2:])
    return np.asarray(world_from_base + step)


def _turn(poses: Array, angle_rad: Array) -> None:
    """Turn the positions in place. As complex numbers, that is one product."""
    places = poses[..., :2].view(complex)
    places *= np.exp(1j * angle_rad)


def advance(pose: Array, twist: Array, dt_s: float) -> Array:
    """Hold (speed_m_s, yaw_rate_rad_s) for dt_s, along the exact circle."""
    turn_rad = twist[..., 1] * dt_s
    chord_m = twist[..., 0] * dt_s * np.sinc(turn_rad / (2 * np.pi))
    heading = pose[..., 2] + turn_rad / 2
    step = np.stack([chord_m * np.cos(heading), chord_m * np.sin(heading), turn_rad], axis=-1)
    return np.asarray(pose + step)


def arc_of(step: Array) -> Array:
    """The arc that a relative pose spans."""
    return np.asarray(np.hypot(np.hypot(step[..., 0], step[..., 1]), ARC_M_PER_RAD * step[..., 2]))


def arc_along(poses: Array) -> Array:
    """The arc from the first of a sequence of poses to each."""
    return np.concatenate([[0.0], np.cumsum(arc_of(relative(poses[:-1], poses[1:])))])


def length_m(poses: Array) -> float:
    return float(np.linalg.norm(np.diff(poses[:, :2], axis=0), axis=1).sum())
