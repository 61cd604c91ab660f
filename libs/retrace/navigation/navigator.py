"""The one loop: a picture and its time go in, and a velocity comes out."""

import enum
import math
import numbers
from dataclasses import dataclass, field, replace

import numpy as np

from retrace.errors import RetraceError
from retrace.files import PathLike
from retrace.geometry import ARC_M_PER_RAD, Array
from retrace.navigation.control import WAYPOINTS, RobotProfile, follow, robot_profile
from retrace.navigation.goal import Goal
from retrace.navigation.localiser import Fix, Localiser, Localising
from retrace.navigation.model import Model
from retrace.navigation.survey import Survey
from retrace.routes import pictures
from retrace.routes.recordings import FRAME_PERIOD_S
from retrace.routes.route import Route

MAX_TICK_S = 1.0  # After a longer gap the base has timed out, and stopped by itself.
CLOCK_RESET_S = 5.0  # A time this far back is a clock that was set, and not an old frame.
WAIT_BEFORE_SEARCH_S = 0.75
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


class Navigator:
    """Repeats one route, once. It gets pictures and times, and nothing else."""

    def __init__(
        self,
        route: Route | Localising,
        hfov_deg: float | None = None,
        robot: str | RobotProfile = "turtlebot4",
        *,
        model: PathLike | Model | None = None,
        start_frame: int | None = None,
        goal_frame: int | None = None,
        progress: bool = False,
    ) -> None:
        """`hfov_deg` is the live camera's, by default the route's.

        `start_frame` (a hint) and `goal_frame` index the taught recording. In place of a route
        it takes a localiser that is already on one, such as a remote one.
        """
        self.robot = robot_profile(robot)
        self._model = model if isinstance(model, Model) else Model.shared(model)
        if isinstance(route, Route):
            survey = Survey(route, self._model, hfov_deg, progress=progress)
            route = Localiser(survey, start_frame, goal_frame)
        if not isinstance(route, Localising):
            raise RetraceError("pass a Route, from retrace.teach(...) or retrace.Route.load(...)")
        self._localiser = route
        self._goal, self._search = Goal(route.length_m), _Search(self.robot)
        self._memory = self._model.initial_state(1)
        self._last = Step(State.SEARCHING, None, 0.0)
        self._time_s: float | None = None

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
            return self.miss()
        dt_s = min(dt_s, MAX_TICK_S)
        if self._last.state is State.FOLLOWING:
            # A turn on the spot is the route's own; one on the move is mostly a correction.
            turning = ARC_M_PER_RAD * self._last.yaw_rate_rad_s
            moved_m = math.hypot(self._last.speed_m_s, 0.7 * turning) * dt_s
        else:
            moved_m = 0.0
        self._last = self._decide(self._localiser.update(rgb, moved_m, dt_s), dt_s)
        return self._last

    def miss(self) -> Step:
        """Call this in place of `step` when a frame is missing or too old to use."""
        if self._last.state is not State.ARRIVED:
            self._last = Step(State.NO_CAMERA, self._last.taught_frame, 0.0)
        return self._last

    def _decide(self, fix: Fix, dt_s: float) -> Step:
        step = Step(State.FOLLOWING, fix.taught_frame, fix.confidence)
        if fix.sight is None:
            self._goal.lose_sight()
            self._memory = self._model.initial_state(1)
            if fix.blind:
                return replace(step, state=State.NO_CAMERA)
            yaw_rate = self._search.yaw_rate(dt_s)
            if yaw_rate is None:
                return replace(step, state=State.LOST)
            return replace(step, state=State.SEARCHING, yaw_rate_rad_s=yaw_rate)

        self._goal.observe(fix.remaining_m, dt_s)
        if self._goal.reached or not self._goal.ahead:
            return replace(step, state=State.ARRIVED if self._goal.reached else State.LOST)
        batch, self._memory = self._model.steer(fix.sight, self._memory)
        waypoints = batch[0].astype(float)
        speed, yaw_rate = follow(waypoints, self.robot, self._goal.speed_limit_m_s)
        self._search.note_driving(speed * dt_s, yaw_rate)
        return replace(step, speed_m_s=speed, yaw_rate_rad_s=yaw_rate, waypoints=waypoints)


class _Search:
    """Stand for a moment, as the view may clear. Then turn round once, and then give up."""

    def __init__(self, robot: RobotProfile) -> None:
        self._yaw_rate = min(SEARCH_YAW_RATE_RAD_S, robot.max_yaw_rate_rad_s)
        self._waited_s = self._turned_rad = 0.0
        self._turning = False

    def yaw_rate(self, dt_s: float) -> float | None:
        self._waited_s += dt_s
        self._turned_rad += self._turning * abs(self._yaw_rate) * dt_s
        self._turning = self._waited_s > WAIT_BEFORE_SEARCH_S
        if self._turned_rad >= 2 * math.pi:
            self._turning = False
            return None
        return self._yaw_rate if self._turning else 0.0

    def note_driving(self, distance_m: float, yaw_rate_rad_s: float) -> None:
        """Only driving on earns another look round, so that glimpses cannot keep it spinning."""
        self._waited_s, self._turning = 0.0, False
        self._turned_rad = max(0.0, self._turned_rad - 2 * math.pi * distance_m / 0.5)
        self._yaw_rate = math.copysign(self._yaw_rate, yaw_rate_rad_s)
