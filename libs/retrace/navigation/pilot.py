"""How to drive on a fix: by the policy as a rule, round what is new, or home by looking back."""

import math
from typing import NamedTuple

import numpy as np

from retrace.geometry import Array, advance, wrap
from retrace.navigation.control import (
    MODEL_SPEED_M_S,
    WAYPOINT_PERIOD_S,
    WAYPOINTS,
    RobotProfile,
)
from retrace.navigation.localiser import PATH_STEP_M, Guide
from retrace.navigation.pursuit import Pursuit, Track
from retrace.navigation.surroundings import Surroundings
from retrace.routes.recordings import FRAME_PERIOD_S

MARGIN_M = 0.06  # Something new that leaves less room than this beside the route is in the way.
STOP_SHORT_M = 0.8
# What was there from afar is likely to stay. What turns up closer has moved, and may move again.
FROM_AFAR_M, WAIT_S, WAIT_FOR_MOVER_S = 1.3, 3.0, 10.0
HOP_M = 0.75  # How far it drives home between looks back.
SURE_M = 0.08  # Of doubt. With less, the route is believed over what only seems to be on it.
BEND_POSES = 12  # Of the path, over which a bend is measured.
_SHIFTS_M = np.stack(np.meshgrid(*[np.linspace(-0.25, 0.25, 11)] * 2), -1).reshape(-1, 2)
_SHIFTS_M2 = (_SHIFTS_M**2).sum(1)
_PURSUIT = Pursuit()


class Plan(NamedTuple):
    waypoints: Array | None  # None if the way is blocked.
    reason: str = ""


class Pilot:
    """`aside` is true while it has turned from the taught view on purpose."""

    def __init__(self, robot: RobotProfile, *, reverse: bool) -> None:
        self._robot, self._surroundings = robot, Surroundings()
        self._homing = _Homing() if reverse else None
        self._detouring, self._waited_s, self._first_seen_m = False, 0.0, 0.0
        self._shift_m: Array = np.zeros(2)

    @property
    def aside(self) -> bool:
        return self._detouring or bool(self._homing and self._homing.aside)

    def lose_sight(self, moved: Array) -> None:
        self._surroundings.move(moved)
        self._detouring, self._homing = False, self._homing and _Homing()

    def plan(self, proposed: Array, guide: Guide, moved: Array, dt_s: float) -> Plan:
        """`proposed` are the policy's waypoints, which know nothing of obstacles."""
        path = guide.path
        self._surroundings.move(moved)
        if guide.scan is not None:
            self._surroundings.see(guide.scan, min(1.0, dt_s / FRAME_PERIOD_S))
        if self._homing:
            if (turn := self._homing.look_back(guide, moved, dt_s)) is not None:
                return Plan(_holding(0.0, turn), "looking back at the route")
            path = path + np.array([0, 0, math.pi])

        sure, radius_m = guide.doubt_m < SURE_M, self._robot.radius_m
        room_m = self._surroundings.room_m(path, new=True) - radius_m
        if self._should_wait(room_m, math.hypot(*moved[:2]), dt_s):
            return Plan(None, "something new is in the way; waiting for it to move")
        if not sure:  # A route that seems to run into a wall is not where it seems to be.
            room_m = np.minimum(room_m, self._surroundings.room_m(path, new=False) - 0.02)
        close = room_m[: round(STOP_SHORT_M / PATH_STEP_M) + 1]
        if np.hypot(*path[:, :2].T).max() < 0.25:  # At the goal, which may well be by a wall.
            self._detouring = False
        elif self._detouring:
            back = np.hypot(*path[0, :2]) < 0.15 and abs(wrap(path[3, 2])) < 0.7
            self._detouring = not back or close.min() < 2 * MARGIN_M
        else:
            self._detouring = close.min() < MARGIN_M
        if self._detouring:
            return self._go_round(path, np.flatnonzero(room_m < MARGIN_M), sure)
        return Plan(self._keep_clear(proposed, path, guide))

    def _should_wait(self, room_m: Array, driven_m: float, dt_s: float) -> bool:
        in_the_way_m = np.flatnonzero(room_m < MARGIN_M) * PATH_STEP_M
        if len(in_the_way_m):
            self._first_seen_m = max(self._first_seen_m, in_the_way_m[0])
        else:
            self._first_seen_m -= driven_m
        if self._detouring:
            return False
        if in_the_way_m.min(initial=math.inf) > STOP_SHORT_M:
            self._waited_s = max(0.0, self._waited_s - dt_s)
            return False
        self._waited_s += dt_s
        return self._waited_s < (WAIT_S if self._first_seen_m >= FROM_AFAR_M else WAIT_FOR_MOVER_S)

    def _go_round(self, path: Array, in_the_way: Array, sure: bool) -> Plan:
        past = max(in_the_way.max(initial=0) + 6, 8)
        way_m = self._surroundings.way_round(path, past, self._robot.radius_m, sure=sure)
        if way_m is None:
            return Plan(None, "something is in the way, and there is no room to pass")
        x_m, y_m = way_m[min(1, len(way_m) - 1) : 5].mean(0)
        bearing = math.atan2(y_m, x_m)
        speed = 0.7 * MODEL_SPEED_M_S * np.clip((0.7 - abs(bearing)) / 0.5, 0, 1)
        return Plan(_holding(speed, np.clip(2 * bearing, -0.8, 0.8)), "going round something")

    def _keep_clear(self, proposed: Array, path: Array, guide: Guide) -> Array:
        """The place on the route is never exact, so ease away from what it seems about to graze."""
        grazing = self._surroundings.risk(path[:8, :2] + _SHIFTS_M[:, None]).mean(1)
        stiffness = 0.6 * min(1.0, 0.05 / guide.doubt_m)
        # A teacher turns round something, and the camera does not see the inside of a bend. So
        # a shift toward it is all but barred, and one away from it is a little favoured.
        first, last = path[[0, BEND_POSES], 2].tolist()
        inward_m = _SHIFTS_M @ (math.cos(last) - math.cos(first), math.sin(last) - math.sin(first))
        costs = grazing + stiffness * _SHIFTS_M2 + np.maximum(inward_m, 0) + 0.05 * inward_m
        self._shift_m += 0.5 * (_SHIFTS_M[costs.argmin()] - self._shift_m)
        shift_m = self._shift_m * min(1.0, math.dist(path[-1, :2], path[0, :2]) / 0.5) ** 2
        # The policy goes by this picture alone, and knows nothing of the shift.
        share = min((guide.doubt_m - 0.06 + math.hypot(*shift_m)) / 0.1, 0.6)
        if (share := 1.0 if self._homing else share) <= 0:
            return proposed
        track = Track(path + np.append(shift_m, 0))
        abreast = track.progress(np.zeros((1, 3)), np.zeros(1, int))
        tracked = _holding(*_PURSUIT.twists(track, np.zeros((1, 3)), abreast)[0])
        return share * tracked + (1 - share) * proposed


class _Homing:
    """The route was seen only one way. So: face that way and look, turn, drive a little, repeat."""

    def __init__(self) -> None:
        self.aside = False
        self._driven_m = self._looked_s = 0.0
        self._turned_rad = 0.0  # Since the last look. Turning back the same way cancels its error.
        self._looking = True

    def look_back(self, guide: Guide, moved: Array, dt_s: float) -> float | None:
        """The yaw rate while it looks, or None while it drives."""
        self._driven_m += math.hypot(*moved[:2])
        self._turned_rad += moved[2]
        left_m = float(np.hypot(*guide.path[-1, :2]))
        if not self._looking:
            there = left_m < 0.3 and guide.path[-1, 0] < 0.05 and abs(guide.path[0, 2]) > 2.3
            self._looking, self._looked_s = self._driven_m > HOP_M or there, 0.0
        if not self._looking:
            return None
        heading = float(guide.path[-1 if left_m < 0.2 else 0, 2])  # A route may begin with a turn.
        if abs(heading) > 2 and heading * self._turned_rad > 0:
            heading -= math.copysign(2 * math.pi, heading)
        self._looked_s += dt_s * (abs(heading) < 0.3)
        self.aside = abs(heading) > 0.3
        if self._looked_s > 0.6 and (left_m > 0.3 or guide.path[-1, 0] < -0.1):
            self._looking, self.aside, self._driven_m, self._turned_rad = False, True, 0.0, 0.0
            return None
        return float(np.clip(2.4 * heading, -0.9, 0.9))


def _holding(speed_m_s: float, yaw_rate_rad_s: float) -> Array:
    """The waypoints of a steady twist."""
    ticks = np.arange(1, WAYPOINTS + 1)[:, None]
    return advance(np.zeros(3), ticks * np.array([speed_m_s, yaw_rate_rad_s]), WAYPOINT_PERIOD_S)
