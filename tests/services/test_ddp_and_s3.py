"""One run with two DDP processes, and a real S3 server as the store."""

import json
import os
import random
import subprocess
import sys
import time

import fsspec
import pytest

from retrace.registry.store import Store
from retrace.training.recipes import load_recipe
from retrace_rpc.clients.trainer import ACTIVE, TrainerClient
from retrace_rpc.settings import Settings
from retrace_services.rollout import claim_slot
from retrace_services.stack.control import scratch_stack
from waiting import LOOPBACK, eventually, listening_hosts, processes_of

SETTINGS = {
    "rounds": 1,
    "episodes": 2,
    "epochs": 1,
    "batch": 16,
    "validation_routes": 0,
    "device": "cpu",
}


@pytest.fixture
def bucket(program, tmp_path, monkeypatch):
    port = random.randrange(2000, 7000, 10)
    flags = f"-ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.port={port} -master.port={port + 1}"
    flags += f" -volume.port={port + 2} -filer.port={port + 3} -master.volumeSizeLimitMB=64"
    flags += " -master.telemetry=false -s3.port.iceberg=0"
    for name, value in (
        ("ACCESS_KEY_ID", "test"),
        ("SECRET_ACCESS_KEY", "test"),
        ("DEFAULT_REGION", "us-east-1"),
    ):
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

    def ready():
        try:
            fsspec.filesystem("s3").makedirs("retrace", exist_ok=True)
            Store("s3://retrace/test").put("probe", b"")
        except Exception:  # It answers in several ways while it starts.
            return False
        return True

    command = [program("weed"), "server", f"-dir={tmp_path}", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(ready)
            yield "s3://retrace/test"
        finally:
            server.kill()


def remote_run(settings):
    trainer, hosts = TrainerClient(settings), set()
    trainer.start("run", load_recipe("smoke", **SETTINGS))
    while (run := trainer.runs()[0]).state in ACTIVE:
        hosts |= listening_hosts(processes_of(settings.home))
        time.sleep(0.2)
    assert run.model, run.reason
    assert hosts <= LOOPBACK
    return json.loads(run.log_json)["rounds"][0]


def test_two_ddp_processes_match_one(tmp_path):
    with scratch_stack(workers=1, gpus=2) as settings:
        two = remote_run(settings)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    subprocess.run(
        [sys.executable, "-m", "retrace_cli", "train", "smoke", "--out", tmp_path, *flags],
        check=True,
    )
    (one,) = json.loads((tmp_path / "run.json").read_text())["rounds"]
    assert two["samples"] == one["samples"]
    assert two["loss"] == pytest.approx(one["loss"], rel=0.005)


def test_a_run_works_with_its_store_in_s3(bucket):
    with scratch_stack(workers=1, store=bucket) as settings:
        assert remote_run(settings)["samples"] > 0
        assert not (settings.home / "store").exists()
    store = Store(bucket)
    assert [len(store.names(folder)) for folder in ("shards/run", "versions")] == [2, 2]


def test_workers_spread_over_the_gpus_for_egl_and_cuda_alike(tmp_path, monkeypatch):
    devices = []
    for _ in range(3):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
        monkeypatch.setenv("GLCONTEXT_DEVICE_INDEX", "0")
        slot = claim_slot(Settings(home=tmp_path, gpus=2))
        devices.append(
            (slot, os.environ["CUDA_VISIBLE_DEVICES"], os.environ["GLCONTEXT_DEVICE_INDEX"])
        )
    assert devices == [(0, "4", "4"), (1, "6", "6"), (2, "4", "4")]
