"""Between the Driver and the rest of the robot."""

import importlib
import logging
import math
import threading
import time
from contextlib import suppress
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Path
from sensor_msgs.msg import Joy
from std_msgs.msg import Bool, String

from retrace.errors import RetraceError
from retrace.robot.config import RobotConfig
from retrace.robot.driver import Driver
from retrace_services.robot.ros.base import Base
from retrace_services.robot.ros.camera import CAMERA_WAIT_S, Camera
from retrace_services.robot.ros.node import EVENTS, LATCHED, with_header

STICK = 0.2  # Of an axis's travel. Less is a stick at rest.
HAZARDS = {1: "a bump", 2: "a cliff", 3: "a stalled wheel", 4: "a wheel off the floor"}  # Create 3.
log = logging.getLogger("retrace")


class Bridge:
    """The Driver's other topics: what stops it, what starts it, and what it tells."""

    def __init__(self, node: Any, config: RobotConfig, driver: Driver, base: Base) -> None:
        self._node, self._driver, self._base = node, driver, base
        self._axes: list[float] = []
        self._warned_s = -math.inf
        self._camera = Camera(node, config.camera, driver.see)
        # No one kind of subscriber is sure to hear a single message, a latched one and a lossy one.
        for qos in (10, LATCHED, EVENTS):
            node.create_subscription(
                Bool, "retrace/stop", self._on_stop, qos, event_callbacks=_quiet()
            )
        for qos in (10, EVENTS):
            node.create_subscription(
                Bool, "retrace/bump", self._on_bump, qos, event_callbacks=_quiet()
            )
        node.create_subscription(Joy, "joy", self._on_joy, EVENTS)
        node.create_subscription(String, "retrace/go", self._on_go, 1)
        with suppress(ImportError):
            hazards = importlib.import_module("irobot_create_msgs.msg").HazardDetectionVector
            node.create_subscription(hazards, "hazard_detection", self.on_hazards, EVENTS)
        self._path = node.create_publisher(Path, "retrace/path", 1)
        self._diagnostics = node.create_publisher(DiagnosticArray, "diagnostics", 10)
        node.create_timer(0.25, self._tell)

    def wait_for_camera(self, seconds: float = CAMERA_WAIT_S) -> None:
        """Before a run or a lesson, which need to know the lens."""
        self._camera.wait(seconds)
        self._driver.hfov_deg = self._driver.hfov_deg or self._camera.hfov_deg

    def warnings(self) -> list[str]:
        silent = time.monotonic() - self._driver.seen_s > 1
        camera = self._driver.camera_fault or self._camera.fault * silent
        return [text for text in (camera, self._base.fault, *self._driver.pauses) if text]

    def on_hazards(self, message: Any) -> None:
        for each in message.detections:
            if each.type in HAZARDS:
                self._driver.override(f"the base reported {HAZARDS[each.type]}")

    def _on_stop(self, message: Any) -> None:
        self._driver.pause("an outside stop signal holds it", message.data)

    def _on_bump(self, message: Any) -> None:
        if message.data:
            self._driver.override("the base reported a bump")

    def _on_joy(self, message: Any) -> None:
        # Triggers rest at one end of their travel, so beyond the first stick only a change counts.
        axes, before = list(message.axes), self._axes
        moved = any(abs(now - then) > STICK for now, then in zip(axes, before, strict=False))
        if moved or any(message.buttons) or any(abs(axis) > STICK for axis in axes[:2]):
            self._driver.override("someone took the joystick")
        if moved or len(before) != len(axes):
            self._axes = axes

    def _on_go(self, message: Any) -> None:
        stops = self._driver.stops

        def go() -> None:
            try:
                self.wait_for_camera(0)
                self._driver.go(self._driver.route_path(message.data), stops=stops)
            except RetraceError as error:
                log.warning("Cannot go: %s", error)

        threading.Thread(target=go, daemon=True).start()  # Loading must not hold up a stop.

    def _tell(self) -> None:
        status, warnings = self._driver.status, self.warnings()
        if warnings and status.active and time.monotonic() > self._warned_s + 5:
            self._warned_s = time.monotonic()
            log.warning("%s", "; ".join(warnings))
        values = {"state": status.state, "reason": status.reason, "route": status.route}
        values["provider"] = self._driver.model.provider
        path = with_header(self._node, Path())
        if status.active and (step := status.step):
            values |= {"confidence": str(step.confidence), "taught_frame": str(step.taught_frame)}
            for x_m, y_m, yaw_rad in step.waypoints.tolist():
                path.poses.append(stamped := PoseStamped(header=path.header))
                position, turn = stamped.pose.position, stamped.pose.orientation
                position.x, position.y = x_m, y_m
                turn.z, turn.w = math.sin(yaw_rad / 2), math.cos(yaw_rad / 2)
        self._path.publish(path)
        well = status.state in ("idle", "loading", "teaching", "following", "arrived")
        report = DiagnosticStatus(
            level=DiagnosticStatus.OK if well and not warnings else DiagnosticStatus.WARN,
            name="retrace",
            message="; ".join([status.state, *warnings]),
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )
        self._diagnostics.publish(with_header(self._node, DiagnosticArray(status=[report])))


def _quiet() -> Any:
    """No warnings of mismatched publishers, for subscriptions that mean to miss some."""
    try:
        module = importlib.import_module("rclpy.event_handler")
    except ImportError:
        module = importlib.import_module("rclpy.qos_event")  # Its name in Humble.
    return module.SubscriptionEventCallbacks(use_default_callbacks=False)
