"""The simulator as a ROS 2 robot, and what is done with it. test_ros.py runs this in a network
namespace: `python ros_robot.py STORY FOLDER`."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Twist, TwistStamped
from nav_msgs.msg import Path as PathMessage
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, Joy
from std_msgs.msg import Bool, String

import retrace
from drives import Drive
from retrace.geometry import advance
from retrace.routes.pictures import to_jpeg
from retrace.sim.scene import Camera
from retrace_services.robot.ros import Bridge
from retrace_services.robot.ros.node import BEST_EFFORT, LATCHED, ros_node

CAMERA = Camera(100, width_px=256, height_px=144)
FOCAL_PX = 128 / math.tan(math.radians(50))


class Robot:
    def __init__(self, node, topic, clock_offset_s):
        self.node, self.drive, self.offset_s = node, Drive.in_world(900_000), clock_offset_s
        self.pose, self.commands, self.told, self.paths = self.drive.poses[0], [], {}, []
        self.kind = CompressedImage if topic.endswith("compressed") else Image
        self.pictures = node.create_publisher(self.kind, topic, BEST_EFFORT)
        self.info = node.create_publisher(CameraInfo, "cam/camera_info", BEST_EFFORT)
        node.create_subscription(DiagnosticArray, "diagnostics", self.on_diagnostics, 10)
        node.create_subscription(PathMessage, "retrace/path", self.paths.append, 10)
        self.heard_s = 0

    def start_base(self, kind):
        def take(message):
            twist = getattr(message, "twist", message)
            self.commands.append((twist.linear.x, twist.angular.z))
            self.heard_s = time.monotonic()

        self.node.create_subscription(kind, "cmd_vel", take, 10)

    def on_diagnostics(self, message):
        (status,) = message.status
        self.told = {pair.key: pair.value for pair in status.values} | {"message": status.message}

    def tick(self):
        """An eighth of a second. Like a Create 3, it stops 0.5 s after its last command."""
        began_s = time.monotonic()
        if began_s < self.heard_s + 0.5:
            self.pose = advance(self.pose, np.array(self.commands[-1]), 0.125)
        assert not self.drive.body.touches(self.pose)
        rgb = self.drive.look(self.pose, CAMERA)
        if self.kind is Image:
            message = Image(height=144, width=256, encoding="bgr8", step=768)
            message.data.frombytes(rgb[..., ::-1].tobytes())
        else:
            message = CompressedImage(format="jpeg", data=to_jpeg(rgb))
        stamp = message.header.stamp
        stamp.sec, stamp.nanosec = divmod(time.time_ns() + self.offset_s * 10**9, 10**9)
        k = [FOCAL_PX, 0.0, 127.5, 0.0, FOCAL_PX, 71.5, 0.0, 0.0, 1.0]
        self.info.publish(CameraInfo(width=256, height=144, k=k, distortion_model="plumb_bob"))
        self.pictures.publish(message)
        time.sleep(max(0, began_s + 0.125 - time.monotonic()))

    def until(self, condition):
        deadline_s = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline_s, (self.told, self.commands[-3:])
            self.tick()

    def moving(self):
        return bool(self.commands) and self.commands[-1][0] > 0

    def falls_silent(self):
        self.until(lambda: time.monotonic() > self.heard_s + 1.5)
        assert self.commands[-3:] == [(0, 0)] * 3

    def finish(self, process):
        self.until(lambda: process.poll() is not None)
        return json.loads(process.stdout.read() or sys.exit(Path("errors").read_text()))


def start(*arguments):
    command = [sys.executable, "-m", "retrace_cli", *arguments, "--json"]
    with open("errors", "w") as errors:
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors)


def teach_and_repeat(node):
    robot = Robot(node, "cam/image_raw", clock_offset_s=-37)
    teaching = start("teach", "ros", "--topic", "/tb4/cam/image_raw", "--out", "hall.route")
    robot.until(lambda: "Recording" in Path("errors").read_text())
    for pose in robot.drive.poses[:36]:
        robot.pose = pose
        robot.tick()
        robot.tick()
    end = robot.pose
    teaching.send_signal(signal.SIGINT)
    assert abs(robot.finish(teaching)["hfov_deg"] - 100) < 1

    robot.pose = robot.drive.poses[0] + (0.05, -0.05, 0.15)
    robot.start_base(TwistStamped)
    flags = "--namespace", "tb4", "--camera", "cam/image_raw"
    repeating = start("repeat", "hall.route", *flags)
    ended = robot.finish(repeating)
    assert (ended["state"], repeating.returncode) == ("arrived", 0), ended
    assert math.dist(robot.pose[:2], end[:2]) < 0.3
    assert robot.commands[-3:] == [(0, 0)] * 3
    assert any(len(path.poses) == 5 and path.poses[4].pose.position.x > 0.2 for path in robot.paths)
    assert robot.finish(start("replay", "hall.route", ended["log"]))["same_commands"]

    checks = robot.finish(start("doctor", "--route", "hall.route", *flags))["checks"]
    checks = {check["name"]: check for check in checks}
    assert [checks[name]["ok"] for name in ("model", "lens", "topics")] == [True] * 3, checks
    assert (checks["clock"]["ok"], "+37.0" in checks["clock"]["detail"]) == (False, True), checks


def stops(node):
    robot = Robot(node, "cam/image_raw/compressed", clock_offset_s=0)
    frames = (robot.drive.look(pose, CAMERA) for pose in robot.drive.poses)
    retrace.teach(frames, 100).save("routes/hall.route")
    stop = node.create_publisher(Bool, "retrace/stop", LATCHED)
    go, joy, bump = (
        node.create_publisher(*each, 10)
        for each in ((String, "retrace/go"), (Joy, "joy"), (Bool, "retrace/bump"))
    )
    stop.publish(Bool(data=True))  # Before anything is there to hear it.
    daemon = start("robot", "--namespace", "/tb4", "--camera", "cam/image_raw/compressed")
    robot.until(
        lambda: (
            "nothing subscribes to /tb4/cmd_vel as TwistStamped" in robot.told.get("message", "")
        )
    )
    robot.start_base(Twist)  # The other type.
    robot.until(lambda: robot.told["message"] == "idle; an outside stop signal holds it")

    go.publish(String(data="hall"))
    robot.until(lambda: robot.told["state"] == "paused" and len(robot.commands) > 20)
    assert set(robot.commands) == {(0, 0)}
    stop.publish(Bool(data=False))
    robot.until(robot.moving)

    at_rest = [0.0, 0.0, 1.0]  # With a trigger.
    joy.publish(Joy(axes=at_rest, buttons=[0]))
    count = len(robot.commands)
    robot.until(lambda: len(robot.commands) > count + 20 and robot.moving())
    for publisher, message, reason in (
        (joy, Joy(axes=at_rest, buttons=[1]), "someone took the joystick"),
        (bump, Bool(data=True), "the base reported a bump"),
    ):
        publisher.publish(message)
        robot.falls_silent()
        assert (robot.told["state"], robot.told["reason"]) == ("stopped", reason)
        go.publish(String(data="hall"))
        robot.until(robot.moving)

    daemon.terminate()
    assert robot.finish(daemon) == {"state": "stopped", "reason": "the program ended"}
    robot.falls_silent()

    # The Create 3's messages are not to be had, so this stands in for them.
    reasons = []
    bridge = SimpleNamespace(_driver=SimpleNamespace(override=reasons.append))
    Bridge.on_hazards(
        bridge, SimpleNamespace(detections=[SimpleNamespace(type=t) for t in (0, 1, 5)])
    )
    assert reasons == ["the base reported a bump"]


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    os.environ["RETRACE_HOME"] = sys.argv[2]
    with ros_node("tb4", "simulator") as simulator:
        globals()[sys.argv[1]](simulator)
