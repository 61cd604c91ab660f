"""That each scenario is what it says, and that the shipped model manages each kind of errand."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from retrace import Model, RetraceError, State, Step
from retrace.evaluation.robot import SimulatedRobot
from retrace.evaluation.scenarios import MIXTURES, SCENARIOS, Scenario
from retrace.evaluation.staging import Stage, Walker
from retrace.evaluation.suite import evaluate, plan_jobs, taught_robot
from retrace.evaluation.trial import PAPER_RULES, Rules, navigator_for, run_trial
from retrace.geometry import compose, length_m, relative
from retrace.navigation.model import sector_edges_rad
from retrace.navigation.reckoning import Reckoner
from retrace.sim.catalogue import open_scene
from retrace.sim.props import Props
from retrace.sim.scene import Camera, Lighting
from retrace.sim.things import Thing

TINY = Rules(camera=Camera(width_px=32, height_px=18))


def staged(name, rules=TINY):
    (job,) = plan_jobs(routes=1, seed=4243, suite=name, rules=rules)
    with closing(open_scene(job.scene, job.scenario(0).world)) as scene:
        robot = taught_robot(scene, job, 0)
        return robot, robot.look()


def test_each_suite_is_made_of_scenarios_and_a_bad_one_is_refused():
    assert {name for names in MIXTURES.values() for name in names} <= SCENARIOS.keys()
    with pytest.raises(RetraceError, match="choose from"):
        plan_jobs(suite="revers")
    with pytest.raises(RetraceError, match="oracle-subgoals"):
        plan_jobs(suite="reverse", rules=PAPER_RULES)


def test_tight_routes_have_a_narrow_gap_and_a_sharp_turn():
    robot, _ = staged("tight")
    poses, (left, right, *_) = robot.taught_poses, robot.stage.repeat
    gap_m = (
        math.dist(left.pose[:2], right.pose[:2])
        - left.shape.half_size_m[1]
        - right.shape.half_size_m[1]
    )
    assert 0.7 <= gap_m <= 0.9
    assert np.abs(poses[12:, 2] - poses[:-12, 2]).max() > np.pi / 2
    assert not robot.body.touches(poses)


def test_a_crate_is_on_the_route_only_at_the_repeat():
    robot, _ = staged("crate")
    assert not robot.stage.taught
    assert robot.body.touches(robot.taught_poses)


def test_a_long_route_is_a_hundred_metres():
    assert length_m(staged("long")[0].taught_poses) >= 100


def test_dim_light_is_a_ninth():
    robot, rgb = staged("dim")
    assert rgb.mean() / robot.route.picture(0).mean() == pytest.approx(1 / 9, rel=0.3)


@pytest.mark.parametrize("name", MIXTURES["loops"])
def test_to_arrive_at_the_start_of_a_loop_is_a_false_arrival(name):
    (job,) = plan_jobs(routes=1, seed=4243, suite=name, rules=TINY)
    with closing(open_scene(job.scene)) as scene:
        robot = taught_robot(scene, job, 0)
        trial = run_trial(robot, lambda *_: Step(State.ARRIVED, 0, 1), TINY)
    assert (trial.stop_error_m < 0.4, trial.outcome) == (True, "false_arrival")


def test_a_thing_is_drawn_where_the_floor_map_has_it(drive, rng):
    pose = drive.poses[10]
    shape = Props(rng, drive.body.floor).crate(0.5, 0.5)
    crate = Thing(shape, compose(pose, np.array([0.65, 0, np.pi / 2])))
    _, depth_m = drive.scene.render_with_depth(pose, Camera(), Lighting(), [crate])
    ranges_m = drive.body.floor.among([crate]).ranges_m(pose, sector_edges_rad(0.1, 2), 2)
    assert depth_m[100, 160] == pytest.approx(0.4, abs=0.01)
    assert ranges_m == pytest.approx(0.4, abs=0.05)


def test_the_reckoner_learns_the_scale_and_carries_on_blind(rng):
    reckoner, step = Reckoner(), np.array([0.075, 0, 0.01])
    truth = np.zeros(3)  # In a chain that has everything at 0.6 of its size.
    for tick in range(90):
        truth = compose(truth, step * (0.6, 0.6, 1))
        reckoner.move(step)
        if tick < 80:
            keyframe = compose(truth, np.array([[0.2, 0, 0]]))
            seen = relative(truth, keyframe) + rng.normal(0, 0.02, 3)
            reckoner.see(keyframe, seen, np.full((1, 3), 0.02), np.array([9.0]), 1.0)
            seen_spread_m = reckoner.spread_m
    assert reckoner.scale == pytest.approx(0.6, abs=0.07)
    assert reckoner.pose == pytest.approx(truth, abs=0.07)
    assert reckoner.spread_m > 2 * seen_spread_m


def run(drive, rng, scenario=None, stage=None, poses=None):
    poses = drive.poses if poses is None else poses
    robot = SimulatedRobot(
        drive.scene, drive.body, poses, Rules(), rng, scenario or Scenario(), stage or Stage()
    )
    return run_trial(robot, navigator_for(robot, Model.shared(), Rules()).step, Rules())


@pytest.mark.parametrize("name", ["phone", "reverse", "carried", "delay", "drops", "anywhere"])
def test_the_shipped_model_manages(name, drive, rng):
    trial = run(drive, rng, SCENARIOS[name])
    assert trial.outcome == "success"
    assert min(step.speed_m_s for step in trial.film.steps) >= 0  # It never backs up.


def test_it_drives_home_along_a_route_that_begins_with_a_turn_on_the_spot(drive, rng):
    turn = drive.poses[0] - np.outer(np.linspace(1.2, 0.1, 12), (0, 0, 1))
    poses = np.vstack([turn, drive.poses[:20]])
    assert run(drive, rng, SCENARIOS["reverse"], poses=poses).outcome == "success"


@pytest.fixture
def roomy(drive):
    """The place on the route with the most room about it, away from both ends."""
    poses = drive.poses[30:-25]
    return poses[drive.body.floor.clearance_at(poses).argmax()]


def test_it_stops_for_a_crate_and_then_goes_round():
    (result,) = evaluate(routes=1, seed=4243, suite="crate").results
    trial = result.trial
    assert trial.outcome == "success"
    assert any(step.state == "blocked" for step in trial.film.steps)
    assert trial.cross_track_m.max() > 0.35


def test_it_waits_for_a_person_and_keeps_to_the_route(drive, roomy, rng):
    walker = Walker(Thing(Props(rng, drive.body.floor).person(), roomy), rng)
    walker._notice_m, walker._standing_s = 1.5, 5
    trial = run(drive, rng, stage=Stage(walker=walker))
    assert trial.outcome == "success"
    assert sum(step.state == "blocked" for step in trial.film.steps) > 12
    assert trial.cross_track_m.max() < 0.2


def test_a_way_that_is_shut_leaves_it_blocked_and_untouched(drive, roomy, rng):
    shape = Props(rng, drive.body.floor).crate(0.7, 0.7)
    wall = [Thing(shape, compose(roomy, np.array([0, y_m, 0]))) for y_m in np.arange(-3, 3.1, 0.7)]
    trial = run(drive, rng, stage=replace(Stage(), repeat=wall))
    assert trial.outcome in ("gave_up", "timeout")
    assert sum(step.state == "blocked" for step in trial.film.steps) > 60
