"""ROS 2, through rclpy: Humble and Jazzy. It only carries messages; the Driver decides."""

import functools
import importlib
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from retrace.errors import RetraceError, StateError
from retrace.geometry import Array
from retrace.robot.config import RobotConfig
from retrace.robot.driver import Driver
from retrace.routes.calibration import Calibration
from retrace.routes.frames import Frame, Recording
from retrace.routes.ros_messages import info_topic, to_rgb
from retrace.routes.usb import usb_frames

try:
    import rclpy
    from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
    from geometry_msgs.msg import PoseStamped, Twist, TwistStamped
    from nav_msgs.msg import Path
    from rclpy.executors import SingleThreadedExecutor
    from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
    from rclpy.signals import SignalHandlerOptions
    from sensor_msgs.msg import CameraInfo, CompressedImage, Image, Joy
    from std_msgs.msg import Bool, String
except ImportError as error:
    raise RetraceError(
        f"ROS 2 is not set up here ({error}); run `source /opt/ros/$ROS_DISTRO/setup.bash` and use "
        "that ROS's Python, or drive the robot from Python with retrace.Driver"
    ) from None

INFO_WAIT_S = 1.5  # After the first picture, for its camera_info.
CAMERA_WAIT_S = 10.0
STICK = 0.2  # Of an axis's travel. Less is a stick at rest.
HAZARDS = {1: "a bump", 2: "a cliff", 3: "a stalled wheel", 4: "a wheel off the floor"}  # Create 3.
# A reliable subscriber gets nothing from a best-effort publisher, but this one hears both kinds.
BEST_EFFORT = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
EVENTS = QoSProfile(depth=20, reliability=ReliabilityPolicy.BEST_EFFORT)
LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
log = logging.getLogger("retrace")


@contextmanager
def ros_node(namespace: str = "", name: str = "retrace") -> Iterator[Any]:
    """A node that spins in its own thread. Signals stay ours, so zeros can be sent after one."""
    context = rclpy.Context()
    rclpy.init(args=[], context=context, signal_handler_options=SignalHandlerOptions.NO)
    node = rclpy.create_node(name, context=context, namespace=f"/{namespace.strip('/')}")
    executor, done = SingleThreadedExecutor(context=context), threading.Event()
    executor.add_node(node)

    def spin() -> None:
        while not done.is_set():
            try:
                executor.spin_once(0.1)
            except Exception:  # One bad message must not deafen it to the stop topic.
                log.exception("A ROS callback failed")

    (thread := threading.Thread(target=spin, daemon=True)).start()
    try:
        yield node
    finally:
        done.set()
        thread.join(2)
        node.destroy_node()
        rclpy.shutdown(context=context)


class Base:
    """Velocities out. The wrong message type moves nothing, so it takes the subscriber's."""

    def __init__(self, node: Any, config: RobotConfig) -> None:
        self._node, self._choice, self._lock = node, config.twist, threading.Lock()
        self.topic = node.resolve_topic_name(config.cmd_vel)
        self._publisher: Any = None
        self._match()
        node.create_timer(0.5, self._match)

    @property
    def fault(self) -> str:
        with self._lock:
            if self._publisher.get_subscription_count():
                return ""
            return f"nothing subscribes to {self.topic} as {self._publisher.msg_type.__name__}"

    def send(self, speed_m_s: float, yaw_rate_rad_s: float) -> None:
        message = twist = Twist()
        twist.linear.x, twist.angular.z = speed_m_s, yaw_rate_rad_s
        with self._lock:
            if self._publisher.msg_type is TwistStamped:
                message = _stamped(self._node, TwistStamped(twist=twist))
            self._publisher.publish(message)

    def _match(self) -> None:
        heard = subscribed_twists(self._node, self.topic) if self._choice == "auto" else set()
        if self._publisher and (not heard or self._publisher.msg_type in heard):
            return
        usual = "plain" if os.environ.get("ROS_DISTRO") == "humble" else "stamped"
        plain = (usual if self._choice == "auto" else self._choice) == "plain"
        kind = next(iter(heard), Twist if plain else TwistStamped)
        with self._lock:
            if self._publisher:
                self._node.destroy_publisher(self._publisher)
            self._publisher = self._node.create_publisher(kind, self.topic, 1)


def subscribed_twists(node: Any, topic: str) -> set[Any]:
    names = {each.topic_type for each in node.get_subscriptions_info_by_topic(topic)}
    return {kind for kind in (Twist, TwistStamped) if f"geometry_msgs/msg/{kind.__name__}" in names}


class Camera:
    """Pictures in, from a topic or a USB device. None is passed on until the lens is settled."""

    def __init__(
        self, node: Any, source: str, see: Callable[[Callable[[], Array], float], object]
    ) -> None:
        self.ready = threading.Event()
        self.hfov_deg: float | None = None
        self._see, self._first_s = see, math.inf
        self._info: Any = None
        self._calibration: Calibration | None = None
        if source.startswith("/dev/"):
            self.name = source
            self.fault = f"no pictures come from {source}"
            threading.Thread(target=self._read_usb, daemon=True).start()
            return
        self.name = node.resolve_topic_name(source)
        self.fault = (
            f"no pictures come on {self.name}; check --camera, --namespace and ROS_DOMAIN_ID, "
            "and undock a TurtleBot 4"
        )
        kind = CompressedImage if self.name.endswith("/compressed") else Image
        node.create_subscription(CameraInfo, info_topic(self.name), self._on_info, BEST_EFFORT)
        node.create_subscription(kind, self.name, self._on_image, BEST_EFFORT)

    def wait(self, seconds: float = CAMERA_WAIT_S) -> None:
        if not self.ready.wait(seconds):
            raise StateError(self.fault)

    def _on_info(self, info: Any) -> None:
        self._info = info

    def _on_image(self, message: Any) -> None:
        if not self.ready.is_set():
            self._first_s = min(self._first_s, time.monotonic())
            if self._info is None and time.monotonic() < self._first_s + INFO_WAIT_S:
                return
            self._settle_lens(message)
        stamp = message.header.stamp
        self._see(functools.partial(self._picture, message), stamp.sec + stamp.nanosec / 1e9)
        self.ready.set()

    def _settle_lens(self, message: Any) -> None:
        try:
            if self._info and (found := Calibration.of(self._info, rectified="rect" in self.name)):
                found.undistort(to_rgb(message))  # Which refuses a picture of another shape.
                self._calibration, self.hfov_deg = found, found.hfov_deg
        except RetraceError as error:
            log.warning("Ignoring camera_info: %s", error)

    def _picture(self, message: Any) -> Array:
        rgb = to_rgb(message)
        return self._calibration.undistort(rgb) if self._calibration else rgb

    def _read_usb(self) -> None:
        while True:  # Vibration unplugs them, and they come back.
            try:
                for rgb, time_s in usb_frames(self.name):
                    self._see(rgb.view, time_s)
                    self.ready.set()
            except RetraceError as error:
                self.fault = str(error)
                time.sleep(1)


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
        path = _stamped(self._node, Path())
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
        self._diagnostics.publish(_stamped(self._node, DiagnosticArray(status=[report])))


@contextmanager
def live_recording(topic: str | None) -> Iterator[Recording]:
    """A topic's frames, for `retrace teach ros`. By default, the only image topic's."""
    shots: queue.Queue[tuple[Callable[[], Array], float]] = queue.Queue(30)

    def see(picture: Callable[[], Array], stamp_s: float) -> None:
        with suppress(queue.Full):
            shots.put_nowait((picture, stamp_s or time.time()))

    def frames() -> Iterator[Frame]:
        with suppress(queue.Empty):
            while True:
                picture, stamp_s = shots.get(timeout=5)
                yield Frame(picture(), stamp_s)
        raise RetraceError(f"pictures stopped coming on {camera.name}")

    with ros_node(name="retrace_teach") as node:
        if topic is None:
            time.sleep(2)  # For discovery.
            if len(topics := image_topics(node)) != 1:
                listed = ", ".join(topics) or "none; check ROS_DOMAIN_ID"
                raise RetraceError(f"give --topic; the image topics are: {listed}")
            topic = topics[0]
        camera = Camera(node, RobotConfig(camera=topic).camera, see)
        camera.wait()
        yield Recording(frames(), camera.hfov_deg)


def image_topics(node: Any) -> list[str]:
    kinds = {"sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"}
    topics = node.get_topic_names_and_types()
    return [name for name, types in topics if kinds & set(types) and node.count_publishers(name)]


def _stamped(node: Any, message: Any) -> Any:
    message.header.stamp, message.header.frame_id = node.get_clock().now().to_msg(), "base_link"
    return message


def _quiet() -> Any:
    """No warnings of mismatched publishers, for subscriptions that mean to miss some."""
    try:
        module = importlib.import_module("rclpy.event_handler")
    except ImportError:
        module = importlib.import_module("rclpy.qos_event")  # Its name in Humble.
    return module.SubscriptionEventCallbacks(use_default_callbacks=False)
