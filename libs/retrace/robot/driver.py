"""A robot, with or without ROS: frames come in, and safe velocities go out.

Two threads work for it. One runs the navigator. The other feeds the base from the gate, and never
waits on the first, so a navigator that hangs or dies stops the robot like any missing frame.
"""

import atexit
import collections
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from retrace.errors import RetraceError, StateError, describe
from retrace.files import PathLike, checked_name, default_home
from retrace.geometry import Array
from retrace.navigation.control import STILL, RobotProfile, Twist, robot_profile
from retrace.navigation.model import Model
from retrace.navigation.navigator import COMMAND_TTL_S, Step
from retrace.robot.clock import CameraClock
from retrace.robot.drives import list_drives
from retrace.robot.gate import BURST, PERIOD_S, Gate
from retrace.robot.lesson import Lesson
from retrace.robot.run import Run, logged_jpeg
from retrace.routes.frames import FRAME_PERIOD_S, Frame
from retrace.routes.route import Route
from retrace.signals import fatal, handled

MIN_TICK_S = 0.16  # Faster frames say little more, and would only fill the disk.
SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
log = logging.getLogger("retrace")


@dataclass(frozen=True)
class Status:
    state: str  # One of the Navigator's; or idle, loading, teaching, paused or stopped.
    reason: str = ""
    active: bool = False  # If not, nothing moves until the next `go`.
    route: str = ""
    step: Step | None = None
    log: Path | None = None


class Driver:
    """Use it in a `with` block. Every method may be called from any thread."""

    def __init__(
        self,
        send: Callable[[float, float], object],
        robot: PathLike | RobotProfile = "turtlebot4",
        hfov_deg: float | None = None,
        *,
        model: PathLike | None = None,
        home: PathLike | None = None,
        log_gb: float = 2.0,
    ) -> None:
        """`send(speed_m_s, yaw_rate_rad_s)` is called 20 times a second, and must not block."""
        self.robot, self.hfov_deg = robot_profile(robot), hfov_deg
        self.home = Path(home) if home else default_home()
        self.model = Model(model, engine_cache=self.home / "engines")
        self.model.warm_up()
        self.jpeg, self.seen_s = b"", -float("inf")  # The latest picture, and when it was taken.
        self.camera_fault, self.stops = "", 0
        self.run: Run | None = None  # The one under way, or else the last.
        self._send, self._log_bytes = send, int(log_gb * 1e9)
        self._gate, self._clock = Gate(self.robot), CameraClock()
        self._changed = threading.Condition()  # Guards all that follows, and the gate.
        self._status, self._closed = Status("idle"), False
        self._lesson: Lesson | None = None
        self._frame: tuple[Callable[[], Array], float] | None = None
        self._logging: list[Run] = []  # Only the worker writes logs, so it closes them too.
        self._pauses: dict[str, None] = {}
        self._sent: collections.deque[tuple[Twist, float]] = collections.deque(maxlen=1000)
        with suppress(IndexError):
            path, last = list_drives(self.home / "drives")[-1]
            self._status = Status("idle", f"last run: {last.state}, as {last.reason}", log=path)

    def __enter__(self) -> "Driver":
        self._exits = ExitStack()
        self._threads = [threading.Thread(target=t, daemon=True) for t in (self._pump, self._work)]
        for thread in self._threads:
            thread.start()
        atexit.register(self.__exit__)
        # Or they would skip the zeros.
        self._exits.enter_context(handled(fatal(*SIGNALS), lambda n, _: sys.exit(128 + n)))
        return self

    def __exit__(self, *_: object) -> None:
        atexit.unregister(self.__exit__)
        # A second Ctrl-C must not cut short the zeros, or the saving of a route.
        with self._exits, handled((*SIGNALS, signal.SIGINT), signal.SIG_IGN):
            self.stop("the program ended")
            with self._changed:
                self._closed = True
                self._changed.notify_all()
            for thread in self._threads:
                thread.join(2)

    @property
    def status(self) -> Status:
        with self._changed:
            return self._status

    @property
    def pauses(self) -> list[str]:
        return list(self._pauses.copy())

    def route_path(self, name: str) -> Path:
        return self.home / "routes" / f"{checked_name(name, 'route')}.route"

    def see(self, rgb: Array | Callable[[], Array], stamp_s: float = 0.0) -> None:
        """Hand over a frame, or a function that makes it. `stamp_s` is on the camera's clock."""
        picture = rgb if callable(rgb) else rgb.copy().view  # A camera may fill its buffer again.
        with self._changed:
            if (captured_s := self._clock.captured_s(stamp_s, time.monotonic())) is not None:
                self._frame = picture, captured_s
                self._changed.notify_all()

    def go(
        self, route: Route | PathLike, *, name: str = "", stops: int | None = None, **options: Any
    ) -> None:
        """Start a repeat. `options` are the Navigator's start_frame, goal_frame and reverse.

        Pass `stops` as it stood when the go was decided on, and a stop since then wins.
        """
        name = name if isinstance(route, Route) else Path(route).stem
        loading = self._begin(Status("loading", active=True, route=name), stops)
        try:
            route = route if isinstance(route, Route) else Route.load(route)
            run = Run(route, name, self.model, robot=self.robot, hfov_deg=self.hfov_deg, **options)
            run.begin(self.home / "drives", self._log_bytes)
        except BaseException as error:
            self._end(loading, "stopped", describe(error) if isinstance(error, Exception) else "")
            raise
        with self._changed:
            if self._status is loading:
                self.run = run
                self._logging.append(run)
                self._show(run)
                self._gate.open(time.monotonic())
                return
        run.log.close("stopped", "it was stopped while the route loaded")

    def record(self, name: str) -> None:
        """Teach a route of this name from the frames that come, until `stop`."""
        teaching = self._begin(Status("teaching", active=True, route=name))
        try:
            with self._changed:
                if self._status is teaching:
                    self._lesson = Lesson(self.route_path(name), self.hfov_deg)
                    self._gate.close()
        except RetraceError as error:
            self._end(teaching, "idle", str(error))
            raise

    def stop(self, reason: str = "it was told to stop") -> None:
        """End whatever is under way, and save a route being taught. Only a `go` moves it again."""
        with self._changed:
            lesson, self._lesson = self._lesson, None
            if lesson is None:
                if self._status.state != "teaching":
                    self.override(reason)
                self._gate.close()
                return
            teaching = self._status
        self._end(teaching, *lesson.finish())

    def override(self, reason: str) -> None:
        """A bump, or a hand on the joystick: it ends a repeat, but teaching goes on."""
        with self._changed:
            self.stops += 1
            if self._status.active and self._status.state != "teaching":
                if self.run and not self.run.ending:
                    self.run.ending = "stopped", reason
                self._end(self._status, "stopped", reason)

    def pause(self, reason: str, held: bool) -> None:
        """An outside stop signal. Once every reason is let go, it finds its place and drives on."""
        with self._changed:
            if held:
                self._pauses[reason] = None
                self._gate.halt(time.monotonic())
            else:
                self._pauses.pop(reason, None)

    def _begin(self, status: Status, stops: int | None = None) -> Status:
        with self._changed:
            if self._status.active or self._closed:
                raise StateError(f"the robot is {self._status.state}; stop it first")
            if stops not in (None, self.stops):
                raise StateError("the robot was stopped since; tell it to go again")
            # A camera's clock that was slewed would otherwise make every frame late, for good.
            self._status, self._clock = status, CameraClock()
        return status

    def _end(self, current: Status, state: str, reason: str) -> None:
        with self._changed:
            if self._status is current:
                self._status = replace(current, state=state, reason=reason, active=False)
                self._gate.close()
                self._changed.notify_all()

    def _show(self, run: Run) -> None:
        state = "paused" if self._pauses else run.step.state.value
        self._status = Status(state, run.step.reason, True, run.name, run.step, run.log.path)

    def _pump(self) -> None:
        last_ticks = BURST
        while last_ticks:
            with self._changed:
                now_s, last_ticks = time.monotonic(), last_ticks - self._closed
                twist = self._gate.output(now_s)
            if twist is not None:
                try:
                    self._send(*twist)
                    self._sent.append((twist, now_s))
                except Exception as error:  # It goes on trying, with zeros.
                    self.override(f"the base did not take a command ({describe(error)})")
            time.sleep(max(0.0, now_s + PERIOD_S - time.monotonic()))

    def _work(self) -> None:
        def ready() -> bool:
            return self._closed or (self._frame is not None and time.monotonic() >= due_s)

        due_s, closed = 0.0, False
        while not closed:
            with self._changed:
                self._changed.wait_for(ready, FRAME_PERIOD_S)
                frame, self._frame, closed = self._frame, None, self._closed
                ended = [run for run in self._logging if run.ending]
                self._logging = [run for run in self._logging if not run.ending]
                run = next(iter(self._logging), None)
            for over in ended:
                self._log_sent(over)
                over.log.close(*over.ending or ())
            if frame:
                due_s = time.monotonic() + MIN_TICK_S
            try:
                self._tick(run, frame)
            except Exception as error:
                log.exception("The navigator failed")
                self.override(f"the navigator failed ({describe(error)})")

    def _log_sent(self, run: Run) -> None:
        while self._sent:
            run.log.sent(*self._sent.popleft())

    def _tick(self, run: Run | None, frame: tuple[Callable[[], Array], float] | None) -> None:
        if frame:
            try:
                rgb = frame[0]()
                self.jpeg, self.seen_s, self.camera_fault = logged_jpeg(rgb), frame[1], ""
                if lesson := self._lesson:
                    lesson.see(Frame(rgb, frame[1]))
                    if lesson.failed:
                        self.stop()
            except RetraceError as error:
                frame, self.camera_fault = None, str(error)
        if run is None:
            self._sent.clear()
            return
        self._log_sent(run)
        now_s = time.monotonic()
        if pause := next(iter(self.pauses), None):
            run.miss(pause, now_s, stage="outside")
        elif frame:
            run.see(self.jpeg, frame[1], now_s)
        elif now_s - self.seen_s >= COMMAND_TTL_S:
            run.miss(self.camera_fault or "no frames come from the camera", now_s)
        else:
            return
        with self._changed:
            if self.run is run and self._status.active and self._status.step is not None:
                self._show(run)
                if run.ending:
                    self._end(self._status, *run.ending)
                twist = run.step.speed_m_s, run.step.yaw_rate_rad_s
                self._gate.submit(STILL if self._pauses else twist, self.seen_s, time.monotonic())
