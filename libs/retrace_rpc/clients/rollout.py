"""A worker's simulator as a stand-in robot, and a whole repeat through the services."""

import secrets
from contextlib import closing, suppress

from retrace.errors import RetraceError
from retrace.evaluation.suite import Job, Result
from retrace.evaluation.trial import Errand, run_trial
from retrace.geometry import Array
from retrace.routes.route import Route
from retrace.sim.catalogue import scene_name
from retrace_rpc import wire, wire_trials
from retrace_rpc.channels import TRANSFER_S, open_channel
from retrace_rpc.clients.robot import PlacesClient, RemoteNavigator
from retrace_rpc.settings import Settings
from retrace_rpc.status import translated
from retrace_rpc.v1 import robot_pb2, rollout_pb2, rollout_pb2_grpc


class RemoteRobot:
    @translated("rollout")
    def __init__(self, settings: Settings, job: Job) -> None:
        self._stub = rollout_pb2_grpc.RolloutServiceStub(
            open_channel(settings, settings.address("rollout"))
        )
        request = rollout_pb2.ResetRequest(trial=wire_trials.pack_job(job))
        reply = self._stub.Reset(request, timeout=TRANSFER_S)
        self._name, self.route = reply.robot, Route.load(reply.route)
        self.taught_poses, self.plan = (
            wire.unpack_poses(reply.taught),
            wire_trials.unpack_plan(reply.plan),
        )
        self.errand = Errand(0, len(self.taught_poses) - 1)
        self._observe(reply.observation)

    def look(self) -> Array:
        return self._rgb

    @translated("rollout")
    def move(self, twist: Array) -> bool:
        command = robot_pb2.Twist(speed_m_s=twist[0], yaw_rate_rad_s=twist[1])
        reply = self._stub.Step(
            rollout_pb2.StepRequest(robot=self._name, twist=command), timeout=TRANSFER_S
        )
        self._observe(reply.observation)
        return reply.collided

    def _observe(self, observation: rollout_pb2.Observation) -> None:
        self._rgb = wire.unpack_picture(observation.picture)
        self.pose = wire.unpack_poses([observation.world_from_base])[0]


def repeat_through_services(settings: Settings, job: Job, model: str = "") -> list[Result]:
    """Teach on a worker, store the route in places, and drive it by the policy service."""
    robot = RemoteRobot(settings, job)
    places, name = PlacesClient(settings), f"simulated-{secrets.token_hex(6)}"
    places.put(name, robot.route)
    try:
        with closing(RemoteNavigator(settings, name, simulated=True, model=model)) as navigator:
            trial = run_trial(robot, navigator.step, job.rules)
    finally:
        with suppress(RetraceError):  # It must not hide the result, nor an earlier error.
            places.delete(name)
    return [Result(scene_name(job.scene), job.indices[0], trial, robot.plan)]
