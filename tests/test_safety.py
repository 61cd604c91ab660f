import math
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import retrace
from drives import LiveRobot
from retrace import Driver, Navigator, RetraceError, RobotProfile
from retrace.navigation.control import PROFILES, STILL, robot_profile
from retrace.robot.clock import CameraClock
from retrace.robot.gate import BURST, PERIOD_S, Gate
from waiting import eventually


def fault_sequence(seed):
    """Three seconds of a camera, a navigator and an operator who all misbehave. Counts motion."""
    rng = random.Random(seed)
    robot = rng.choice(list(PROFILES.values()))
    gate, clock, offset_s = Gate(robot), CameraClock(), rng.choice([0, -3, 1e9]) * rng.random()
    clock.captured_s(100 + offset_s, 100)  # One prompt frame, without which no delay can be known.
    gate.open(100)
    is_open, allowed_until_s, halted_s, delay_s, before, moving = True, 0, 100, 0, STILL, 0
    taken_s = 100
    for tick in range(1, 61):
        now_s, event = 100 + tick * PERIOD_S, rng.random()
        if event < 0.02:
            gate.close()
            is_open, allowed_until_s = False, 0
        elif event < 0.08:
            (gate.halt if is_open else gate.open)(now_s)
            is_open, allowed_until_s, halted_s = True, 0, now_s
        elif event < 0.2:
            delay_s = rng.choice([0, 0, delay_s + rng.random() / 4])
        elif event < 0.45:
            taken_s = max(taken_s, now_s - delay_s)  # A stalled camera sends its last frame again.
            stamp_s = rng.choice([taken_s + offset_s] * 9 + [math.nan])
            twist = tuple(rng.choice([rng.uniform(-2, 2)] * 9 + [math.nan, math.inf]) for _ in "vw")
            if (captured_s := clock.captured_s(stamp_s, now_s)) is not None:
                gate.submit(twist, captured_s, now_s)
                sound = all(map(math.isfinite, twist)) and captured_s >= halted_s
                allowed_until_s = (taken_s + 0.5 + 1e-3) * sound  # By the true time.
        sent = gate.output(now_s)
        if sent not in (None, STILL):
            moving += 1
            assert is_open, seed
            assert now_s + PERIOD_S <= allowed_until_s + 1e-9, seed
            assert abs(sent[0]) <= robot.max_speed_m_s, seed
            assert abs(sent[1]) <= robot.max_yaw_rate_rad_s, seed
            assert abs(sent[0] - before[0]) <= robot.max_acceleration_m_s2 * PERIOD_S + 1e-9, seed
            assert (
                abs(sent[1] - before[1]) <= robot.max_yaw_acceleration_rad_s2 * PERIOD_S + 1e-9
            ), seed
        assert sent is not None or not is_open, seed
        before = sent or STILL
    return moving


def test_ten_thousand_fault_sequences_give_no_motion_past_its_deadline():
    assert sum(map(fault_sequence, range(10_000))) > 100_000  # Of 600,000: it does drive.


def test_a_closed_gate_sends_a_burst_of_zeros_and_then_nothing():
    gate = Gate(RobotProfile())
    assert [gate.output(t / 20) for t in range(10)] == [STILL] * BURST + [None] * (10 - BURST)
    gate.open(1)
    gate.submit((0.3, 0), 1, 1)
    assert gate.output(1.05)[0] > 0
    gate.close()
    gate.submit((0.3, 0), 1.06, 1.06)
    assert [gate.output(1.1 + t / 20) for t in range(7)] == [STILL] * BURST + [None]


def ages_s(stamps_s, arrivals_s):
    clock = CameraClock()
    taken_s = [clock.captured_s(*pair) for pair in zip(stamps_s, arrivals_s, strict=True)]
    return [None if t is None else now - t for t, now in zip(taken_s, arrivals_s, strict=True)]


@pytest.mark.parametrize("offset_s", [-3600, 0.7, 1.7e9])
def test_a_clock_offset_neither_stops_the_robot_nor_hides_a_growing_delay(offset_s):
    taken_s = 5000 + np.arange(20_000) / 4
    assert max(ages_s((taken_s + offset_s) * (1 - 5e-5), taken_s)) < 0.01  # With drift.
    assert ages_s(taken_s + offset_s, taken_s + np.arange(20_000) / 4000)[3000] > 0.5


def test_a_clock_that_is_set_back_costs_one_frame_and_a_stray_frame_hides_no_delay():
    arrivals_s = [0, 0.55, 0.8, 1.05, 1.3]
    stepped = ages_s([50, 50.25, 10.5, 10.75, 11], arrivals_s)
    stray = ages_s([50, 50.25, 49, 50.75, 51], arrivals_s)
    for ages in (stepped, stray):
        assert ages == pytest.approx([0, 0.3, None, 0.3, 0.3], abs=0.01)
    assert ages_s([0, 0, 7, 7], [1, 2, 3, 4]) == [0, 0, 0, None]


@pytest.mark.parametrize("at", [30, -3])
@pytest.mark.parametrize(
    "fault", ["frozen", "frozen with grain", "black", "white", "green", "noise"]
)
def test_a_dead_picture_gives_zero_within_a_second_and_never_arrives(fault, at, route, drive, rng):
    last = drive.frames[at - 1]
    picture = {
        "frozen": lambda: last,
        "frozen with grain": lambda: (last + rng.normal(0, 2, last.shape)).clip(0, 255),
        "black": lambda: 0 * last,
        "white": lambda: 0 * last + 255,
        "green": lambda: 0 * last + (0, 135, 0),
        "noise": lambda: rng.integers(0, 256, last.shape),
    }[fault]
    steps = retrace.replay(
        route, drive.frames[:at] + [picture().astype(np.uint8) for _ in range(30)]
    )
    assert steps[-31].speed_m_s > 0
    assert {(s.state, s.speed_m_s, s.yaw_rate_rad_s) for s in steps[-27:]} == {("no_camera", 0, 0)}


def test_after_a_fault_it_must_find_its_place_again(route, drive, elsewhere):
    def after_a_gap(rgb, *, told):
        navigator = Navigator(route)
        for index in range(20):
            navigator.step(drive.frames[index], index / 4)
        if told:
            navigator.miss()
        return navigator.step(rgb, 9)

    assert after_a_gap(drive.frames[20], told=True).speed_m_s > 0
    for told in (True, False):
        moved = after_a_gap(elsewhere.frames[20], told=told)
        assert (moved.speed_m_s, moved.confidence) == (0, 0)


def test_the_navigator_keeps_to_a_users_profile(route, drive, tmp_path):
    text = "radius_m = 0.2\r\nmax_speed_m_s = 0.25\r\nmax_acceleration_m_s2 = 0.2\r\n"
    (tmp_path / "cart.toml").write_text(text, encoding="utf-8-sig")
    speeds = [
        s.speed_m_s for s in retrace.replay(route, drive.frames[:20], robot=tmp_path / "cart.toml")
    ]
    assert 0.2 < max(speeds) <= 0.25
    assert np.diff([0, *speeds]).max() == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("radius_m = 0.2", "must set max_speed_m_s"),
        ("radius_m = 180\nmax_speed_m_s = 0.3", "radius_m"),
        ("radius_m = 0.2\nmax_speed_m_s = nan", "max_speed_m_s"),
        ("radius_m = 0.2\nmax_speed_m_s = true", "max_speed_m_s"),
        ("radius_m = 0.2\nmax_speed_m_s = 0.3\nmax_yaw_rate = 1", "max_yaw_rate"),
        ("radius_m = 0,2", "line 1"),
    ],
)
def test_a_bad_profile_names_its_fault(text, cause, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(RetraceError, match=cause):
        robot_profile(tmp_path / "a.toml")


@pytest.fixture
def driving(route, drive, tmp_path):
    """A driver that is under way on a recording, with the robot that it drives."""
    robot = LiveRobot(drive.frames)
    with Driver(robot.send, home=tmp_path) as driver, robot.filming(driver.see):
        driver.go(route)
        eventually(robot.is_moving)
        yield driver, robot


def test_a_navigator_that_hangs_stops_the_robot_and_stop_still_works(driving, monkeypatch):
    driver, robot = driving
    release = threading.Event()
    monkeypatch.setattr(Navigator, "step", lambda *_: release.wait() / 0)
    eventually(lambda: robot.sent[-1] == STILL)
    driver.stop()
    assert (driver.status.state, driver.status.active) == ("stopped", False)
    release.set()


def test_a_navigator_that_fails_ends_the_run_with_its_reason(driving, monkeypatch):
    driver, robot = driving
    monkeypatch.setattr(Navigator, "step", lambda *_: 1 / 0)
    eventually(lambda: "division by zero" in driver.status.reason and robot.sent[-1] == STILL)


def test_it_waits_out_a_stop_signal_and_a_lost_camera_and_then_drives_on(driving):
    driver, robot = driving
    driver.pause("a stop signal", True)
    eventually(lambda: driver.status.state == "paused" and robot.sent[-12:] == [STILL] * 12)
    driver.pause("a stop signal", False)
    eventually(robot.is_moving)
    robot.camera_works = False
    eventually(lambda: driver.status.state == "no_camera" and robot.sent[-1] == STILL)
    robot.camera_works = True
    eventually(robot.is_moving)


def test_after_a_bump_it_falls_silent_and_waits_for_a_new_go(driving, route, tmp_path, cli):
    driver, robot = driving
    driver.override("the base reported a bump")
    eventually(lambda: robot.sent[-BURST:] == [STILL] * BURST)
    count, frames = len(robot.sent), robot.frames_taken
    eventually(lambda: robot.frames_taken > frames + 5)
    assert set(robot.sent[count:]) <= {STILL}
    assert len(robot.sent) <= count + BURST
    (told,) = eventually(
        lambda: [d for d in cli("drives", tmp_path / "drives")["drives"] if d["state"] == "stopped"]
    )
    assert told["reason"] == "the base reported a bump"
    after_reboot = Driver(robot.send, home=tmp_path).status
    assert (after_reboot.active, "bump" in after_reboot.reason) == (False, True)
    driver.go(route)
    eventually(robot.is_moving)


def test_a_go_that_a_stop_overtook_is_refused(route, tmp_path):
    driver = Driver(print, home=tmp_path)
    decided_at = driver.stops
    driver.override("someone took the joystick")
    with pytest.raises(RetraceError, match="stopped since"):
        driver.go(route, stops=decided_at)


def test_noise_is_known_for_noise_before_it_is_shrunk(driving, rng):
    driver, robot = driving
    robot.camera_works, noise = False, rng.normal(128, 25, (720, 1280, 3)).astype(np.uint8)
    eventually(lambda: driver.see(noise) or driver.status.reason == "the picture is noise")


def test_a_stop_while_the_route_loads_is_not_forgotten(route, tmp_path, monkeypatch):
    with Driver(lambda *_: None, home=tmp_path) as driver:
        monkeypatch.setattr(
            "retrace.robot.run.Run.begin",
            lambda run, *a, begin=retrace.robot.run.Run.begin: (driver.stop(), begin(run, *a)),
        )
        driver.go(route)
        assert (driver.status.state, driver.status.active) == ("stopped", False)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_in_zeros(how, route, drive, tmp_path):
    route.save(tmp_path / "a.route")
    script = """if True:
        import itertools, os, sys, time, retrace
        route = retrace.Route.load(sys.argv[1])
        with retrace.Driver(lambda speed, turn: print(speed, turn, flush=True)) as driver:
            driver.go(route)
            for index in itertools.count():
                driver.see(route.picture(index % len(route)))
                time.sleep(0.2)"""
    command = [sys.executable, "-c", script, tmp_path / "a.route"]
    environment = os.environ | {"RETRACE_HOME": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert any(float(line.split()[0]) > 0 for line in process.stdout)
        process.send_signal(how)
        assert process.stdout.readlines()[-BURST:] == ["0.0 0.0\n"] * BURST


def test_a_lesson_under_way_is_saved_when_the_program_ends(drive, tmp_path):
    sent = []
    with Driver(lambda *twist: sent.append(twist), home=tmp_path) as driver:
        driver.record("hall")
        driver.override("someone took the joystick")  # As they must, to teach.
        for rgb in drive.frames[:12:4]:
            before_s = driver.seen_s
            driver.see(rgb, stamp_s=time.time())
            eventually(lambda: driver.seen_s > before_s)  # noqa: B023
    assert retrace.Route.load(driver.route_path("hall")).frames == 3
    assert set(sent) == {STILL}
    with pytest.raises(RetraceError, match="already exists"):
        Driver(print, home=tmp_path).record("hall")


def test_the_manuals_robot_without_ros_arrives(drive, tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[1] / "docs" / "robot.md").read_text()
    program, robot = manual.split("```python\n")[1].split("```")[0], LiveRobot(drive.frames[20:30])
    frames = queue.Queue()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RETRACE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "my_base", SimpleNamespace(set_velocity=robot.send))
    monkeypatch.setattr("retrace.routes.usb.usb_frames", lambda _: iter(frames.get, None))
    retrace.teach(drive.frames[:30]).save("kitchen.route")
    with robot.filming(lambda *frame: frames.put(frame)):
        exec(program, {})
    assert capsys.readouterr().out.startswith("arrived")
    assert len(program.splitlines()) <= 20
