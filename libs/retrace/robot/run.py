"""One repeat of one route on a robot: the navigator, with every call to it logged."""

import math
import time
from pathlib import Path
from typing import Any

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.navigation.camera import is_noise, sampled
from retrace.navigation.model import Model
from retrace.navigation.navigator import COMMAND_TTL_S, Navigator, State, Step
from retrace.robot.drives import Drive, DriveLog
from retrace.routes import pictures
from retrace.routes.route import Route

LOGGED_WIDTH_PX = 480
HUNG_S = 0.75
GIVE_UP_S = 60.0  # After standing this long, setting off again would take people by surprise.


def logged_jpeg(rgb: Array) -> bytes:
    if is_noise(sampled(pictures.checked(rgb))):  # Shrunk, it would pass for a plain wall.
        raise RetraceError("the picture is noise")
    return pictures.to_jpeg(pictures.at_most(rgb, LOGGED_WIDTH_PX), 80)


class Run:
    def __init__(self, route: Route, name: str, model: Model, **options: Any) -> None:
        """`options` are the Navigator's."""
        self.route, self.name = route, name
        self._navigator = Navigator(route, model=model, **options)
        options["robot"] = self._navigator.robot
        self._drive = Drive(route=name, route_id=route.id, model=model.id, **options)
        self.step = Step(State.SEARCHING, None, 0.0, reason="waiting for a picture")
        self.ending: tuple[str, str] | None = None  # The final state, and its reason.
        self._active_s = self._step_s = math.inf

    def begin(self, folder: Path, budget_bytes: int) -> None:
        self.log = DriveLog(folder, self._drive, budget_bytes)

    def see(self, jpeg: bytes, captured_s: float, now_s: float) -> None:
        if (age_s := now_s - captured_s) >= COMMAND_TTL_S:
            self.miss(f"frames come over {COMMAND_TTL_S} s late", now_s, age_s)
            return
        if self.step.state is not State.NO_CAMERA and now_s - self._step_s > HUNG_S:
            # And the gate has stopped the robot.
            self.miss("the program was held up", captured_s, stage="computer")
        began_s, stage = time.perf_counter(), "computer"
        step = Step(State.LOST, None, 0.0, reason="the navigator failed")
        try:
            step, stage = self._navigator.step(pictures.decode(jpeg), captured_s), ""
        finally:
            self.log.step(step, jpeg, captured_s, age_s, time.perf_counter() - began_s, stage)
        self._take(step, now_s)

    def miss(self, reason: str, now_s: float, age_s: float = 0.0, stage: str = "camera") -> None:
        step = self._navigator.miss(reason)
        self.log.step(step, None, now_s, age_s, 0.0, stage)
        self._take(step, now_s)

    def _take(self, step: Step, now_s: float) -> None:
        self.step, self._step_s = step, now_s
        if not self.ending and (step.state is State.ARRIVED or now_s - self._active_s > GIVE_UP_S):
            self.ending = step.state.value, step.reason
        if self._active_s == math.inf or step.state in (State.FOLLOWING, State.SEARCHING):
            self._active_s = now_s
