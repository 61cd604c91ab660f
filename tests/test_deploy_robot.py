"""`retrace deploy` and `retrace fetch`, through the real Docker SDK, against a mock engine."""

import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

import retrace
from mock_engine import TOKEN, MockEngine, SshServer, serving
from retrace.navigation.bundle import ENCODER_DIR_VARIABLE, Bundle, write_bundle
from retrace.robot.config import metrics_key
from retrace_cli.main import main
from retrace_rpc.settings import Settings
from retrace_services.deploy import container
from retrace_services.stack.configs import write_configs

KITCHEN = "/data/routes/kitchen.route"


@pytest.fixture
def engine(monkeypatch, tmp_path):
    monkeypatch.setenv("RETRACE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text('{"auths": {"example.test": {"auth": "YTpi"}}}')
    for name in ("ROS_DOMAIN_ID", "RMW_IMPLEMENTATION", "ROS_DISCOVERY_SERVER", "ROS_SUPER_CLIENT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(container, "POLL_S", 0.01)
    with serving(MockEngine()) as server:
        yield server


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Make a model of a few bytes. As with a trained one, its encoder is elsewhere."""
    manifest = Bundle().manifest
    encoder = manifest.encoder.model_copy(update={"sha256": hashlib.sha256(b"eyes").hexdigest()})
    (tmp_path / encoder.file).write_bytes(b"eyes")
    monkeypatch.setenv(ENCODER_DIR_VARIABLE, str(tmp_path))
    manifest = manifest.model_copy(update={"encoder": encoder})
    return lambda name: write_bundle(tmp_path / name, manifest, {"weights": name.encode()})


@pytest.fixture
def deploy(engine, model):
    """The start of a command line."""
    return "deploy", engine.url, "--model", model("first")


@pytest.fixture
def old(cli, deploy, engine):
    cli(*deploy)
    return engine.find("retrace")


@pytest.fixture
def kitchen(tmp_path, rng):
    frames = rng.integers(0, 256, (4, 9, 16, 3), np.uint8).repeat(10, 1).repeat(10, 2)
    retrace.teach(list(frames)).save(path := tmp_path / "taught" / "kitchen.route")
    return path


def crash(engine, new):
    new.status, new.restarts, new.log = "restarting", 1, b"no camera on /oakd\n"


def hang(engine, new):
    new.probes, new.log = [(22, "curl: (22) 503")], b"no camera on /oakd\n"


def interrupt(engine, new):
    hang(engine, new)
    os.kill(os.getpid(), signal.SIGTERM)


def fail_next_start(engine, fault):
    def start(new):
        engine.on_start = engine.start_well
        fault(engine, new)

    engine.on_start = start


def test_a_deploy_starts_the_robot_with_its_files_and_settings(
    cli, deploy, engine, kitchen, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROS_DOMAIN_ID", "7")
    monkeypatch.setenv("RMW_IMPLEMENTATION", "rmw_fastrtps_cpp")
    monkeypatch.setenv("ROS_DISCOVERY_SERVER", "127.0.0.1:11811")
    (wheel := tmp_path / "onnxruntime_gpu-1.23.0-cp310-cp310-linux_aarch64.whl").touch()
    result = cli(
        *(*deploy, "--route", kitchen.parent, "--camera", "/dev/video0", "--port", 8000),
        *("--rmw", "rmw_cyclonedds_cpp", "--discovery-server", "", "--env", "A=b=c"),
        *("--onnxruntime", wheel),
    )
    assert result["console"] == f"http://127.0.0.1:8000/#{TOKEN}"
    assert (result["provider"], result["routes"]) == ("TensorrtExecutionProvider", ["kitchen"])

    (build,) = engine.builds
    assert build["arguments"] == {"ONNXRUNTIME": f"./{wheel.name}"}
    assert {wheel.name, "pyproject.toml", "libs/retrace/shipped/bundle.json"} < set(build["files"])
    assert not [name for name in build["files"] if name.startswith((".venv", ".git", "tests"))]

    (robot,) = engine.containers
    assert (robot.name, robot.status) == ("retrace", "running")
    flags = ["--camera=/dev/video0", "--model=/home/retrace/model", "--listen=network"]
    assert robot.config["Cmd"] == ["robot", *flags, "--port=8000"]
    assert "http://127.0.0.1:8000/healthz" in robot.config["Healthcheck"]["Test"]
    assert set(robot.config["Env"]) == {
        *("ROS_DOMAIN_ID=7", "RMW_IMPLEMENTATION=rmw_cyclonedds_cpp", "A=b=c"),
        *("RETRACE_HOME=/data", "NVIDIA_VISIBLE_DEVICES=all"),
    }
    host = robot.config["HostConfig"]
    assert (host["Runtime"], host["NetworkMode"], host["IpcMode"]) == ("nvidia", "host", "host")
    assert [device["PathInContainer"] for device in host["Devices"]] == ["/dev/video0"]
    assert host["GroupAdd"] == ["44", "104"]

    assert engine.volume[KITCHEN] == kitchen.read_bytes()
    assert set(engine.owners.values()) == {10001}
    (arrived := tmp_path / "arrived").mkdir()
    for path, data in robot.files.items():
        (arrived / Path(path).relative_to("/home/retrace/model")).write_bytes(data)
    monkeypatch.delenv(ENCODER_DIR_VARIABLE)
    assert Bundle(arrived).read("encoder.safetensors") == b"eyes"


def test_a_profile_file_travels(cli, deploy, engine, tmp_path):
    (profile := tmp_path / "mine.toml").write_text(
        "radius_m = 0.2\nmax_speed_m_s = 0.1\nmax_yaw_rate_rad_s = 0.5\n"
    )
    cli(*deploy, "--robot", profile)
    (robot,) = engine.running()
    assert "--robot=/home/retrace/robot.toml" in robot.config["Cmd"]
    assert robot.files["/home/retrace/robot.toml"] == profile.read_bytes()
    assert not robot.config["HostConfig"].get("Devices")


def test_people_get_a_qr_code_and_the_fix_for_the_cpu(deploy, engine, capsys):
    engine.provider = "CPUExecutionProvider"
    assert main(list(map(str, deploy))) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("█", f":7605/#{TOKEN}", "--onnxruntime"))


def test_a_redeploy_keeps_the_robots_data_and_builds_while_it_runs(cli, deploy, engine, old):
    engine.volume |= {KITCHEN: b"taught there", "/data/drives/1.mcap": b"log"}
    before, during = dict(engine.volume), []
    engine.on_build = lambda: during.extend(engine.running())
    cli(*deploy)
    (new,) = engine.containers
    assert (during, engine.volume) == ([old], before)
    assert (new.name, new.status) == ("retrace", "running")
    assert new.image != old.image


@pytest.mark.parametrize(("fault", "code"), [(crash, 2), (hang, 2), (interrupt, 130)])
def test_a_bad_start_puts_everything_back(fault, code, engine, old, model, kitchen, capsys):
    engine.volume[KITCHEN] = b"taught there"
    fail_next_start(engine, fault)
    flags = [f"--model={model('second')}", f"--route={kitchen}", "--force", "--wait-s=0.2"]
    assert main(["deploy", engine.url, *flags]) == code
    said = capsys.readouterr().err
    assert "no camera on /oakd" in said
    assert "previous version is running" in said
    assert engine.containers == engine.running() == [old]
    assert old.files["/home/retrace/model/weights"] == b"first"
    assert engine.volume[KITCHEN] == b"taught there"


def test_a_missing_camera_is_named_and_a_stopped_robot_stays_so(refusal, deploy, engine, old):
    old.status = "exited"
    assert "/dev/video9" in refusal(*deploy, "--camera", "/dev/video9")
    assert (engine.containers, engine.running()) == ([old], [])


@pytest.mark.parametrize(
    ("ending", "said"),
    [([{"error": "no space", "errorDetail": {"message": "no space"}}], "no space"), ([], "short")],
)
def test_a_failed_build_changes_nothing(ending, said, refusal, deploy, engine, old):
    engine.on_build, engine.on_start = lambda: ending, None
    assert said in refusal(*deploy)
    assert engine.containers == engine.running() == [old]


def test_the_next_deploy_clears_up_after_a_lost_connection(refusal, deploy, engine, old):
    fail_next_start(engine, lambda engine, new: setattr(engine, "offline", True))
    assert "docker start retrace" in refusal(*deploy)
    engine.offline = False
    assert "previous version is running" in refusal(*deploy, "--camera", "/dev/video9")
    assert engine.containers == engine.running() == [old]


def test_a_route_taught_on_the_robot_is_replaced_only_by_force(
    cli, refusal, deploy, engine, old, kitchen
):
    engine.on_build = lambda: engine.volume.update({KITCHEN: b"taught during the build"})
    for _ in range(2):
        assert "kitchen.route" in refusal(*deploy, "--route", kitchen)
        assert engine.volume[KITCHEN] == b"taught during the build"
        assert engine.running() == [old]
    assert len(engine.builds) == 2  # The second refusal came before its build.
    engine.on_build = lambda: None
    cli(*deploy, "--route", kitchen, "--force")
    assert engine.volume[KITCHEN] == kitchen.read_bytes()
    cli(*deploy, "--route", kitchen)  # The same route again is no clash.


@pytest.mark.parametrize(
    ("info", "said"),
    [
        ({"Architecture": "x86_64"}, "not arm64"),
        ({"KernelVersion": "5.10.120-tegra"}, "JetPack 5"),
        ({"KernelVersion": "5.15.0-1034-raspi"}, "no JetPack"),
        ({"Runtimes": {"runc": {}}}, "nvidia-ctk"),
    ],
)
def test_the_wrong_machine_is_refused(info, said, refusal, deploy, engine):
    engine.info |= info
    assert said in refusal(*deploy)
    assert not engine.builds


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--domain-id=233", "0 to 232"),
        ("--rmw=rmw_zenoh_cpp", "rmw_cyclonedds_cpp"),
        ("--env=ROS", "NAME=VALUE"),
        ("--route=nowhere.route", "retrace teach"),
        ("--robot=tank", "turtlebot4"),
        ("--onnxruntime=nowhere.whl", "nowhere.whl"),
    ],
)
def test_bad_settings_are_refused_before_the_build(flag, said, refusal, deploy, engine):
    assert said in refusal(*deploy, flag)
    assert not engine.builds


@pytest.mark.parametrize(
    "host", ["", "ssh://-v", "a@-v", "a b", "a;b", "a\n", "a:0", "a:99999", "unix://", "tcp://a:1"]
)
def test_what_is_no_address_is_never_dialled(host, refusal, tmp_path, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    monkeypatch.setattr("retrace_services.deploy.engine.Engine.__init__", None)
    assert "[USER@]HOST[:PORT]" in refusal("fetch", host, "--out", tmp_path)


def test_fetch_copies_routes_and_logs_and_spares_local_files(cli, engine, old, tmp_path):
    fetch = "fetch", engine.url, "--out", (out := tmp_path / "deep" / "out")
    assert cli(*fetch)["copied"] == []
    engine.volume |= {KITCHEN: b"route", "/data/drives/1.mcap": b"log", "/data/engines/a": b"x"}
    link = tarfile.TarInfo("routes/link.route")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "config.json")
    names = ("../up.route", "routes/../../up.route", str(tmp_path / "up.route"))
    engine.strays = [link, *map(tarfile.TarInfo, names)]
    old.status = "exited"
    assert cli(*fetch)["copied"] == ["routes/kitchen.route", "drives/1.mcap"]
    assert {p.name for p in out.rglob("*")} == {"routes", "kitchen.route", "drives", "1.mcap"}
    assert not list(tmp_path.rglob("up.route"))

    (mine := out / "routes/kitchen.route").write_bytes(b"mine")
    result = cli(*fetch)
    assert (result["kept"], result["unchanged"]) == (["routes/kitchen.route"], ["drives/1.mcap"])
    assert mine.read_bytes() == b"mine"
    cli(*fetch, "--force")
    assert mine.read_bytes() == b"route"


def test_fetch_needs_a_deploy(refusal, engine, tmp_path):
    assert "retrace deploy" in refusal("fetch", engine.url, "--out", tmp_path)


def test_prometheus_scrapes_a_deployed_robot_with_its_key(cli, deploy, program, tmp_path):
    paths, scraped = [], threading.Event()

    class Console(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(200)
            self.end_headers()
            scraped.set()

        def log_message(self, *arguments):
            pass

    write_configs(Settings(home=(home := tmp_path / "home")), "supervisor")
    check = [program("promtool"), "check", "config", home / "prometheus.yml"]
    with serving(HTTPServer(("127.0.0.1", 0), Console)) as console:
        cli(*deploy, "--port", console.server_port)
        subprocess.run(check, check=True, capture_output=True)
        config = json.loads((home / "prometheus.yml").read_text())
        config["scrape_configs"] = config["scrape_configs"][-1:]  # No other job's ports are ours.
        (home / "robot.yml").write_text(json.dumps(config))
        flags = ["--config.file=robot.yml", "--web.listen-address=127.0.0.1:0"]
        command = [program("prometheus"), *flags, "--storage.tsdb.path=prometheus"]
        with subprocess.Popen(command, cwd=home, stderr=subprocess.DEVNULL) as prometheus:
            scraped.wait(60)
            prometheus.kill()
    assert paths[0] == f"/metrics?key={metrics_key(TOKEN)}"
    (target,) = (home / "robots").iterdir()
    assert TOKEN not in target.read_text()
    assert not cli(*deploy, "--listen", "loopback")["scraped"]
    assert not target.exists()


@pytest.fixture
def ssh(engine, program, tmp_path, monkeypatch):
    """The real client, with settings of its own in which `orin` is our server."""
    with serving(SshServer(engine)) as server:
        key = f"[127.0.0.1]:{server.port} {server.key.get_name()} {server.key.get_base64()}\n"
        (tmp_path / "known_hosts").write_text(key)
        (tmp_path / "ssh_config").write_text(
            f"HostName 127.0.0.1\nPort {server.port}\nUser nvidia\nPubkeyAuthentication no\n"
            f"UserKnownHostsFile {tmp_path}/known_hosts\nGlobalKnownHostsFile /dev/null\n"
            "StrictHostKeyChecking no\n"
        )
        wrapper = tmp_path / "ssh"
        wrapper.write_text(f'#!/bin/sh\nexec {program("ssh")} -F {tmp_path}/ssh_config "$@"\n')
        wrapper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        yield server


def test_deploy_and_fetch_over_ssh(cli, ssh, engine, model, kitchen, tmp_path):
    result = cli("deploy", "orin", "--model", model("first"), "--route", kitchen)
    assert result["console"] == f"http://127.0.0.1:7605/#{TOKEN}"  # A phone knows no alias.
    cli("fetch", f"ssh://nvidia@orin:{ssh.port}", "--out", tmp_path / "back")
    assert (tmp_path / "back/routes/kitchen.route").read_bytes() == kitchen.read_bytes()


def test_each_ssh_failure_names_its_fix(refusal, ssh, tmp_path):
    def fetch(host="orin"):
        return refusal("fetch", host, "--out", tmp_path)

    assert "ssh-copy-id" in fetch("stranger@orin")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "is on" in fetch(f"orin:{closed.getsockname()[1]}")
    for ssh.docker_error, fix in {
        "permission denied while trying to connect to the Docker daemon socket": "usermod",
        "Cannot connect to the Docker daemon. Is the docker daemon running?": "systemctl",
        "bash: line 1: docker: command not found": "apt install",
    }.items():
        assert fix in fetch()
    (tmp_path / "known_hosts").write_text("")
    assert "logging in once" in fetch()
    assert (tmp_path / "known_hosts").read_text() == ""


def test_the_deploy_extra_is_enough():
    others = ("grpc", "aiohttp", "redis", "supervisor", "prometheus_client", "torch", "scipy")
    script = f"import sys; sys.modules.update(dict.fromkeys({others}))\n"
    script += "import retrace_cli.main, retrace_services.deploy.steps"
    subprocess.run([sys.executable, "-c", script], check=True)
