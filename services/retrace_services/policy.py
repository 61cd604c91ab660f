"""The policy service: the Navigator, with the place service as its localiser."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial

import grpc
from grpc import ServicerContext
from prometheus_client import Counter, Histogram

from retrace.errors import RetraceError, StateError
from retrace.navigation.control import PROFILES
from retrace.navigation.navigator import COMMAND_TTL_S, Navigator
from retrace_rpc import wire
from retrace_rpc.clients.registry import robot_model
from retrace_rpc.clients.robot import RemoteLocaliser
from retrace_rpc.server import serving
from retrace_rpc.settings import Settings
from retrace_rpc.v1 import policy_pb2 as pb
from retrace_rpc.v1 import policy_pb2_grpc, robot_pb2
from retrace_services import gauges

_BUCKETS_S = (0.002, 0.003, 0.004, 0.006, 0.008, 0.012, 0.02, 0.05, 0.1, 0.25, 0.5)
TICK = Histogram(
    "retrace_policy_tick_seconds", "From taking a frame to its command", buckets=_BUCKETS_S
)
DROPPED = Counter("retrace_policy_dropped_frames", "Overtaken by a newer frame, or too old")


class PolicyService(policy_pb2_grpc.PolicyServiceServicer):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fresh_s: dict[ServicerContext, float] = {}  # By run.
        gauges.SILENCE.set_function(
            lambda: max((time.time() - s for s in self._fresh_s.copy().values()), default=0)
        )

    def Drive(
        self, requests: Iterator[pb.DriveRequest], context: ServicerContext
    ) -> Iterator[pb.DriveResponse]:
        first = next(requests, pb.DriveRequest())
        if not first.HasField("start"):
            raise RetraceError("the first message must be a start")
        journey, robot = first.start.journey, first.start.robot or "turtlebot4"
        if robot not in PROFILES:  # A client does not get to name a file of ours.
            raise RetraceError(f"unknown robot {robot!r}; choose from {', '.join(PROFILES)}")
        model = robot_model(self._settings, journey.model)
        journey.model = journey.model and model.id  # A tag could move before places reads it.
        with closing(RemoteLocaliser(self._settings, journey)) as localiser:
            if localiser.model_id != model.id:
                raise StateError(
                    "places and policy have different models; give both one RETRACE_MODEL"
                )
            navigator = Navigator(localiser, robot=robot, model=model)
            self._fresh_s[context] = time.time()
            try:
                yield pb.DriveResponse(model=model.id)
                for request in _newest(requests):
                    yield pb.DriveResponse(command=self._command(navigator, request.frame, context))
            finally:
                del self._fresh_s[context]

    @TICK.time()
    def _command(
        self, navigator: Navigator, frame: pb.Frame, run: ServicerContext
    ) -> robot_pb2.Command:
        if not frame.HasField("capture_time"):
            raise RetraceError("every message after the start must be a frame with a capture_time")
        rgb, now_s = wire.unpack_picture(frame.picture), time.time()
        captured_s = frame.capture_time.seconds + frame.capture_time.nanos / 1e9
        if abs(now_s - captured_s) < COMMAND_TTL_S:
            simulated_s = wire.optional(frame, "simulated_time_s")
            step = navigator.step(rgb, captured_s if simulated_s is None else simulated_s)
            self._fresh_s[run] = now_s
        else:
            step = navigator.miss()
            DROPPED.inc()
        gauges.observe(step, now_s - captured_s)
        command = robot_pb2.Command(decision=wire.pack_step(step))
        command.expire_time.FromNanoseconds(
            int(1e9 * (max(0, min(captured_s, now_s)) + COMMAND_TTL_S))
        )
        return command


def _newest(requests: Iterator[pb.DriveRequest]) -> Iterator[pb.DriveRequest]:
    """Read as fast as the client sends, and keep only the last: a queue would steer by the past."""
    changed, ended = threading.Condition(), False
    waiting: list[pb.DriveRequest] = []

    def read() -> None:
        nonlocal ended
        with suppress(grpc.RpcError):
            for request in requests:
                with changed:
                    DROPPED.inc(len(waiting))
                    waiting[:] = [request]
                    changed.notify()
        with changed:
            ended = True
            changed.notify()

    threading.Thread(target=read, daemon=True).start()
    while True:
        with changed:
            changed.wait_for(lambda: waiting or ended)
            if not waiting:
                return
            request = waiting.pop()
        yield request


def serve(settings: Settings) -> None:
    robot_model(settings, "")  # A bad model fails now, and not at the first run.
    register = partial(policy_pb2_grpc.add_PolicyServiceServicer_to_server, PolicyService(settings))
    with serving(
        settings, settings.listen_port("policy"), "retrace.v1.PolicyService", register
    ) as stop:
        stop.wait()
