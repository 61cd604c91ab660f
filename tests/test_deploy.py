"""What can be checked of the deployment without a Docker engine or a cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from retrace.training.recipes import Recipe
from retrace_rpc.v1 import recipe_pb2

ROOT = Path(__file__).parents[1]


def run(*command, **variables):
    environment = os.environ | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"} | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_stubs_are_not_stale(tmp_path):
    run("scripts/stubs", tmp_path)
    ours, fresh = (
        {p.name: p.read_text() for p in f.glob("*.py*")}
        for f in (ROOT / "libs/retrace_rpc/v1", tmp_path)
    )
    assert ours == fresh, "run `./just stubs`"


def test_every_training_setting_travels():
    assert set(recipe_pb2.Recipe.DESCRIPTOR.fields_by_name) == set(Recipe.model_fields)


def test_dockerfiles_pass_hadolint(program):
    assert run(program("hadolint"), *ROOT.glob("deploy/Dockerfile.*")) == ""


def test_kubernetes_manifests_fit_the_schema():
    assert "passed for resource job" in run(
        "kubernetes-validate", "--strict", *ROOT.glob("deploy/kubernetes/*.yaml")
    )


@pytest.mark.parametrize(("profile", "count"), [("cpu", 8), ("gpu", 8), ("jetson", 2)])
def test_compose_profiles_mount_scenes_read_only_and_publish_no_port(profile, count, program):
    config = run(
        program("docker-compose"),
        "--profile",
        profile,
        "config",
        "--format",
        "json",
        RETRACE_SCENES="/my scenes",
    )
    services = json.loads(config)["services"].values()
    assert len(services) == count
    assert not any("ports" in service for service in services)
    mounts = [
        mount
        for service in services
        for mount in service["volumes"]
        if mount["source"] == "/my scenes"
    ]
    assert mounts
    assert all(mount["read_only"] for mount in mounts)


@pytest.mark.parametrize(
    ("alert", "series", "well", "ill"),
    [
        ("StalledRound", "retrace_dagger_idle_seconds", 20, 400),
        ("DeadWorker", 'up{job="rollout"}', 1, 0),
        ("StaleCamera", "retrace_policy_camera_silence_seconds", 0.25, 3),
    ],
)
def test_an_alert_fires_only_when_it_should(alert, series, well, ill, program, tmp_path):
    firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    case = {
        "interval": "1m",
        "input_series": [{"series": series, "values": f"{well} {well} {well} {ill} {ill} {ill}"}],
        "promql_expr_test": [
            {"expr": firing, "eval_time": "2m", "exp_samples": []},
            {"expr": firing, "eval_time": "5m", "exp_samples": [{"labels": "{}", "value": 1}]},
        ],
    }
    (tmp_path / "t.yml").write_text(
        json.dumps({"rule_files": [str(ROOT / "deploy/alerts.yml")], "tests": [case]})
    )
    assert "SUCCESS" in run(program("promtool"), "test", "rules", tmp_path / "t.yml")
