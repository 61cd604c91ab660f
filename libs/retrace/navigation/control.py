"""The robot profile and the controller, the same in the simulator and on a robot."""

import math
import os
from pathlib import Path

import numpy as np
from pydantic import Field

from retrace.errors import RetraceError
from retrace.files import PathLike, Record, read_toml, reading
from retrace.geometry import Array

# A policy gives the next five poses of a robot that cruises at 0.3 m/s.
WAYPOINTS = 5
WAYPOINT_PERIOD_S = 0.25
MODEL_SPEED_M_S = 0.3
TRACKED_WAYPOINT = 1
Twist = tuple[float, float]  # (speed_m_s, yaw_rate_rad_s).
STILL = (0.0, 0.0)


class RobotProfile(Record):
    radius_m: float = Field(default=0.18, gt=0, le=1)
    max_speed_m_s: float = Field(default=0.3, gt=0, le=3)
    max_yaw_rate_rad_s: float = Field(default=0.9, gt=0, le=6)
    max_acceleration_m_s2: float = Field(default=0.9, gt=0, le=50)
    max_yaw_acceleration_rad_s2: float = Field(default=4.0, gt=0, le=100)
    camera_height_m: float = Field(default=0.25, gt=0, le=10)  # Only for drawing on the picture.

    def ramp(self, before: Twist, wanted: Twist, dt_s: float) -> Twist:
        """The twist nearest to `wanted` that speed and acceleration allow, dt_s after `before`."""
        limits = self.max_speed_m_s, self.max_yaw_rate_rad_s
        steps = self.max_acceleration_m_s2 * dt_s, self.max_yaw_acceleration_rad_s2 * dt_s
        change = _within(np.subtract(_within(np.array(wanted), limits), before), steps)
        speed, yaw_rate = _within(before + change, limits).tolist()
        return speed, yaw_rate


PROFILES = {
    # The base can turn at 1.9 rad/s, but pictures blur and 4 Hz is too slow to steer that.
    "turtlebot4": RobotProfile(),
    "generic": RobotProfile(
        radius_m=0.2,
        max_speed_m_s=0.2,
        max_yaw_rate_rad_s=0.6,
        max_acceleration_m_s2=0.5,
        max_yaw_acceleration_rad_s2=2.5,
    ),
    "drone": RobotProfile(
        max_speed_m_s=0.4, max_yaw_rate_rad_s=1.0, max_acceleration_m_s2=0.8, camera_height_m=1.5
    ),
}


def robot_profile(robot: PathLike | RobotProfile) -> RobotProfile:
    """By name, or from a TOML file of the profile's fields."""
    if isinstance(robot, RobotProfile):
        return robot
    if robot in PROFILES:
        return PROFILES[str(robot)]
    if not isinstance(robot, str | os.PathLike) or not os.path.exists(robot):
        raise RetraceError(
            f"unknown robot {robot!r}; choose from {', '.join(PROFILES)}, or name a profile's file"
        )
    values = read_toml(Path(robot), "robot profile", "max_speed_m_s = 0.3")
    # Another robot's size or speed is no safe default.
    if missing := [name for name in ("radius_m", "max_speed_m_s") if name not in values]:
        raise RetraceError(f"the robot profile {robot} must set {' and '.join(missing)}")
    with reading(robot, "mend that line"):
        return RobotProfile(**values)


def _within(pair: Array, limits: Twist) -> Array:
    """Both are scaled by one factor, which keeps the curvature and so the path."""
    excess = max(1.0, *(np.abs(pair) / np.maximum(limits, 1e-12)))
    return np.clip(pair / excess, np.negative(limits), limits)  # The clip only catches rounding.


def follow(waypoints: Array, robot: RobotProfile, speed_limit_m_s: float = math.inf) -> Twist:
    """The twist that reaches the tracked waypoint, within the robot's limits.

    It never reverses: the camera looks forward.
    """
    if not np.isfinite(waypoints).all():
        return 0.0, 0.0
    x_m, y_m, yaw_rad = waypoints[TRACKED_WAYPOINT].tolist()
    pace_hz = robot.max_speed_m_s / MODEL_SPEED_M_S / ((TRACKED_WAYPOINT + 1) * WAYPOINT_PERIOD_S)
    arc_m = math.hypot(x_m, y_m) / max(float(np.sinc(yaw_rad / (2 * math.pi))), 0.5)
    speed = arc_m * pace_hz if x_m > 0 else 0.0
    yaw_rate = yaw_rad * pace_hz
    limits = min(robot.max_speed_m_s, speed_limit_m_s), robot.max_yaw_rate_rad_s
    speed, yaw_rate = _within(np.array([speed, yaw_rate]), limits).tolist()
    return speed, yaw_rate


def head_for(waypoints: Array, robot: RobotProfile, speed_limit_m_s: float = math.inf) -> Twist:
    """The controller of FAINT's authors: the third waypoint's distance and bearing, in one tick.

    Theirs turns away from a waypoint that is behind the robot; this one turns toward it.
    """
    if not np.isfinite(waypoints).all():
        return STILL
    x_m, y_m, yaw_rad = waypoints[2].tolist()
    turn_rad = math.atan2(y_m, x_m) if math.hypot(x_m, y_m) > 1e-8 else yaw_rad
    most_m_s, most_rad_s = min(robot.max_speed_m_s, speed_limit_m_s), robot.max_yaw_rate_rad_s
    return (
        min(max(x_m / WAYPOINT_PERIOD_S, 0.0), most_m_s),
        min(max(turn_rad / WAYPOINT_PERIOD_S, -most_rad_s), most_rad_s),
    )
