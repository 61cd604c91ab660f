"""The robot profile and the controller, the same in the simulator and on a robot."""

import math

import numpy as np
from pydantic import PositiveFloat

from retrace.errors import RetraceError
from retrace.files import Record
from retrace.geometry import Array

# A policy gives the next five poses of a robot that cruises at 0.3 m/s.
WAYPOINTS = 5
WAYPOINT_PERIOD_S = 0.25
MODEL_SPEED_M_S = 0.3
TRACKED_WAYPOINT = 1


class RobotProfile(Record):
    radius_m: PositiveFloat = 0.18
    max_speed_m_s: PositiveFloat = 0.3
    max_yaw_rate_rad_s: PositiveFloat = 0.9


PROFILES = {
    # The base can turn at 1.9 rad/s, but pictures blur and 4 Hz is too slow to steer that.
    "turtlebot4": RobotProfile(radius_m=0.18, max_speed_m_s=0.3, max_yaw_rate_rad_s=0.9),
    "generic": RobotProfile(radius_m=0.2, max_speed_m_s=0.2, max_yaw_rate_rad_s=0.6),
}


def robot_profile(robot: str | RobotProfile) -> RobotProfile:
    if isinstance(robot, RobotProfile):
        return robot
    if robot not in PROFILES:
        raise RetraceError(f"unknown robot {robot!r}; choose from {', '.join(PROFILES)}")
    return PROFILES[robot]


def follow(
    waypoints: Array, robot: RobotProfile, speed_limit_m_s: float = math.inf
) -> tuple[float, float]:
    """Return (speed_m_s, yaw_rate_rad_s) that reaches the tracked waypoint, in the robot's limits.

    Both are scaled by one factor, which keeps the curvature and so the path. It never reverses:
    the camera looks forward.
    """
    if not np.isfinite(waypoints).all():
        return 0.0, 0.0
    x_m, y_m, yaw_rad = waypoints[TRACKED_WAYPOINT].tolist()
    pace_hz = robot.max_speed_m_s / MODEL_SPEED_M_S / ((TRACKED_WAYPOINT + 1) * WAYPOINT_PERIOD_S)
    arc_m = math.hypot(x_m, y_m) / max(float(np.sinc(yaw_rad / (2 * math.pi))), 0.5)
    speed = arc_m * pace_hz if x_m > 0 else 0.0
    yaw_rate = yaw_rad * pace_hz
    max_speed, max_yaw_rate = min(robot.max_speed_m_s, speed_limit_m_s), robot.max_yaw_rate_rad_s
    if max_speed <= 0:
        return 0.0, 0.0
    excess = max(1.0, speed / max_speed, abs(yaw_rate) / max_yaw_rate)
    # The clamps only catch rounding.
    return min(speed / excess, max_speed), min(max(yaw_rate / excess, -max_yaw_rate), max_yaw_rate)
