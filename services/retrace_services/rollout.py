"""The rollout service: a queue worker, and a stand-in robot."""

import fcntl
import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from grpc import ServicerContext
from prometheus_client import Counter

from retrace.errors import LimitError, NotFoundError, RetraceError
from retrace.evaluation.robot import SimulatedRobot
from retrace.evaluation.suite import Job, plan_view, taught_robot
from retrace.files import make_folder
from retrace.sim.catalogue import open_scene
from retrace.workers import use_one_thread
from retrace_rpc import tasks, wire, wire_trials
from retrace_rpc.queued import TaskRunner
from retrace_rpc.server import serving
from retrace_rpc.settings import MAX_WORKERS, Settings
from retrace_rpc.v1 import rollout_pb2 as pb
from retrace_rpc.v1 import rollout_pb2_grpc

MAX_ROBOTS, MAX_TWIST = 4, 10.0
ROBOT_PRIORITY_S = 1.0
FRAMES = Counter("retrace_rollout_frames", "Rendered for queued tasks")


class RolloutService(rollout_pb2_grpc.RolloutServiceServicer):
    def __init__(self, scenes: Path | None) -> None:
        self._scenes = scenes
        self._simulator = ThreadPoolExecutor(1)  # A GL context belongs to one thread.
        self._robots: dict[str, SimulatedRobot] = {}
        self._driven_s = 0.0

    def Reset(self, request: pb.ResetRequest, context: ServicerContext) -> pb.ResetResponse:
        return self._simulator.submit(
            self._reset, wire_trials.unpack_job(request.trial, self._scenes)
        ).result()

    def Step(self, request: pb.StepRequest, context: ServicerContext) -> pb.StepResponse:
        twist = np.array([request.twist.speed_m_s, request.twist.yaw_rate_rad_s])
        if not (np.abs(twist) <= MAX_TWIST).all():
            raise RetraceError(
                f"the twist is {twist.tolist()}; keep each part within {MAX_TWIST:g}"
            )
        return self._simulator.submit(self._step, request.robot, twist).result()

    def work(self, runner: Callable[[bytes], bytes], body: bytes) -> bytes:
        return self._simulator.submit(runner, body).result()

    def is_driving(self) -> bool:
        """A queued task takes seconds, so none is taken while a robot is being driven."""
        return time.monotonic() - self._driven_s < ROBOT_PRIORITY_S

    def _reset(self, job: Job) -> pb.ResetResponse:
        scene, robot = open_scene(job.scene, job.scenario(job.indices[0]).world), None
        try:
            robot = taught_robot(scene, job, job.indices[0])
        finally:
            if robot is None:
                scene.close()
        if robot is None:
            raise RetraceError("no route of 5 m or more fits; choose another seed or scene")
        if len(self._robots) == MAX_ROBOTS:
            self._robots.pop(next(iter(self._robots))).scene.close()
        self._robots[name := secrets.token_hex(8)] = robot
        return pb.ResetResponse(
            robot=name,
            route=robot.route.to_bytes(),
            taught=wire.pack_poses(robot.taught_poses),
            plan=wire_trials.pack_plan(plan_view(robot.body.floor, robot.taught_poses)),
            observation=self._observe(robot),
        )

    def _step(self, name: str, twist: np.ndarray) -> pb.StepResponse:
        if name not in self._robots:
            raise NotFoundError("this worker has no such robot; call Reset again")
        collided = self._robots[name].move(twist)
        return pb.StepResponse(observation=self._observe(self._robots[name]), collided=collided)

    def _observe(self, robot: SimulatedRobot) -> pb.Observation:
        self._driven_s = time.monotonic()
        observation = pb.Observation(world_from_base=wire.pack_poses(robot.pose[None])[0])
        wire.fill_picture(observation.picture, robot.look())
        return observation


def claim_slot(settings: Settings) -> int:
    """Take the lowest free number on this machine, for life. It picks the port and the GPU.

    Workers are started alike, by Compose as by the supervisor, and a lock dies with its process.
    """
    make_folder(settings.home / "slots")
    for slot in range(MAX_WORKERS):
        lock = os.open(settings.home / "slots" / str(slot), os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            continue
        os.ftruncate(lock, 0)
        os.write(lock, b"%d" % os.getpid())  # For `retrace status`.
        if settings.gpus:
            gpu = slot % settings.gpus
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            device = visible[gpu] if visible[0] and gpu < len(visible) else str(gpu)
            os.environ["CUDA_VISIBLE_DEVICES"] = device
            os.environ["GLCONTEXT_DEVICE_INDEX"] = device if device.isdecimal() else str(gpu)
        return slot
    raise LimitError(f"this machine already runs {MAX_WORKERS} workers")


def serve(settings: Settings) -> None:
    slot, service = claim_slot(settings), RolloutService(settings.scenes)
    use_one_thread()
    work = partial(service.work, TaskRunner(settings, FRAMES.inc))
    worker = tasks.Worker(tasks.connect(settings), f"{socket.gethostname()}-{slot}", work)
    register = partial(rollout_pb2_grpc.add_RolloutServiceServicer_to_server, service)
    with serving(
        settings, settings.listen_port("rollout", slot), "retrace.v1.RolloutService", register
    ) as stop:
        worker.run(stop, service.is_driving)
