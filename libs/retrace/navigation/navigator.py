"""The one loop: a picture and its time go in, and a velocity comes out."""

import enum
import math
import numbers
from dataclasses import dataclass, field, replace

import numpy as np

from retrace.errors import RetraceError
from retrace.files import PathLike
from retrace.geometry import Array, advance, compose
from retrace.navigation.camera import CameraCheck
from retrace.navigation.control import WAYPOINTS, RobotProfile, Twist, robot_profile
from retrace.navigation.goal import Goal
from retrace.navigation.localiser import Fix, Localising, Motion
from retrace.navigation.locating import localiser_on, read_route
from retrace.navigation.model import Model
from retrace.navigation.pilot import Pilot, Plan
from retrace.routes import pictures
from retrace.routes.recordings import FRAME_PERIOD_S
from retrace.routes.route import Route

COMMAND_TTL_S = 0.5  # From the capture of its picture.
MAX_TICK_S = 1.0  # After a longer gap the base has timed out, and stopped by itself.
CLOCK_RESET_S = 5.0  # A time this far back is a clock that was set, and not an old frame.
LONG_GAP_S = 3.0  # Between frames. It counts as blindness, though no one called `miss`.
INTERRUPTED_S = 0.6  # Blind for longer, it finds its place again before it moves.
WAIT_BEFORE_SEARCH_S = 1.0
DWELL_S = 1.0  # In all, on glimpses of the route. Any longer, and a look-alike would win trust.
SEARCH_YAW_RATE_RAD_S = 0.6


class State(str, enum.Enum):
    FOLLOWING = "following"
    SEARCHING = "searching"  # Unsure: it stands, and then turns on the spot to find the route.
    BLOCKED = "blocked"  # This and those below command zero.
    LOST = "lost"
    NO_CAMERA = "no_camera"
    ARRIVED = "arrived"  # Final. The others can recover.

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Step:
    state: State
    taught_frame: int | None  # Where it is, as an index into the taught recording.
    confidence: float  # From 0 to 1.
    speed_m_s: float = 0.0  # Positive is forward.
    yaw_rate_rad_s: float = 0.0  # Positive is left.
    # Five poses 0.25 s apart, (x_m forward, y_m left, yaw_rad). Zeros unless following.
    waypoints: Array = field(default_factory=lambda: np.zeros((WAYPOINTS, 3)), compare=False)
    # The next two metres of the route, as such poses. Empty unless it knows its place.
    path: Array = field(default_factory=lambda: np.zeros((0, 3)), compare=False)
    reason: str = field(default="", compare=False)  # Why it is not simply following.


class Navigator:
    """Repeats one route, once. It gets pictures and times, and nothing else."""

    def __init__(
        self,
        route: Route | Localising,
        hfov_deg: float | None = None,
        robot: PathLike | RobotProfile = "turtlebot4",
        *,
        model: PathLike | Model | None = None,
        start_frame: int | None = None,
        goal_frame: int | None = None,
        reverse: bool = False,
        open_loop: bool = False,
        progress: bool = False,
    ) -> None:
        """`hfov_deg` is the live camera's, by default the route's.

        `start_frame` (a hint) and `goal_frame` index the taught recording. With `reverse` it
        drives home to the taught start. In place of a route it takes a localiser that is already
        on one, such as a remote one. With `open_loop` nothing obeys its commands, as in a replay.
        """
        self.robot = robot_profile(robot)
        self._model = model if isinstance(model, Model) else Model.shared(model)
        self.model_id = self._model.id
        if isinstance(route, Route):
            read = read_route(route, self._model, hfov_deg, progress=progress)
            route = localiser_on(read, start_frame, goal_frame, reverse=reverse)
        if not isinstance(route, Localising):
            raise RetraceError("pass a Route, from retrace.teach(...) or retrace.Route.load(...)")
        self._localiser, self._open_loop = route, open_loop
        self._goal, self._search = Goal(route.length_m), _Search(self.robot)
        self._memory = self._model.initial_state(1)
        self._last = Step(State.SEARCHING, None, 0.0)
        self._time_s: float | None = None
        self._camera, self._pilot = CameraCheck(), Pilot(self.robot, reverse=route.reverse)
        self._moved, self._blind_s = np.zeros(3), 0.0  # Since the localiser's last picture.

    def step(self, rgb: Array, time_s: float) -> Step:
        """Take an RGB uint8 frame of any size, with the time at which it was captured."""
        pictures.checked(rgb)
        if not isinstance(time_s, numbers.Real) or not math.isfinite(time_s):
            raise RetraceError(f"time_s is {time_s!r}; pass the frame's capture time in seconds")
        if self._last.state is State.ARRIVED:
            return self._last
        dt_s = FRAME_PERIOD_S if self._time_s is None else float(time_s) - self._time_s
        if not -CLOCK_RESET_S < dt_s <= 0:
            self._time_s = float(time_s)
        if dt_s <= 0:
            return self.miss("the frame is no newer than the last")
        self._blind_s += dt_s * (self._last.state is State.NO_CAMERA or dt_s > LONG_GAP_S)
        dt_s = min(dt_s, MAX_TICK_S)
        if fault := self._camera.fault(rgb, self._hold_last_command(dt_s), dt_s):
            self._last = Step(State.NO_CAMERA, self._last.taught_frame, 0.0, reason=fault)
            return self._last
        aside = self._pilot.aside and not self._open_loop
        motion = Motion(self._moved, dt_s, aside, self._blind_s > INTERRUPTED_S)
        self._moved, self._blind_s = np.zeros(3), 0.0
        self._last = self._decide(self._localiser.update(rgb, motion), motion)
        return self._last

    def miss(self, reason: str = "a frame is missing") -> Step:
        """Call this in place of `step` when a frame is missing or old, or the robot was stopped."""
        if self._last.state is not State.ARRIVED:
            self._hold_last_command(FRAME_PERIOD_S)
            self._last = Step(State.NO_CAMERA, self._last.taught_frame, 0.0, reason=reason)
        return self._last

    def _hold_last_command(self, dt_s: float) -> Array:
        moved = advance(
            np.zeros(3), np.array([self._last.speed_m_s, self._last.yaw_rate_rad_s]), dt_s
        )
        self._moved = compose(self._moved, moved)
        return moved

    def _decide(self, fix: Fix, motion: Motion) -> Step:
        step, dt_s = Step(State.FOLLOWING, fix.taught_frame, fix.confidence), motion.dt_s
        if fix.sight is None:
            self._goal.lose_sight()
            self._memory = self._model.initial_state(1)
            self._pilot.lose_sight(motion.moved)
            if (yaw_rate := self._search.yaw_rate(dt_s, fix)) is None:
                return replace(step, state=State.LOST, reason="a whole turn showed nothing taught")
            step = replace(
                step, state=State.SEARCHING, reason="the picture does not match the route"
            )
            return self._commanding(step, (0.0, yaw_rate), dt_s) if yaw_rate else step

        self._goal.observe(fix.remaining_m, dt_s, seen=not self._pilot.aside)
        if self._goal.reached:
            return replace(step, state=State.ARRIVED, reason="it drove up to the goal")
        if not self._goal.ahead and not self._pilot.aside:
            reason = "it is past the goal, or at it without having driven there"
            return replace(step, state=State.LOST, reason=reason)
        batch, self._memory = self._model.steer(fix.sight, self._memory)
        plan = Plan(batch[0].astype(float))
        if fix.guide:
            step = replace(step, path=fix.guide.path)
            plan = self._pilot.plan(batch[0].astype(float), fix.guide, motion.moved, dt_s)
        if plan.waypoints is None:
            return replace(step, state=State.BLOCKED, reason=plan.reason)
        limit_m_s = math.inf if self._pilot.aside else self._goal.speed_limit_m_s
        twist = self._model.controller(plan.waypoints, self.robot, limit_m_s)
        self._search.note_driving(twist[0] * dt_s, twist[1])
        step = replace(step, waypoints=plan.waypoints, reason=plan.reason)
        return self._commanding(step, twist, dt_s)

    def _commanding(self, step: Step, twist: Twist, dt_s: float) -> Step:
        # A robot that is unsure does not roll to a halt.
        before = self._last.speed_m_s * (step.state is State.FOLLOWING), self._last.yaw_rate_rad_s
        speed, yaw_rate = self.robot.ramp(before, twist, min(dt_s, FRAME_PERIOD_S))
        return replace(step, speed_m_s=speed, yaw_rate_rad_s=yaw_rate)


class _Search:
    """Face the likeliest way for a moment, as the view may clear. Then turn once, and give up."""

    def __init__(self, robot: RobotProfile) -> None:
        self._yaw_rate = min(SEARCH_YAW_RATE_RAD_S, robot.max_yaw_rate_rad_s)
        self._waited_s = self._dwelt_s = self._turned_rad = 0.0
        self._turning = False

    def yaw_rate(self, dt_s: float, fix: Fix) -> float | None:
        self._turned_rad += self._turning * abs(self._yaw_rate) * dt_s
        if self._turned_rad >= 2 * math.pi:
            self._turning = False
            return None
        if fix.heading_rad and self._waited_s <= WAIT_BEFORE_SEARCH_S:
            self._yaw_rate = math.copysign(self._yaw_rate, fix.heading_rad)
        self._waited_s += dt_s
        self._turning = self._waited_s > WAIT_BEFORE_SEARCH_S
        # The route matches well only when squarely faced, which a sweep is past in two frames.
        if self._turning and fix.confidence > 0 and self._dwelt_s < DWELL_S:
            self._dwelt_s, self._turning = self._dwelt_s + dt_s, False
        facing = abs(self._yaw_rate) * min(max(3 * fix.heading_rad, -1.0), 1.0)
        return self._yaw_rate if self._turning else facing

    def note_driving(self, distance_m: float, yaw_rate_rad_s: float) -> None:
        """Only driving on earns another look round, so that glimpses cannot keep it spinning."""
        self._waited_s, self._dwelt_s, self._turning = 0.0, 0.0, False
        self._turned_rad = max(0.0, self._turned_rad - 2 * math.pi * distance_m / 0.5)
        self._yaw_rate = math.copysign(self._yaw_rate, yaw_rate_rad_s)
