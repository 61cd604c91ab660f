"""Adaptation: its loss, its protocols, and a real robot's bag."""

import math
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore

from drives import room
from retrace.errors import RetraceError
from retrace.geometry import compose, relative
from retrace.mapping import fitting
from retrace.mapping.adaptation import adapt
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.driving import Recording, training_venues
from retrace.mapping.protocols import run_protocol
from retrace.mapping.real import round_trips
from retrace.mapping.recipes import AdaptRecipe
from retrace.mapping.rover import Noise
from retrace.mapping.runs import Run, chain
from retrace.mapping.tracker import Tracker, eyes, is_step
from retrace.routes.calibration import Calibration
from retrace.routes.depth import to_depth_m
from retrace.sim.actuation import LEFT, actions_in
from retrace.sim.planner import Planner
from retrace.sim.scene import Camera, Lighting
from retrace.sim.teacher import Teacher

TINY = (
    "--workers 1 --training-worlds 1 --evaluation-worlds 1 --trips 2 --runs 1 --steps 50 "
    "--run-steps 20 --iterations 3 --warm-up 2 --exploration-steps 25 --purpose validation"
)
ROBOT_CAMERA = Camera(87, 0.6, 0, 160, 90)


@pytest.fixture(scope="module")
def exact_trips(tmp_path_factory):
    folder, venue = tmp_path_factory.mktemp("exact"), training_venues(AdaptRecipe())[0]
    (recording := Recording(venue, "trips", 6, 100, Noise(), folder, folder)).record()
    return recording.runs()


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    recipe = AdaptRecipe(
        **{"actuation": "bias", "purpose": "validation", "workers": 1, "iterations": 150},
        **{"training_worlds": 3, "trips": 9, "evaluation_worlds": 2, "runs": 2},
        methods="unadapted,consistency,calibrated_matching",
        exploration_steps=25,
    )
    out = tmp_path_factory.mktemp("experiment")
    return recipe, out, run_protocol(recipe, out)


def session(folder, report=lambda _: None):
    return fitting.Session("test", 0, folder / "checkpoint", report)


def test_adaptation_halves_the_error_in_unseen_worlds(experiment):
    methods = experiment[2].methods
    for name in ("consistency", "calibrated_matching"):
        assert methods[name]["position_error_m"] < methods["unadapted"]["position_error_m"] / 2
        assert methods[name]["map_iou"] > methods["unadapted"]["map_iou"]


def test_it_adapts_just_the_same_with_the_true_poses_deleted(experiment, tmp_path):
    recipe, first, _ = experiment
    out = shutil.copytree(first, tmp_path / "again")
    for folder in ("truth", "correctors", "scores"):
        shutil.rmtree(out / folder)
    with pytest.raises(RetraceError, match=r"truth/runs-000\.npz"):  # Only scoring misses them.
        run_protocol(recipe, out)
    for name in ("consistency", "calibrated_matching"):
        file = f"correctors/000/{name}.safetensors"
        assert (out / file).read_bytes() == (first / file).read_bytes()


def test_a_finished_run_does_nothing_again_and_refuses_other_settings(experiment):
    (recipe, out, results), heard = experiment, []
    assert run_protocol(recipe, out, heard.append) == results
    assert not heard
    with pytest.raises(RetraceError, match="trips = 9, not 10"):
        run_protocol(recipe.model_copy(update={"trips": 10}), out)


@pytest.mark.parametrize("method", ["constant", "calibrated_matching"])
def test_an_injected_heading_bias_is_recovered(exact_trips, tmp_path, method):
    bias = np.outer(np.eye(3)[LEFT], [0, 0, math.radians(1.5)])
    trips = [replace(run, odometry=run.odometry + run.actions @ bias) for run in exact_trips]
    corrector, _ = adapt(method, trips, AdaptRecipe(iterations=150), session(tmp_path))
    assert np.degrees(corrector.per_action[:, 2]) == pytest.approx([0, -1.5, 0], abs=0.25)


@pytest.mark.parametrize("method", ["consistency", "constant", "calibrated_matching"])
def test_exact_odometry_is_left_alone(exact_trips, tmp_path, method):
    corrector, outcome = adapt(
        method, exact_trips, AdaptRecipe(iterations=40, warm_up=20), session(tmp_path)
    )
    assert not outcome.kept
    assert corrector.replay(exact_trips[0]) == pytest.approx(chain(exact_trips[0].odometry))


def test_interrupted_fitting_resumes_to_the_same_weights(exact_trips, tmp_path, monkeypatch):
    def interrupt(progress):
        if (progress.stage, progress.done) == ("test", 4):
            raise KeyboardInterrupt

    arguments = "consistency", exact_trips[:2], AdaptRecipe(iterations=6, warm_up=2, guard=False)
    whole, _ = adapt(*arguments, session(tmp_path))
    monkeypatch.setattr(fitting, "SAVE_S", 0)
    with pytest.raises(KeyboardInterrupt):
        adapt(*arguments, session(tmp_path, interrupt))
    heard = []
    resumed, _ = adapt(*arguments, session(tmp_path, heard.append))
    assert [progress.done for progress in heard] == [4, 5, 6]
    assert all((resumed.estimator[name] == value).all() for name, value in whole.estimator.items())


def test_the_command_scores_every_method_in_a_user_s_scene(cli, tmp_path):
    (scene := tmp_path / "room.glb").write_bytes(room().export(file_type="glb"))
    flags = "--randomised-runs 2 --randomised-iterations 2 --explorations 1 --runs 2"
    result = cli(
        "adapt",
        "test-time",
        *f"{TINY} {flags}".split(),
        "--scene",
        scene,
        "--out",
        tmp_path / "out",
    )
    assert result["adapted_in"] == result["scored_in"] == ["room.glb"]
    assert {"unadapted", "consistency", "ground_truth", "domain_randomisation"} < set(
        result["methods"]
    )
    for row in result["methods"].values():
        assert min(row["position_error_m"], row["heading_error_deg"], row["coverage_m2"]) > 0
        assert 0 < row["map_iou"] <= 1
    assert (tmp_path / "out" / "report.html").read_text().count("<img") == 4 * len(
        result["methods"]
    )


def test_the_ablation_gives_the_gradient_table(cli, tmp_path):
    (config := tmp_path / "adapt.toml").write_text('methods = ["consistency"]')
    methods = cli(
        "adapt",
        "ablation",
        *TINY.split(),
        "--explorations",
        0,
        "--config",
        config,
        "--out",
        tmp_path / "out",
    )["methods"]
    bce, mse = (methods[f"{loss}target=outbound"]["gradients"] for loss in ("loss=bce,", ""))
    assert bce["mean"] > mse["mean"] > 0


def test_the_learned_agent_is_pretrained_adapted_and_saved(cli, tmp_path):
    flags = (
        "--mapper rgb --goals ppo --steering learned --pretraining-runs 1 --trips 1 "
        "--pretraining-iterations 120 --ppo-updates 1 --ppo-episodes 1 --ppo-goals 2 "
        "--methods consistency --explorations 0"
    )
    result = cli("adapt", "standard", *f"{TINY} {flags}".split(), "--out", tmp_path)
    assert result["methods"]["true_poses"]["position_error_m"] == 0
    # It has learned that the corners beside the robot are never in view.
    explored = eyes(PoseCorrector.load(result["corrector"]))(np.zeros((256, 256, 3), np.uint8))[
        ..., 1
    ]
    assert explored[:8, :8].mean() < 0.5 * explored[28:36, 8:16].mean()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("quik", "unknown recipe 'quik'"),
        ("quick --trips 0", "trips"),
        ("quick --methods magic", "methods"),
        ("quick --world castle", "choose from flat"),
        ("quick --scene missing.glb", "no scene is at"),
        ("quick --topic /depth", "give --bag"),
        ("quick --bag missing.mcap", "there is no missing.mcap"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(refusal, tmp_path, flags, message):
    assert message in refusal("adapt", *flags.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_damaged_corrector_is_refused(tmp_path):
    PoseCorrector(np.full((3, 3), np.nan)).save(path := tmp_path / "corrector")
    with pytest.raises(RetraceError, match="holds no sound"):
        PoseCorrector.load(path)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(RetraceError, match="cannot read"):
        PoseCorrector.load(path)


def write_bag(path, poses, frames):
    """Each frame is RGB, or depth in metres."""
    store = get_typestore(Stores.ROS2_HUMBLE)

    def make(name, *fields):
        return store.types[name.replace("/", "/msg/")](*fields)

    with rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin.MCAP) as writer:
        pictures = writer.add_connection("/depth/image", "sensor_msgs/msg/Image", typestore=store)
        odometry = writer.add_connection("/odom", "nav_msgs/msg/Odometry", typestore=store)
        for index, ((x, y, yaw), frame) in enumerate(zip(poses, frames, strict=True)):
            time_ns = 10**11 + index * 250_000_000
            header = make(
                "std_msgs/Header", make("builtin_interfaces/Time", *divmod(time_ns, 10**9)), ""
            )
            kind, data = (
                ("rgb8", frame) if frame.ndim == 3 else ("16UC1", (1000 * frame).astype("<u2"))
            )
            data = data.view(np.uint8).ravel()
            image = make("sensor_msgs/Image", header, *frame.shape[:2], kind, 0, 0, data)
            turn = make("geometry_msgs/Quaternion", 0, 0, math.sin(yaw / 2), math.cos(yaw / 2))
            pose = make("geometry_msgs/Pose", make("geometry_msgs/Point", x, y, 0), turn)
            twist = make("geometry_msgs/Twist", *[make("geometry_msgs/Vector3", 0, 0, 0)] * 2)
            located = make(
                "nav_msgs/Odometry",
                *(header, "", make("geometry_msgs/PoseWithCovariance", pose, np.zeros(36))),
                make("geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
            )
            for connection, message in ((pictures, image), (odometry, located)):
                writer.write(connection, time_ns, store.serialize_cdr(message, message.__msgtype__))


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """It drives a route out and back three times. Its odometry veers, and overstates turns."""
    rng = np.random.default_rng(0)
    with training_venues(AdaptRecipe())[0].opened() as ground:
        route = Teacher((5, 6)).drive(Planner(ground.body.floor, 0.33), ground.body, rng)[::2]
        out, about = relative(route[:-1], route[1:]), np.tile([0, 0, math.pi / 30], (30, 1))
        back = relative(route[1:], route[:-1])[::-1] * (-1, -1, 1)
        steps = np.vstack([leg for s in (1, -1, 1) for leg in (out, s * about, back, s * about)])
        poses = chain(steps)
        views = [
            ground.scene.render_with_depth(pose, ROBOT_CAMERA, Lighting())
            for pose in compose(route[0], poses)
        ]
    depths_m = [depth * rng.normal(1, 0.005, depth.shape) for _, depth in views]
    odometry = chain(steps * (1.02, 1, 1.06) + np.outer(steps[:, 0], [0, 0, 0.05]))
    write_bag(bag := tmp_path_factory.mktemp("robot") / "bag", odometry, depths_m)
    return SimpleNamespace(bag=bag, poses=poses, odometry=odometry, depths_m=depths_m, views=views)


def test_a_bag_gives_a_corrector_that_tracks_the_robot(robot, cli, refusal, tmp_path):
    command = "adapt", "quick", "--bag", robot.bag, "--out", tmp_path, "--iterations", 60
    assert "--camera-height-m" in refusal(*command)
    assert "--hfov" in refusal(*command, "--camera-height-m", 0.6)
    result = cli(*command, "--camera-height-m", 0.6, "--hfov", 87, "--warm-up", 30)
    assert (result["trips"], result["default"]) == (5, "calibrated_matching")
    assert "ground_truth" not in result["methods"]
    assert (tmp_path / "map.pgm").read_bytes() != (tmp_path / "map-before.pgm").read_bytes()

    tracker = Tracker(PoseCorrector.load(result["corrector"]))
    tracked = np.array(list(map(tracker.update, robot.odometry, robot.depths_m)))
    before_m, after_m = (
        np.hypot(*(p - robot.poses)[:, :2].T).mean() for p in (robot.odometry, tracked)
    )
    assert after_m < 0.15 < 1 < before_m
    with pytest.raises(RetraceError, match="depth as float metres"):
        tracker.update((9, 9, 0), np.zeros((90, 160), np.uint16))

    script = (
        "import sys, numpy; from retrace.mapping.tracker import PoseCorrector, Tracker\n"
        "Tracker(PoseCorrector.load(sys.argv[1])).update((0, 0, 0), numpy.ones((90, 160)))\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, result["corrector"]]).returncode == 0


def test_a_bag_that_shows_nothing_or_was_recorded_again_is_refused(robot, refusal, tmp_path):
    command = "adapt", "quick", "--bag", tmp_path / "bag", "--out", tmp_path / "out"
    for frames, cause in ((-1, "nothing in common"), (-2, "bag_contents")):
        shutil.rmtree(tmp_path / "bag", ignore_errors=True)
        write_bag(
            tmp_path / "bag", robot.odometry[:frames], [0 * d for d in robot.depths_m[:frames]]
        )
        assert cause in refusal(*command, "--camera-height-m", 0.6, "--hfov", 87)


def test_a_saved_corrector_redraws_pictures_as_its_bag_was_redrawn(tmp_path):
    lens = Calibration(160, 90, 90.0, 90.0, 92.0, 45.0, (0.1, 0.0, 0.0, 0.0))
    camera, depth_m = Camera(lens.hfov_deg, 0.6, 0, 128, 72), np.full((90, 160), 3, np.float32)
    depth_m[:, 100:] = 1
    PoseCorrector(camera=camera, lens=lens).save(tmp_path / "corrector")
    live, plain = (
        eyes(PoseCorrector.load(tmp_path / "corrector")),
        eyes(PoseCorrector(camera=camera)),
    )
    assert set(lens.undistort(depth_m).ravel()) == {1, 3}
    assert np.array_equal(live(depth_m), plain(lens.undistort(depth_m)))
    assert not np.array_equal(live(depth_m), plain(depth_m))


def test_a_turn_and_a_half_is_one_about_turn_and_a_sideways_move_is_a_step():
    leg = np.tile([0.25, 0, 0], (12, 1))
    steps = np.vstack([leg, np.tile([0, 0, math.pi / 18], (54, 1)), leg])
    (trip,) = round_trips(Run(np.zeros((79, 64, 64, 2), np.uint8), steps, actions_in(steps)), 100)
    assert trip.odometry[trip.turn, 0] == 0
    assert is_step(np.array([0, 0.25, 0]))


def test_a_colour_bag_gives_a_corrector_with_its_own_mapper(robot, cli, tmp_path):
    write_bag(tmp_path / "bag", robot.odometry, [rgb for rgb, _ in robot.views])
    flags = "--mapper rgb --pretraining-runs 1 --pretraining-iterations 200 --methods constant"
    flags = f"{TINY} {flags} --camera-height-m 0.6 --hfov 87".split()
    result = cli("adapt", "quick", *flags, "--bag", tmp_path / "bag", "--out", tmp_path / "out")
    assert (result["trips"], result["default"]) == (5, "constant")
    tracker = Tracker(PoseCorrector.load(result["corrector"]))
    assert tracker.update(robot.odometry[0], robot.views[0][0]).tolist() == [0, 0, 0]
    with pytest.raises(RetraceError, match="takes RGB uint8"):
        tracker.update((9, 9, 0), robot.depths_m[0])


def test_a_drive_that_never_turns_about_is_refused():
    steps = np.tile([0.25, 0, 0.1], (80, 1))
    with pytest.raises(RetraceError, match="no round trip"):
        round_trips(Run(np.zeros((81, 64, 64, 2), np.uint8), steps, actions_in(steps)), 100)


def test_depth_is_read_in_metres_however_it_was_sent():
    depth_m, preamble = np.array([[0, 2.0]]), struct.pack("<iff", 0, 10100, -1009)

    def raw(encoding, values):
        big = values.dtype.byteorder == ">"
        return SimpleNamespace(
            encoding=encoding, height=1, width=2, step=0, is_bigendian=big, data=values.tobytes()
        )

    def packed(encoding, values):
        png = cv2.imencode(".png", np.array(values, np.uint16))[1].tobytes()
        return SimpleNamespace(format=f"{encoding}; compressedDepth png", data=preamble + png)

    for message in (
        raw("16UC1", (1000 * depth_m).astype(">u2")),
        raw("32FC1", depth_m.astype("<f4")),
        packed("16UC1", 1000 * depth_m),
        packed("32FC1", [[0, 10100 / 2 - 1009]]),
    ):
        assert to_depth_m(message)[0] == pytest.approx([np.nan, 2], nan_ok=True)
    with pytest.raises(RetraceError, match="--mapper rgb"):
        to_depth_m(raw("rgb8", np.zeros(6, np.uint8)))
