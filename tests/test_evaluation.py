import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from retrace import State, Step
from retrace.evaluation.metrics import summarise
from retrace.evaluation.report import write_report
from retrace.evaluation.robot import SimulatedRobot
from retrace.evaluation.suite import evaluate
from retrace.evaluation.trial import Rules, Trial, run_trial


@pytest.fixture(scope="module")
def evaluation():
    return evaluate(routes=6, seed=4242)


def test_the_shipped_model_repeats_routes_in_unseen_worlds(evaluation):
    summary = summarise(evaluation)
    assert (summary["routes"], summary["skipped"], summary["success"]) == (6, 0, 1)
    assert summary["stop_error_m"] < 0.15


def test_a_seed_gives_the_same_routes_on_any_number_of_workers(evaluation):
    (alone,) = evaluate(routes=1, seed=4242).results
    assert np.allclose(
        alone.trial.driven_poses, evaluation.results[0].trial.driven_poses, atol=0.03
    )


@pytest.mark.parametrize(
    ("step", "outcome"),
    [
        (Step(State.ARRIVED, 0, 1), "false_arrival"),
        (Step(State.FOLLOWING, 0, 1, speed_m_s=3), "collision"),
        (Step(State.LOST, None, 0), "gave_up"),
        (Step(State.SEARCHING, None, 0, yaw_rate_rad_s=1), "timeout"),
    ],
)
def test_each_kind_of_failure_is_told_apart(step, outcome, drive, rng):
    robot = SimulatedRobot(drive.scene, drive.body, drive.poses[:20], Rules(), rng)
    assert run_trial(robot, lambda *_: step, Rules()).outcome == outcome


def test_figures_match_a_worked_example(evaluation):
    taught = np.array([(0, 0, 0), (4, 0, 0.0)])
    detour = Trial("success", taught, np.array([(0, 0, 0), (2, 1.5, 0), (4, 0, 0)]), None)
    short = Trial("collision", taught, np.array([(1.0, 0, 0)]), None)
    results = [replace(evaluation.results[0], trial=trial) for trial in [detour] * 8 + [short] * 2]
    summary = summarise(replace(evaluation, results=results))
    assert (summary["success"], summary["collision"], summary["stop_error_m"]) == (0.8, 0.2, 0)
    assert summary["spl"] == pytest.approx(0.8 * 4 / 5)
    assert summary["cross_track_m"] == pytest.approx(np.sqrt(8 * 1.5**2 / 26))
    assert summary["intervals"]["success"] == pytest.approx([0.490, 0.943], abs=1e-3)


def test_the_report_plays_in_a_browser_with_failures_first_and_names_as_text(
    program, evaluation, tmp_path
):
    browser = program("chromium", "chromium-browser", "google-chrome")
    *good, last = evaluation.results
    bad = replace(last, scene="<i>x</i>.glb", trial=replace(last.trial, outcome="collision"))
    changed = replace(evaluation, results=[*good, bad])
    write_report(changed, summarise(changed), tmp_path / "report.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom virtual-time-budget=1000"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'browser'}",
    ]
    page = subprocess.check_output(
        [*command, (tmp_path / "report.html").as_uri()], text=True, timeout=120
    )
    assert "s: following, confidence" in page.split("<script>")[0]
    assert "<output>0.00 s" not in page
    assert "&lt;i&gt;x" in page.split("failures first")[1].split("</figure>")[0]
    assert "://" not in page


def test_the_papers_protocol_runs(cli, tmp_path):
    summary = cli("eval", "--oracle-subgoals", "--routes", 1, "--seed", 4242, "--out", tmp_path)
    assert summary["success"] == 1
    assert 0.3 < summary["stop_error_m"] <= 0.4  # It is stopped as it comes within 0.4 m.


def test_the_demo_repeats_a_route_in_a_scene_that_we_did_not_make(cli, shared_data, tmp_path):
    summary = cli("demo", "--scene", shared_data / "scenes" / "warehouse.glb", "--out", tmp_path)
    assert (summary["routes"], summary["success"]) == (1, 1)
    assert "warehouse.glb" in (tmp_path / "report.html").read_text()
