"""The mapping agent, and the noise that it drives under."""

import itertools
import math

import cv2
import numpy as np
import pytest
import torch
import yaml
from torch.nn import functional

from retrace.geometry import compose, relative
from retrace.mapping.agent import Parts
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.driving import training_venues
from retrace.mapping.egocentric import CAMERA, CELL_M, EXPLORED, OBSTACLE, REACH_M, project
from retrace.mapping.estimator import PoseEstimator
from retrace.mapping.fusion import Canvas, integrate
from retrace.mapping.maps import GlobalMap
from retrace.mapping.marching import NEVER, march
from retrace.mapping.networks import GlobalPolicy, LocalPolicy, RgbMapper, log_probability
from retrace.mapping.ppo import clipped_loss
from retrace.mapping.recipes import SIZES, Pretraining
from retrace.mapping.rover import Noise
from retrace.mapping.runs import chain
from retrace.mapping.scores import map_scores
from retrace.sim.actuation import COMMANDED_STEPS, FORWARD, LEFT, RIGHT, Actuation, Odometer
from retrace.sim.body import Body
from retrace.sim.floor import FloorMap
from retrace.sim.scene import Camera, Lighting


@pytest.fixture(scope="module")
def place():
    venue = training_venues(Pretraining())[0]
    with venue.opened() as ground:
        yield venue, ground


def drive(place, errand, steps):
    venue, ground = place
    agent = venue.agent(ground, np.random.default_rng([0, 0]), Noise(), Parts(), PoseCorrector())
    for _ in itertools.islice(errand(agent), steps):
        pass
    return agent


def wall_at(distance_m):
    return project(np.full((128, 128), distance_m, np.float32), CAMERA)


def floor_up_to_x_4():
    clearance_m = np.tile(np.clip(4 - np.arange(200) * 0.025, 0, None), (200, 1))
    return FloorMap(clearance_m, np.zeros(2), 0.025)


def test_odometry_errs_by_the_mixtures_times_the_level(rng):
    errors = np.array([Odometer(5).read(LEFT, np.zeros(3), rng) for _ in range(2000)])
    unit = 5 * np.array([1e-3, 1e-3, math.radians(1)])
    assert errors.mean(0) / unit == pytest.approx([2.0, 19.6, 0.198], rel=0.05)
    assert errors.std(0) / unit == pytest.approx([1.4, 1.6, 0.084], rel=0.05)
    assert Odometer(blind=True).read(FORWARD, np.zeros(3), rng) == pytest.approx([0.25, 0, 0])


def test_bias_has_one_sign_and_drift_swerves_only_forward_steps(rng):
    drawn = [Actuation.draw("bias", rng) for _ in range(100)]
    assert {each.forward_bias_m for each in drawn} == {-0.15, -0.1, -0.05, 0.05, 0.1, 0.15}
    assert all(each.forward_bias_m * each.turn_bias_rad > 0 for each in drawn)
    drifting = Actuation(drift_rad=0.2)
    assert drifting.step(FORWARD, rng) == pytest.approx([0.245, 0.0497, 0.2], abs=1e-3)
    assert drifting.step(RIGHT, rng) == pytest.approx(COMMANDED_STEPS[RIGHT])


def test_a_body_in_free_motion_errs_as_much_for_each_step_s_length(rng):
    body = Body(floor_up_to_x_4(), 0.1, actuation=Actuation(0.1, stochastic=True))
    ends = np.tile([2.0, 2.0, 0.0], (400, 1))
    for end, _ in itertools.product(ends, range(4)):
        end[:] = body.move(end, np.array([0.25, 0]), 0.25, rng)[0]
    assert ends.mean(0) == pytest.approx([2.35, 2, 0], abs=0.02)
    assert ends.std(0) == pytest.approx([0.1, 0.1, 0], abs=0.015)


def test_a_step_glances_off_a_wall_and_stops_head_on():
    body, step = Body(floor_up_to_x_4(), 0.1), COMMANDED_STEPS[FORWARD]
    assert body.slide(np.array([3.85, 2, 0]), step) == pytest.approx([3.85, 2, 0])
    glanced = body.slide(np.array([3.85, 2, 1.0]), step)
    assert glanced[1] > 2.15
    assert not body.touches(glanced)


def test_a_wall_is_mapped_where_it_stands_and_hides_what_is_behind():
    egocentric = wall_at(2.02)
    assert set(np.nonzero(egocentric[..., OBSTACLE])[1]) == {40}
    assert egocentric[32, :41, EXPLORED].all()
    assert not egocentric[:, 41:, EXPLORED].any()
    assert not egocentric[0, :20, EXPLORED].any()  # Outside the field of view.


def test_a_low_tilted_camera_maps_the_obstacles_of_the_floor_map(place, rng):
    ground, camera = place[1], Camera(70, 0.5, -15, 128, 96)
    poses = [ground.start(rng) for _ in range(10)]
    depths = [ground.scene.render_with_depth(pose, camera, Lighting())[1] for pose in poses]
    world = GlobalMap([project(depth, camera) for depth in depths], poses)
    obstacles_m = (np.argwhere(world.cells[..., OBSTACLE] > 127)[:, ::-1] + world.low) * CELL_M
    assert len(obstacles_m) > 200
    assert ground.body.floor.clearance_at(obstacles_m).max() < 2 * CELL_M


def test_marching_gives_distance_and_goes_round_walls():
    slowness = np.ones((60, 60))
    straight = np.hypot(*np.mgrid[-5:55, -10:50])
    assert (np.abs(march(slowness, np.array([10, 5])) - straight) < 1 + 0.02 * straight).all()
    slowness[:45, 30] = 0
    times = march(slowness, np.array([10, 5]))
    assert times[5, 50] == pytest.approx(2 * math.hypot(20, 40), rel=0.05)
    assert times[5, 30] == NEVER


def test_with_exact_odometry_the_agent_knows_its_pose_and_explores(place):
    agent = drive(place, lambda agent: agent.explore(), 200)
    truth = agent.rover.truth()
    assert np.array(agent.poses)[:, :2] == pytest.approx(truth.poses[:, :2], abs=1e-9)
    assert map_scores(agent.map, GlobalMap(truth.maps, truth.poses))[0] > 0.99
    assert 25 < agent.rover.coverage_m2() < place[1].area_m2


def test_a_round_trip_goes_out_turns_and_comes_home(place):
    agent = drive(place, lambda agent: agent.round_trip(100), 150)
    away_m = np.hypot(*agent.rover.truth().poses[:, :2].T)
    assert away_m[agent.run().turn] > 2
    assert away_m[-1] < 0.5


def test_fusing_patches_equals_warping_each_map_to_the_whole_canvas(rng):
    steps = rng.normal(0, 0.5, (3, 3))
    poses, maps = integrate(torch.tensor(steps)), torch.tensor(rng.random((4, 32, 32)))
    assert poses.numpy() == pytest.approx(chain(steps))
    canvas = Canvas(poses, 32)
    fused = canvas.fuse(maps, torch.tensor([0, 0, 1, 1]))

    y, x = np.indices(fused.shape[1:])
    cells = np.dstack([x + int(canvas.low[0]), y + int(canvas.low[1]), 0 * x]) * canvas.cell_m
    seen = np.array([relative(pose, cells)[..., :2] for pose in poses.numpy()])
    grids = torch.tensor(seen / (REACH_M / 2) - (1, 0))
    whole = functional.grid_sample(maps[:, None], grids, align_corners=False)
    assert torch.allclose(fused, whole.view(2, 2, *fused.shape[1:]).amax(1))


def test_fusion_s_gradients_match_finite_differences(rng):
    maps, legs = torch.tensor(rng.random((4, 8, 8))), torch.tensor([0, 0, 1, 1])

    def loss(steps):
        out, back = Canvas(integrate(steps), 8).fuse(maps, legs)
        return (out - back).square().sum()

    assert torch.autograd.gradcheck(loss, torch.tensor(rng.normal(0, 0.3, (3, 3))).requires_grad_())


def test_an_exported_map_puts_a_wall_where_map_server_will(tmp_path):
    pose = np.array([-1.0, 2.0, math.pi / 2])
    GlobalMap([wall_at(2.02)], [pose]).export(tmp_path / "map.yaml")
    about = yaml.safe_load((tmp_path / "map.yaml").read_text())
    occupancy = 1 - cv2.imread(str(tmp_path / about["image"]), cv2.IMREAD_UNCHANGED)[::-1] / 255

    def at(ahead_m):
        place_m = compose(pose, np.array([ahead_m, 0, 0]))[:2]
        x, y = ((place_m - about["origin"][:2]) / about["resolution"]).astype(int)
        return occupancy[y, x]

    assert at(1.0) < about["free_thresh"] < at(2.5) < about["occupied_thresh"] < at(2.02)


def test_the_networks_have_the_published_sizes():
    sizes = SIZES["published"]
    with torch.device("meta"):
        mapper, local, goals = RgbMapper(sizes), LocalPolicy(sizes), GlobalPolicy(sizes)
        features = mapper.trunk(torch.zeros(2, 128, 128, 3))
        assert features.shape == (2, 512, 4, 4)
        assert mapper(features).shape == (2, 64, 64, 2)
        assert local(features, torch.zeros(1, 2, 2))[1].shape == (1, 1, 512)
        assert goals.view(torch.zeros(2, 8, 240, 240)).shape == (2, 32 * 15 * 15)
        assert PoseEstimator(sizes).body[-2].weight.shape == (1024, 2304)


def test_ppo_favours_the_better_choice_but_only_up_to_its_clip():
    torch.manual_seed(0)
    policy = GlobalPolicy(SIZES["reduced"])
    seen, chosen = (torch.zeros(2, 8, 120, 120), torch.zeros(2)), torch.tensor([[1.0, 0], [-1, 0]])
    old = log_probability(policy(*seen)[0], chosen).detach()
    optimiser = torch.optim.SGD(policy.parameters(), 0.01)
    for _ in range(60):
        optimiser.zero_grad()
        clipped_loss(policy, *seen, chosen, old, torch.zeros(2), torch.tensor([1, -1])).backward()
        optimiser.step()
    ratios = (log_probability(policy(*seen)[0], chosen) - old).exp()
    assert ratios.tolist() == pytest.approx([1.2, 0.8], abs=0.05)
