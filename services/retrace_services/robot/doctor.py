"""Checks of this machine, the camera and the topics. Each failure names its fix."""

import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from retrace.errors import RetraceError
from retrace.files import default_home
from retrace.geometry import Array
from retrace.navigation.control import robot_profile
from retrace.navigation.model import Model
from retrace.navigation.navigator import COMMAND_TTL_S, Navigator
from retrace.robot.config import RobotConfig
from retrace.robot.gate import COMMAND_LIFE_S
from retrace.routes.pictures import resized
from retrace.routes.route import Route, teach
from retrace.sim.sites import Sources

MAX_TICK_S = 0.1
MIN_RATE_HZ, MIN_HFOV_DEG = 3.8, 60.0
WATCH_S, DISCOVERY_S = 2.0, 4.0
JETSON_FILE = "/etc/nv_tegra_release"
WIDEN = (
    "use a lens of 65 to 130 degrees. The stock TurtleBot 4 preview is a square crop: "
    "in turtlebot4_bringup's config/oakd_pro.yaml or oakd_lite.yaml set "
    "rgb.i_keep_preview_aspect_ratio to false, which gives the whole width; then teach again"
)


class Check(NamedTuple):
    name: str
    ok: bool | None  # None if it was skipped.
    detail: str
    fix: str = ""


def examine(config: RobotConfig, route: Route | None, *, needs_ros: bool) -> Iterator[Check]:
    robot_profile(config.robot)
    yield _rendering()
    yield from _model(config)
    try:
        from retrace_services.robot import ros
    except RetraceError as error:
        yield Check(
            "topics",
            False if needs_ros or os.path.exists(JETSON_FILE) else None,
            "ROS 2 is not set up, so the camera is not checked either",
            str(error),
        )
        return
    with ros.ros_node(config.namespace, "retrace_doctor") as node:
        yield from _camera(ros, node, config, route)
        yield _base(ros, node, config)


def examine_scenes(sources: Sources) -> Iterator[Check]:
    """Whether the simulator does in a user's scenes what training and evaluation count on."""
    from retrace.sim.contract import check_scene

    fix = "check --up, --scale and --floor, and compare with the other --simulator"
    for site in sources.sites():
        try:
            for name, ok, detail in check_scene(site):
                yield Check(name, ok, f"{site.name}: {detail}", fix)
        except RetraceError as error:
            yield Check("scene", False, f"{site.name} does not open", str(error))


def _rendering() -> Check:
    if not all(map(importlib.util.find_spec, ("moderngl", "scipy"))):
        return Check("rendering", None, "the simulator is not installed, and a robot needs none")
    from retrace.sim.catalogue import open_scene
    from retrace.sim.scene import Camera, Lighting

    try:
        with closing(open_scene(0)) as scene:
            drawn = scene.render(np.array([2.0, 2, 0.8]), Camera(), Lighting()).std() > 1
    except RetraceError as error:
        return Check("rendering", False, "EGL does not start", str(error))
    detail = "EGL draws a generated world" if drawn else "EGL draws nothing"
    return Check("rendering", bool(drawn), detail, "install Mesa, or mend the GPU's driver")


def _model(config: RobotConfig) -> Iterator[Check]:
    try:
        model = Model(config.model, engine_cache=default_home() / "engines")
        model.warm_up()
    except RetraceError as error:
        yield Check("model", False, f"{config.model} does not load", str(error))
        return
    yield Check("model", True, f"{config.model}, version {model.id}")
    gpu = "install the Jetson build of onnxruntime-gpu in place of onnxruntime; see docs/deploy.md"
    on_gpu = not model.provider.startswith("CPU")
    yield Check("provider", on_gpu or not os.path.exists(JETSON_FILE), model.provider, gpu)
    wall = resized(np.random.default_rng(0).integers(0, 256, (18, 96, 3), np.uint8), 1920, 360)
    frames = [wall[:, left : left + 640] for left in range(0, 600, 20)]
    navigator, times_s = Navigator(teach(frames), model=model), []
    for index, rgb in enumerate(frames[:20]):
        began_s = time.perf_counter()
        navigator.step(rgb, index / 4)
        times_s.append(time.perf_counter() - began_s)
    tick_s = statistics.median(times_s)
    fix = "stop other programs; on a Jetson, choose its highest power mode with nvpmodel"
    yield Check("tick", tick_s < MAX_TICK_S, f"{1000 * tick_s:.1f} ms", fix)


def _camera(ros: Any, node: Any, config: RobotConfig, route: Route | None) -> Iterator[Check]:
    seen: list[tuple[float, float]] = []
    latest: list[Callable[[], Array]] = []

    def see(picture: Callable[[], Array], stamp_s: float) -> None:
        seen.append((time.time(), stamp_s))
        latest[:] = [picture]

    camera = ros.Camera(node, config.camera, see)
    try:
        camera.wait(DISCOVERY_S + ros.INFO_WAIT_S)
        time.sleep(WATCH_S)
        height, width = latest[0]().shape[:2]
    except RetraceError as error:
        topics = ", ".join(ros.image_topics(node)) or "none"
        yield Check("camera", False, f"no usable picture; image topics: {topics}", str(error))
        return
    arrivals_s, stamps_s = np.array(seen[:]).T
    rate_hz = (len(arrivals_s) - 1) / max(np.ptp(arrivals_s), WATCH_S - 1 / MIN_RATE_HZ)
    fix = "raise the camera's rate to 4 Hz or more; over Wi-Fi, use a small or /compressed topic"
    yield Check(
        "camera", bool(rate_hz >= MIN_RATE_HZ), f"{width}x{height} at {rate_hz:.1f} Hz", fix
    )
    yield _clock(arrivals_s, stamps_s)
    yield lens_check(config.hfov or camera.hfov_deg, width / height, route)


def _clock(arrivals_s: Array, stamps_s: Array) -> Check:
    if not stamps_s.any():
        return Check("clock", False, "frames have no stamps", "make the camera's driver stamp them")
    delays_s = arrivals_s - stamps_s
    offset_s, jitter_s = float(delays_s.min()), float(np.ptp(delays_s))
    detail = f"frames arrive {offset_s:+.3f} s after their stamps, varying by {jitter_s:.3f} s"
    if jitter_s + np.diff(stamps_s).max(initial=0) + MAX_TICK_S > COMMAND_LIFE_S:
        return Check(
            "clock",
            False,
            detail,
            "the robot will stutter; use a cable, smaller pictures or a higher rate",
        )
    fix = (
        "the robot takes a constant offset for a difference between clocks, and drives. If it is a "
        "real delay it will weave: set both clocks by chrony, and check again to tell which"
    )
    return Check("clock", abs(offset_s) < COMMAND_TTL_S, detail, fix)


def lens_check(hfov_deg: float | None, aspect: float, route: Route | None) -> Check:
    taught_deg = route and route.camera.hfov_deg
    detail = f"{hfov_deg:.0f} degrees" if hfov_deg else "not stated"
    detail += f"; the route's is {taught_deg:.0f}" if taught_deg else ""
    if (hfov_deg or 0) < MIN_HFOV_DEG and (hfov_deg or aspect < 1.1):
        return Check("lens", False, f"too narrow: {detail}", WIDEN)
    if hfov_deg is None:
        return Check("lens", False, detail, "publish a calibrated camera_info, or give --hfov")
    # The wider of the two is cropped to the narrower, which works down to about a phone's lens.
    fits = not taught_deg or min(hfov_deg, taught_deg) >= min(MIN_HFOV_DEG, 0.9 * hfov_deg)
    return Check("lens", fits, detail, "teach the route again with this camera")


def _base(ros: Any, node: Any, config: RobotConfig) -> Check:
    topic = node.resolve_topic_name(config.cmd_vel)
    heard = {kind.__name__ for kind in ros.subscribed_twists(node, topic)}
    wanted = {"plain": {"Twist"}, "stamped": {"TwistStamped"}}.get(config.twist, heard)
    detail = f"{topic} takes {' and '.join(sorted(heard)) or 'nothing'}"
    fix = (
        "give --twist auto"
        if heard
        else "start the base; check --cmd-vel, --namespace, ROS_DOMAIN_ID and RMW_IMPLEMENTATION"
    )
    return Check("topics", bool(heard & wanted), detail, fix)
