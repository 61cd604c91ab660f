"""One run across the services with a kill of each part, and then what it left behind."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

from drives import TINY_FAINT
from houses import episode, house, write_episodes
from retrace.navigation.bundle import Bundle
from retrace.training.recipes import load_recipe
from retrace_rpc import tasks
from retrace_rpc.clients.trainer import TrainerClient
from retrace_services.stack import control as stacks
from waiting import LOOPBACK, eventually, listening_hosts, processes_of

FLAGS = "smoke --worlds 8 --episodes 2 --epochs 1 --batch 16 --json"


def train(out, *flags):
    command = [sys.executable, "-m", "retrace_cli", "train", *FLAGS.split(), "--out", out, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def query(stack, expression):
    url = f"{stacks.prometheus_url(stack)}/api/v1/query?{urlencode({'query': expression})}"
    with urllib.request.urlopen(url) as response:
        return [float(series["value"][1]) for series in json.load(response)["data"]["result"]]


@pytest.fixture(scope="module")
def stack_values(tmp_path_factory):
    return {"scenes": tmp_path_factory.mktemp("scenes")}


@pytest.fixture(scope="module")
def run(stack, tmp_path_factory):
    out, queue = tmp_path_factory.mktemp("remote"), tasks.connect(stack)
    pids = {service.name: service.pid for service in stacks.status(stack)}
    process = train(out, "--remote")
    for victim, shards in (("rollout", 1), ("trainer", 3), ("registry", 8), ("redis", 10)):
        eventually(lambda n=shards: len(list(stack.home.glob("runs/*/run/shards/*.shard"))) >= n)
        eventually(
            lambda: queue.xpending(tasks.TASKS, tasks.GROUP)["pending"] == 2
        )  # Both are at work.
        os.kill(pids[victim], signal.SIGKILL)
    result = json.loads(process.communicate(timeout=400)[0])
    eventually(lambda: all(service.healthy for service in stacks.status(stack)))
    return result


def test_a_queued_run_survives_kills_and_ends_as_a_local_one_does(run, stack, tmp_path):
    local = json.loads(train(tmp_path).communicate()[0])
    assert (run["rounds"], run["samples"]) == (2, local["samples"])
    assert Bundle(run["model"]).id == Bundle(local["model"]).id
    ours, theirs, stored = (
        sorted(shard.read_bytes() for shard in shards)
        for shards in (
            stack.home.glob("runs/*/run/shards/*.shard"),
            tmp_path.glob("shards/*.shard"),
            stack.home.glob("store/shards/*/*.shard"),
        )
    )
    assert len(set(ours)) == 16
    assert ours == theirs == stored


def test_the_registry_holds_each_round_with_its_recipe_parent_and_score(run, cli):
    first, second, last = cli("models", "list")["versions"]
    assert (last["id"], last["origin"]["recipe"]["worlds"]) == (Bundle(run["model"]).id, 8)
    assert [version["origin"]["parent"] for version in (second, last)] == [
        first["id"],
        second["id"],
    ]
    assert last["score"]["routes"] == 2
    assert "latest" in last["tags"]


def test_a_robot_repeats_a_route_through_the_services_and_every_panel_has_data(
    run, stack, cli, tmp_path
):
    assert cli("demo", "--remote", "--model", "latest", "--out", tmp_path)["routes"] == 1
    assert cli("demo", "--remote", "--out", tmp_path)["success"] == 1
    assert not [name for name in cli("routes", "list")["routes"] if name.startswith("simulated")]
    links = cli("status")["dashboards"]
    panels = [
        v[0]
        for link in links.values()
        for k, v in parse_qs(urlsplit(link).query).items()
        if "expr" in k
    ]
    assert len(panels) == 13
    for expression in panels:
        eventually(lambda e=expression: any(value == value for value in query(stack, e)), 20)
    assert query(stack, "retrace_dagger_round") == [2]
    assert query(stack, "retrace_dagger_samples") == [run["samples"]]
    assert query(stack, "retrace_dagger_idle_seconds") == [0]
    assert query(stack, "retrace_policy_camera_silence_seconds")
    for link in links.values():
        with urllib.request.urlopen(link) as page:
            assert urlsplit(page.url).query == urlsplit(link).query


def test_a_queued_evaluation_equals_a_local_one(run, cli, refusal, tmp_path):
    arguments = ("eval", "--routes", 2, "--seed", 4242, "--out", tmp_path)
    assert cli(*arguments, "--remote") == cli(*arguments)
    assert "RETRACE_SCENES" in refusal(*arguments, "--remote", "--scene", "absent.glb")
    assert "cannot name a scene" in refusal(*arguments, "--remote", "--scene", "../a.glb")


def test_a_run_is_cancelled_resumed_scored_and_deleted(run, stack, cli, monkeypatch):
    (stack.home / "runs/damaged").mkdir()
    (stack.home / "runs/damaged/record.json").write_text("{")
    trainer = TrainerClient(stack)
    trainer.start(
        "second", load_recipe("smoke", seed=1, rounds=1, episodes=1, epochs=1, validation_routes=0)
    )
    eventually(lambda: trainer.runs()[-1].state == 2)
    assert cli("runs", "cancel", "second")["runs"][0]["state"] == "cancelled"
    assert [each["state"] for each in cli("runs", "list")["runs"]] == ["succeeded", "cancelled"]
    cli("runs", "resume", "second")
    *_, ended = trainer.watch("second")
    assert ended.model == cli("models", "show", "latest")["versions"][0]["id"]

    monkeypatch.setattr("retrace_cli.stored.SCORED_ROUTES", 1)
    assert cli("models", "score", "latest")["versions"][0]["score"]["routes"] == 1
    assert len(list(stack.home.rglob("second"))) == 2
    cli("runs", "delete", "second")
    assert not list(stack.home.rglob("second"))


def test_faint_trains_on_queued_episodes_and_drives_through_the_services(
    run, stack, cli, refusal, tmp_path
):
    house(stack.scenes / "flats/a.glb")
    legs = [episode("flats/a.glb", (-3, 0, z), (3, 0, -1.5)) for z in (-1.5, 2)]
    write_episodes(stack.scenes / "train.json.gz", legs)
    flags = ["train", "paper", *TINY_FAINT, "--simulator", "builtin", "--remote", "--out"]
    trained = cli(*flags, tmp_path / "a", "--pointnav", "train.json.gz")
    assert trained["samples"] > 200
    demo = cli("demo", "--remote", "--model", trained["model"], "--out", tmp_path)
    assert demo["routes"] == 1
    for index, flag in enumerate(("--pointnav", "--scene", "--drives")):
        assert "cannot name a scene" in refusal(*flags, tmp_path / str(index), flag, tmp_path)


def test_all_is_on_loopback_and_down_leaves_nothing_running_and_loses_nothing(run, stack, cli):
    models = cli("models", "list")
    assert set() < listening_hosts(processes_of(stack.home)) <= LOOPBACK
    cli("down")
    eventually(lambda: not processes_of(stack.home), 10)
    stacks.up(stack, "supervisor")
    assert cli("models", "list") == models
    assert all(service["healthy"] and service["pid"] for service in cli("status")["services"])
    os.kill(int((stack.home / "supervisord.pid").read_text()), signal.SIGKILL)
    eventually(lambda: not processes_of(stack.home), 30)
