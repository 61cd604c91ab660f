"""Real rclpy and Fast DDS. Discovery multicasts, so it runs in a network namespace of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import retrace
from retrace_cli.main import main
from retrace_services.robot.doctor import lens_check

ROS = Path(sys.prefix) / "ros"


@pytest.mark.parametrize("story", ["teach_and_repeat", "stops"])
def test_over_dds(story, program, tmp_path):
    # A process namespace too, so that nothing outlives a story that fails.
    isolated = [program("unshare"), "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
    if not ROS.is_dir() or subprocess.call([*isolated, "true"]):
        pytest.skip("it needs the ROS wheels that set-up installs, and user namespaces")
    (packages,) = ROS.glob("lib/python*/site-packages")
    environment = os.environ | {
        "PYTHONPATH": str(packages),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, [ROS / "lib", *packages.glob("ros_*.libs")])),
        "AMENT_PREFIX_PATH": str(ROS),
        "ROS_LOG_DIR": str(tmp_path),
        "FASTDDS_BUILTIN_TRANSPORTS": "UDPv4",  # Shared memory would reach past the namespace.
    }
    script = f'{program("ip")} link set lo up multicast on && exec "$@"'
    story = [sys.executable, Path(__file__).with_name("ros_robot.py"), story, tmp_path]
    subprocess.run(
        [*isolated, "sh", "-c", script, "-", *story], env=environment, check=True, timeout=400
    )


@pytest.fixture
def no_ros(monkeypatch):
    monkeypatch.setitem(sys.modules, "rclpy", None)


def test_without_ros_the_commands_say_what_to_do(no_ros, route, refusal, cli, tmp_path):
    route.save(tmp_path / "a.route")
    assert "setup.bash" in refusal("repeat", tmp_path / "a.route")
    checks = {check["name"]: check["ok"] for check in cli("doctor")["checks"]}
    assert (checks["model"], checks["provider"], checks["topics"]) == (True, True, None)
    assert main(["doctor", "--model", str(tmp_path)]) == 1


@pytest.mark.parametrize(
    ("hfov_deg", "aspect", "taught_deg", "fix"),
    [
        (110, 1.78, 70, None),
        (42, 1.0, 42, "i_keep_preview_aspect_ratio"),
        (None, 1.0, 110, "i_keep_preview_aspect_ratio"),
        (None, 1.78, 110, "--hfov"),
        (110, 1.78, 42, "teach the route again"),
    ],
)
def test_the_doctor_names_the_fix_for_a_lens(hfov_deg, aspect, taught_deg, fix):
    check = lens_check(
        hfov_deg, aspect, retrace.teach([np.zeros((20, 30, 3), np.uint8)], taught_deg)
    )
    assert check.ok if fix is None else (not check.ok and fix in check.fix)
