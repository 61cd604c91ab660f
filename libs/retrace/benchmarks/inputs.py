"""Drives, routes and recordings, all from the run's seed."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore

from retrace.benchmarks.measure import Job
from retrace.evaluation.scenarios import Scenario
from retrace.evaluation.suite import ROBOT_HEIGHT_M, plan_jobs, taught_robot
from retrace.geometry import Array, compose
from retrace.routes import pictures
from retrace.routes.frames import FRAME_PERIOD_S
from retrace.routes.route import Route, teach
from retrace.routes.spool import Spool
from retrace.sim.body import Body
from retrace.sim.catalogue import open_scene
from retrace.sim.planner import Planner
from retrace.sim.scene import Camera, Lighting, Scene
from retrace.sim.seeds import MAX_SEED, world_seed
from retrace.sim.sensor import Sensor
from retrace.sim.teacher import Teacher

DRIVE_FRAMES = 100
LIVE_FRAMES = 40  # Short of the end of any route here, as a tick after arrival costs nothing.
BESIDE = np.array([0.03, 0.06, 0.04])
WORLDS_APART = 1001  # Between drives, which leaves each room to pass over worlds with no route.
CLIP_S, CLIP_HZ, BAG_HZ, CLIP_PX = 5, 30, 15, (1280, 720)


def drives(job: Job) -> dict[str, Any]:
    """Folders of 640x360 frames from four worlds. `live` repeats the start of the first.

    It is a little beside the route, in other light and with a sensor's noise, as a robot would be.
    """
    camera, worlds, rng = Camera(width_px=640, height_px=360), [], np.random.default_rng(job.seed)
    folders = [job.folder / str(index) for index in range(4)]
    for index, folder in enumerate(folders):
        world, scene, poses = open_drive(job.seed, index)
        with closing(scene):
            frames = (scene.render(pose, camera, Lighting()) for pose in poses[:DRIVE_FRAMES])
            _write_folder(folder, map(pictures.to_jpeg, frames))
            if index == 0:
                beside, later = compose(poses[:LIVE_FRAMES], BESIDE), Lighting().later(rng)
                frames = (Sensor().capture(scene.render(p, camera, later), rng) for p in beside)
                live = _write_folder(job.folder / "live", map(pictures.to_jpeg, frames))
        worlds.append(world)
    return {"world": worlds[0], "taught": folders[:3], "live": live, "elsewhere": folders[3]}


def route(job: Job, taught: list[Path], keyframes: int) -> Path:
    """The first drive once, so that it has one place on the route, and then the others in turn."""
    first, *others = map(teach, taught)
    entries, frames = [], 0
    for part in itertools.chain([first], itertools.cycle(others)):
        entries += [(frames + i, j) for i, j in zip(part.source_indices, part.jpegs, strict=True)]
        frames += part.frames
        if len(entries) >= keyframes:
            break
    indices, jpegs = zip(*entries[:keyframes], strict=True)
    Route(first.camera, indices[-1] + 1, indices, Spool(jpegs)).save(path := job.folder / "a.route")
    return path


def looped(job: Job, folder: Path, frames: int) -> Path:
    return _write_folder(job.folder / "frames", itertools.islice(_looped(folder), frames))


def clip(job: Job) -> dict[str, Path]:
    """A few seconds from a 720p camera, as JPEGs and as H.264. Recordings loop it."""
    (_, scene, poses), (width, height) = open_drive(job.seed, 0), CLIP_PX
    ticks, steps = np.arange(CLIP_S * CLIP_HZ) / CLIP_HZ / FRAME_PERIOD_S, np.arange(len(poses))
    poses[:, 2] = np.unwrap(poses[:, 2])
    between = np.column_stack([np.interp(ticks, steps, column) for column in poses.T])
    camera, jpegs, path = Camera(width_px=width, height_px=height), [], job.folder / "clip.mp4"
    with closing(scene), av.open(path, "w") as file:
        stream: Any = file.add_stream("libx264", CLIP_HZ, {"preset": "veryfast"})
        stream.width, stream.height = CLIP_PX
        for pose in between:
            jpegs.append(pictures.to_jpeg(rgb := scene.render(pose, camera, Lighting())))
            file.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        file.mux(stream.encode())
    return {"video": path, "jpegs": _write_folder(job.folder / "jpegs", iter(jpegs))}


def video(job: Job, clip: dict[str, Path], seconds: int) -> Path:
    with av.open(path := job.folder / "drive.mp4", "w") as file:
        for start_s in range(0, seconds, CLIP_S):
            with av.open(clip["video"]) as source:
                if not file.streams:
                    file.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.pts is not None and packet.dts is not None:
                        ticks = round(start_s / Fraction(packet.time_base or 1))
                        packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
                        packet.stream = file.streams.video[0]
                        file.mux(packet)
    return path


def bag(job: Job, clip: dict[str, Path], seconds: int) -> Path:
    store, kind = get_typestore(Stores.ROS2_HUMBLE), "sensor_msgs/msg/CompressedImage"
    types: Any = store.types
    with Writer(path := job.folder / "bag", version=9) as writer:
        topic = writer.add_connection("/camera/image/compressed", kind, typestore=store)
        for index, jpeg in enumerate(_sampled(clip, BAG_HZ, seconds)):
            time_ns = 10**9 + index * 10**9 // BAG_HZ
            stamp = types["builtin_interfaces/msg/Time"](*divmod(time_ns, 10**9))
            header = types["std_msgs/msg/Header"](stamp, "camera")
            message = types[kind](header, "jpeg", np.frombuffer(jpeg, np.uint8))
            writer.write(topic, time_ns, store.serialize_cdr(message, kind))
    return path


def folder(job: Job, clip: dict[str, Path], seconds: int) -> Path:
    return _write_folder(job.folder / "frames", _sampled(clip, 1 / FRAME_PERIOD_S, seconds))


def evaluation_seed(job: Job) -> int:
    """The run's seed, or the next whose first world has a route."""

    def has_route(seed: int) -> bool:
        (first,) = plan_jobs(routes=1, seed=seed)
        with closing(open_scene(first.scene)) as scene:
            return taught_robot(scene, first, 0) is not None

    return next(filter(has_route, (n % (MAX_SEED + 1) for n in itertools.count(job.seed))))


def open_drive(seed: int, index: int) -> tuple[int, Scene, Array]:
    """The first world with a route of 8 m, open, and the poses along that."""
    world, rng = world_seed("evaluation", seed, index * WORLDS_APART), np.random.default_rng(seed)
    world += seed % 6  # Or the first would always be of one kind.
    while True:
        floor = (scene := open_scene(world)).floor_map(ROBOT_HEIGHT_M)
        planner, body = Planner(floor, Scenario.clearance_m), Body(floor, 0.18)
        if (poses := Teacher((8.0, 25.0)).drive(planner, body, rng)) is not None:
            return world, scene, poses
        scene.close()
        world += 1


def _sampled(clip: dict[str, Path], rate_hz: float, seconds: int) -> Iterator[bytes]:
    every = round(CLIP_HZ / rate_hz)
    return itertools.islice(_looped(clip["jpegs"]), 0, round(seconds * rate_hz) * every, every)


def _looped(folder: Path) -> Iterator[bytes]:
    return itertools.cycle(map(Path.read_bytes, sorted(folder.iterdir())))


def _write_folder(folder: Path, jpegs: Iterator[bytes]) -> Path:
    folder.mkdir()
    for index, jpeg in enumerate(jpegs):
        (folder / f"{index:06d}.jpg").write_bytes(jpeg)
    return folder
