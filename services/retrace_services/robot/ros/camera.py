"""The robot's camera, on an image topic or a USB device."""

import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from retrace.errors import RetraceError, StateError
from retrace.geometry import Array
from retrace.robot.config import RobotConfig
from retrace.routes.calibration import Calibration
from retrace.routes.frames import Frame, Recording
from retrace.routes.ros_messages import info_topic, to_rgb
from retrace.routes.usb import usb_frames
from retrace_services.robot.ros.node import BEST_EFFORT, ros_node

INFO_WAIT_S = 1.5  # After the first picture, for its camera_info.
CAMERA_WAIT_S = 10.0
log = logging.getLogger("retrace")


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
