"""Good and bad requests, to a stack with mutual TLS."""

import itertools
import math
import shutil
import threading
import time
import urllib.request
from contextlib import closing
from unittest.mock import Mock

import grpc
import numpy as np
import pytest
import redis
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import retrace
from retrace.errors import RetraceError, StateError, UnavailableError
from retrace.navigation.bundle import Bundle
from retrace.navigation.localiser import Motion
from retrace.sim.scene import Camera
from retrace_rpc import server, tasks, wire
from retrace_rpc.channels import is_healthy, open_channel
from retrace_rpc.clients.registry import RegistryClient
from retrace_rpc.clients.robot import PlacesClient, RemoteLocaliser, RemoteNavigator
from retrace_rpc.settings import METRICS_PORT, PORTS, Settings, split_address
from retrace_rpc.tls import make_certificates, read_certificates
from retrace_rpc.v1 import (
    places_pb2,
    policy_pb2,
    policy_pb2_grpc,
    registry_pb2,
    robot_pb2,
    rollout_pb2,
    trainer_pb2,
)
from retrace_services.stack import control as stacks
from retrace_services.stack.engines import Supervisor
from waiting import eventually

NAMES = dict(zip(PORTS, ("Registry", "Trainer", "Place", "Policy", "Rollout"), strict=True))
START = policy_pb2.DriveRequest(start={"journey": {"route": "hall"}})


@pytest.fixture(scope="module")
def stack_values(tmp_path_factory):
    make_certificates(folder := tmp_path_factory.mktemp("tls"), [])
    return {"workers": 1, "tls_dir": folder}


@pytest.fixture(scope="module", autouse=True)
def stored(stack, route):
    PlacesClient(stack).put("hall", route)


def code_of(stack, service, method, *messages):
    """Every kind of call looks alike on the wire."""
    with open_channel(stack, stack.address(service)) as channel:
        call = channel.stream_stream(f"/retrace.v1.{NAMES[service]}Service/{method}")
        data = (m if isinstance(m, bytes) else m.SerializeToString() for m in messages)
        try:
            list(call(data, timeout=60))
        except grpc.RpcError as error:
            return error.code()
    return StatusCode.OK


def frame(rgb, age_s=0.0):
    request = policy_pb2.DriveRequest()
    wire.fill_picture(request.frame.picture, rgb)
    request.frame.capture_time.FromNanoseconds(time.time_ns() - int(age_s * 1e9))
    return request


def upload(name, data=b""):
    return registry_pb2.UploadRequest(chunk={"name": name, "data": data})


@pytest.mark.parametrize("service", PORTS)
def test_every_service_has_reflection(service, stack):
    with open_channel(stack, stack.address(service)) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        name = f"retrace.v1.{NAMES[service]}Service"
        assert {name, "grpc.health.v1.Health"} <= set(database.get_services())
        assert database.FindFileContainingSymbol(name).service[0].method


BAD = {
    StatusCode.INVALID_ARGUMENT: [
        ("registry", "GetVersion", registry_pb2.GetVersionRequest(model="../runs")),
        ("registry", "Upload", upload("../escape")),
        ("registry", "Upload", upload("bundle.json", b"{")),
        ("registry", "Upload"),
        (
            "registry",
            "RecordScore",
            registry_pb2.RecordScoreRequest(model="a", score={"routes": 1, "spl": math.nan}),
        ),
        ("trainer", "StartRun", trainer_pb2.StartRunRequest(name="/tmp/x")),
        ("trainer", "StartRun", trainer_pb2.StartRunRequest(name="x", recipe={"rounds": 0})),
        ("trainer", "Evaluate", trainer_pb2.EvaluateRequest(model="a", trials=[{}])),
        ("places", "PutRoute", places_pb2.PutRouteRequest(name="../x", chunk=b"x")),
        ("places", "PutRoute", places_pb2.PutRouteRequest(name="hall", overwrite=True, chunk=b"x")),
        ("places", "Localise", places_pb2.LocaliseRequest(tick={})),
        ("policy", "Drive", policy_pb2.DriveRequest(frame={})),
        (
            "policy",
            "Drive",
            policy_pb2.DriveRequest(start={"journey": {"route": "hall", "hfov_deg": 0}}),
        ),
        (
            "policy",
            "Drive",
            START,
            policy_pb2.DriveRequest(
                frame={"picture": {"rgb": b"abc", "width_px": 9}, "capture_time": {}}
            ),
        ),
        (
            "rollout",
            "Reset",
            rollout_pb2.ResetRequest(trial={"scene_name": "/etc/a.glb", "indices": [0]}),
        ),
        ("rollout", "Step", rollout_pb2.StepRequest(twist={"speed_m_s": math.nan})),
    ],
    StatusCode.NOT_FOUND: [
        ("registry", "Download", registry_pb2.DownloadRequest(model="absent")),
        ("trainer", "WatchRun", trainer_pb2.WatchRunRequest(name="absent")),
        ("policy", "Drive", policy_pb2.DriveRequest(start={"journey": {"route": "absent"}})),
        ("rollout", "Step", rollout_pb2.StepRequest(robot="absent")),
    ],
    StatusCode.RESOURCE_EXHAUSTED: [
        ("registry", "Upload", *(upload(f"file{index}") for index in range(40))),
        ("trainer", "StartRun", bytes(33 * 2**20)),
        ("policy", "Drive", bytes(33 * 2**20)),
    ],
    # gRPC's own code for a message that does not parse.
    StatusCode.INTERNAL: [("rollout", "Step", b"\xff\xff"), ("places", "Localise", b"\xff\xff")],
    StatusCode.UNIMPLEMENTED: [("policy", "Fly", b"")],
}


@pytest.mark.parametrize(
    ("code", "call"),
    [pytest.param(code, call, id=f"{code.name}-{call[1]}") for code in BAD for call in BAD[code]],
)
def test_a_bad_request_gets_its_code_and_harms_nothing(code, call, stack, route):
    assert code_of(stack, *call) == code
    assert is_healthy(stack, stack.address(call[0]))
    assert PlacesClient(stack).get("hall") == route


def test_a_client_without_our_certificate_gets_nowhere(stack, tmp_path):
    make_certificates(tmp_path / "other", [])
    authority, (_, key, certificate) = (
        read_certificates(stack.tls_dir)[0],
        read_certificates(tmp_path / "other"),
    )
    address = stack.address("registry")
    for channel in (
        grpc.insecure_channel(address),
        grpc.secure_channel(address, grpc.ssl_channel_credentials(authority)),
        grpc.secure_channel(address, grpc.ssl_channel_credentials(authority, key, certificate)),
    ):
        with channel, pytest.raises(grpc.RpcError) as failure:
            channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=5)
        assert (
            failure.value.code() == StatusCode.UNAVAILABLE
        )  # The handshake fails, before any call.
    with pytest.raises(OSError):  # noqa: PT011
        urllib.request.urlopen(f"http://127.0.0.1:{stack.listen_port('registry') + METRICS_PORT}")
    with pytest.raises(redis.ConnectionError):
        redis.Redis(*split_address(stack.address("redis")), retry=None).ping()
    with pytest.raises(redis.AuthenticationError):
        tasks.connect(stack.model_copy(update={"redis_password": "wrong"})).ping()
    assert stack.password_file.stat().st_mode & 0o077 == 0
    assert is_healthy(stack, address)


def test_nothing_leaves_loopback_without_tls():
    for attempt in (Settings().require_tls_for, lambda host: open_channel(Settings(), f"{host}:1")):
        with pytest.raises(RetraceError, match="retrace certs"):
            attempt("0.0.0.0")


def test_the_services_give_the_same_steps_as_the_library(stack, route, drive):
    with closing(RemoteNavigator(stack, "hall", simulated=True, goal_frame=70)) as remote:
        steps = [remote.step(rgb, index / 4) for index, rgb in enumerate(drive.frames[:30])]
    assert steps == retrace.replay(route, drive.frames[:30], goal_frame=70)
    assert steps[-1].speed_m_s > 0


def test_large_frames_give_the_same_steps_though_they_are_sent_on_smaller(stack, route, drive):
    frames = [drive.look(pose, Camera(width_px=1280, height_px=720)) for pose in drive.poses[:8]]
    with closing(RemoteNavigator(stack, "hall", simulated=True)) as remote:
        steps = [remote.step(rgb, index / 4) for index, rgb in enumerate(frames)]
    assert steps == retrace.replay(route, frames)
    assert steps[-1].speed_m_s > 0


@pytest.mark.parametrize(("size", "sent"), [((720, 1280), (180, 320)), ((161, 1288), (161, 1288))])
def test_places_is_sent_no_more_pixels_than_it_uses(size, sent, stack, monkeypatch):
    shapes, fill = [], wire.fill_picture
    monkeypatch.setattr(
        wire, "fill_picture", lambda p, rgb: shapes.append(rgb.shape) or fill(p, rgb)
    )
    with closing(RemoteLocaliser(stack, robot_pb2.Journey(route="hall"))) as localiser:
        localiser.update(np.zeros((*size, 3), np.uint8), Motion(np.zeros(3), 0.25))
    assert shapes == [(*sent, 3)]


def test_commands_expire_and_an_old_frame_commands_zero(stack, drive):
    with closing(RemoteNavigator(stack, "hall")) as remote:
        for rgb in drive.frames[:4]:
            time.sleep(0.2)
            step = remote.step(rgb, captured_s := time.time())
        assert step.speed_m_s > 0
        assert remote.expire_time_s == pytest.approx(captured_s + 0.5, abs=1e-3)
        for offset_s in (-0.6, 60):
            step = remote.step(drive.frames[4], time.time() + offset_s)
            assert (step.state, step.speed_m_s, step.yaw_rate_rad_s) == ("no_camera", 0, 0)
            assert remote.expire_time_s <= time.time() + 0.5


def test_a_burst_of_frames_is_not_queued(stack, drive):
    stub = policy_pb2_grpc.PolicyServiceStub(open_channel(stack, stack.address("policy")))
    burst = [frame(drive.frames[0][::4, ::4], age_s=-index / 1000) for index in range(300)]
    responses = list(stub.Drive(itertools.chain([START], burst), timeout=60))
    assert 2 <= len(responses) < 300


def test_the_model_changes_only_between_runs(stack, drive, tmp_path):
    registry = RegistryClient(stack)
    first, second = (
        registry.push(folder).id for folder in ("default", Bundle().export(tmp_path / "b"))
    )
    registry.tag("robot", first)
    with closing(RemoteNavigator(stack, "hall", simulated=True, model="robot")) as remote:
        registry.tag("robot", second)
        assert [remote.step(drive.frames[i], i / 4) for i in range(3)][-1].speed_m_s > 0
        assert remote.model_id == first
        assert not (stack.home / "models" / second).exists()
    with closing(RemoteNavigator(stack, "hall", model="robot")) as remote:
        assert remote.model_id == second


def test_a_broken_upload_makes_no_version(stack, tmp_path):
    registry = RegistryClient(stack)
    folder = shutil.copytree(Bundle().folder, tmp_path / "b")
    (folder / "bundle.json").write_text((folder / "bundle.json").read_text() + "\n")
    requests = [upload(name, data) for name, data in Bundle(folder).files().items()]
    before = registry.versions()
    assert code_of(stack, "registry", "Upload", *requests[1:]) == StatusCode.INVALID_ARGUMENT
    assert (
        code_of(stack, "registry", "Upload", *requests, requests[0]) == StatusCode.INVALID_ARGUMENT
    )
    assert registry.versions() == before
    assert (
        Bundle(registry.pull(registry.push(folder).id, tmp_path / "c")).files()
        == Bundle(folder).files()
    )


def test_routes_and_models_by_command(stack, route, cli, refusal, tmp_path):
    route.save(tmp_path / "a")
    cli("routes", "push", tmp_path / "a", "kitchen")
    assert "--force" in refusal("routes", "push", tmp_path / "a", "kitchen")
    assert str(stack.home) not in refusal("routes", "push", tmp_path / "a", "kitchen")
    assert cli("routes", "list") == {"routes": ["hall", "kitchen"]}
    cli("routes", "pull", "kitchen", "--out", tmp_path / "b")
    assert retrace.Route.load(tmp_path / "b") == route
    cli("routes", "delete", "kitchen")
    assert "no route 'kitchen'" in refusal("routes", "delete", "kitchen")
    ids = [
        cli("models", "push", f)["versions"][0]["id"]
        for f in ("default", Bundle().export(tmp_path / "m"))
    ]
    for version in ids:
        cli("models", "tag", "stable", version)
    assert cli("models", "rollback", "stable")["versions"][0]["id"] == ids[0]


def test_a_task_that_keeps_failing_is_set_aside_with_its_reason(stack):
    queue = tasks.connect(stack)
    with pytest.raises(StateError, match="release 0"):
        list(tasks.run_batch(queue, [rollout_pb2.Task(release="0.0").SerializeToString()]))
    assert b"upgrade both" in queue.xrange(tasks.SET_ASIDE)[-1][1][b"reason"]
    assert (stack.home / "logs/rollout-0.log").read_text().count('"task failed"') == 3
    assert queue.xlen(tasks.TASKS) == 0


def test_a_batch_is_sent_again_if_redis_forgets_it(stack):
    queue = tasks.connect(stack)
    batch = tasks.run_batch(queue, [b"a", b"b"], lambda: next(rounds)(), stream="test")
    worker = tasks.Worker(queue, "test", bytes.upper, stream="test")
    stop = threading.Event()
    thread = threading.Thread(target=worker.run, args=[stop])
    rounds = itertools.chain(
        [lambda: True, lambda: queue.flushall() and not thread.start()],
        itertools.repeat(lambda: True),
    )
    try:
        assert sorted(batch) == [(0, b"A"), (1, b"B")]
    finally:
        stop.set()


def test_the_robot_needs_neither_redis_nor_the_cluster_but_stops_without_places(stack, drive):
    supervisor = Supervisor(stack).rpc
    for group in ("rollout", "trainer", "registry", "redis"):
        supervisor.stopProcessGroup(group)
    with closing(RemoteNavigator(stack, "hall", simulated=True)) as remote:
        assert [remote.step(drive.frames[i], i / 4) for i in range(3)][-1].speed_m_s > 0
        supervisor.stopProcess("places")
        with pytest.raises(UnavailableError, match="places"):
            remote.step(drive.frames[3], 0.75)
    eventually(lambda: '"stopped"' in (stack.home / "logs/trainer.log").read_text())


def test_up_starts_what_is_stopped_and_refuses_other_settings(stack):
    Supervisor(stack).rpc.stopProcess("policy")
    stacks.up(stack)
    assert all(service.healthy for service in stacks.status(stack))
    with pytest.raises(StateError, match="down"):
        stacks.up(stack.model_copy(update={"workers": 3}))


def test_a_refused_run_leaves_no_thread_behind(stack):
    before = threading.active_count()
    for journey in [{}] * 20 + [{"start_frame": -1}, {"backwards": True}]:
        with pytest.raises(RetraceError):
            RemoteNavigator(stack, "absent", **journey)
    eventually(lambda: threading.active_count() <= before + 2, 10)


@pytest.mark.parametrize(("only_first", "cancelled"), [(True, False), (False, True)])
def test_a_drive_may_fall_silent_but_an_upload_may_not(only_first, cancelled, monkeypatch):
    def slow_client():
        yield "first"
        time.sleep(0.6)
        yield "second"

    monkeypatch.setattr(server, "IDLE_S", 0.2)
    context = Mock()
    assert list(server._timed(slow_client(), context, only_first)) == ["first", "second"]
    assert context.cancel.called == cancelled
