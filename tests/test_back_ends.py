"""One contract for every back end: ours, Habitat's double, and Habitat wherever it imports."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import habitat_double
from drives import TINY_FAINT
from houses import episode, house, in_house, sites_of, write_episodes
from retrace import RetraceError
from retrace.evaluation.suite import plan_jobs
from retrace.sim import habitat
from retrace.sim.catalogue import open_scene
from retrace.sim.contract import check_scene
from retrace.sim.renderer import MeshScene
from retrace.sim.scene import Camera, Lighting
from retrace.sim.sites import Sources
from retrace.training.shards import read_shard

SMALL = Camera(90, 0.45, 0, 48, 27)


@pytest.fixture
def double(monkeypatch):
    monkeypatch.setitem(sys.modules, "habitat_sim", habitat_double)
    monkeypatch.setitem(sys.modules, "habitat_sim.utils.common", habitat_double.utils.common)
    monkeypatch.setattr(habitat_double, "living", [])
    monkeypatch.setattr(habitat, "_HELD", threading.local())


@pytest.fixture(params=["builtin", "double", "habitat"])
def simulator(request):
    if request.param == "double":
        request.getfixturevalue("double")
    elif request.param == "habitat":
        pytest.importorskip("habitat_sim")
    return request.param.replace("double", "habitat")


def failures(site):
    return [(name, detail) for name, ok, detail in check_scene(site) if not ok]


@pytest.mark.parametrize("up", ["y", "z"])
def test_a_back_end_keeps_the_contract_on_each_floor(simulator, up, tmp_path):
    sites = sites_of(house(tmp_path / "a.glb", up=up), simulator=simulator)
    spots_m = in_house([(0.5, 1.5), (2.5, -1), (0, 0.5), (-3.5, 0), (9, 0)])
    for site, expected_m in zip(
        sites, ([0, 1.45, 0.5, 0.45, 0], [1.45, 0, 1.8, 0.45, 0]), strict=True
    ):
        assert failures(site) == []
        clearance_m = open_scene(site).floor_map(0.6).clearance_at(spots_m)
        assert clearance_m == pytest.approx(expected_m, abs=0.07)


def test_a_back_end_shows_things_where_they_are_as_the_camera_changes(simulator, tmp_path):
    scene = open_scene(sites_of(house(tmp_path / "a.glb", up="z"), simulator=simulator)[0])
    pose = np.append(in_house((-2, 0)), 0)
    rgb, depth_m = scene.render_with_depth(pose, SMALL, Lighting())
    assert depth_m[13, 24] == pytest.approx(5.95, abs=0.01)
    assert rgb[13, [24, 5]].argmax(1).tolist() == [0, 2]  # The red wall ahead, the blue block left.
    # With its right side straight down, what was on the left is at the bottom.
    rgb = scene.render(pose, Camera(90, 0.45, 0, 40, 40, 90), Lighting())
    assert rgb[[20, 35], 20].argmax(1).tolist() == [0, 2]


def test_a_generated_world_keeps_the_contract():
    assert failures(3) == []


def test_the_contract_catches_a_wrong_axis(double, monkeypatch, tmp_path):
    site = sites_of(house(tmp_path / "a.glb", offset_m=(0, 0, 1)), simulator="habitat")[0]
    monkeypatch.setattr(habitat, "HABITAT_FROM_WORLD", np.array([[-1, 0, 0], [0, 0, 1], [0, 1, 0]]))
    assert "axes" in dict(failures(site))


def test_the_contract_catches_a_batch_out_of_order(monkeypatch):
    batch = MeshScene.render_batch
    monkeypatch.setattr(MeshScene, "render_batch", lambda *args, **kw: batch(*args, **kw)[::-1])
    assert "batch" in dict(failures(3))["pictures"]


def test_habitat_serves_open_scenes_in_turn_to_any_thread(double, tmp_path):
    paths = [house(tmp_path / f"{x}.glb", offset_m=(x, 0, 0)) for x in (0, 1)]
    scenes = [open_scene(sites_of(path, simulator="habitat")[0]) for path in paths]

    def wall_m(scene):
        return scene.render_with_depth(np.zeros(3), SMALL, Lighting())[1][13, 24]

    assert wall_m(scenes[1]) == pytest.approx(4.95)
    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(wall_m, 2 * scenes)) == pytest.approx([3.95, 4.95] * 2)


def test_what_habitat_cannot_do_is_refused_by_name(double, tmp_path):
    sources = Sources(scene=house(tmp_path / "a.glb"), simulator="habitat", floor=0)
    (site,) = sources.sites()
    with pytest.raises(RetraceError, match="crates and people"):
        open_scene(site).render(np.zeros(3), SMALL, Lighting(), [object()])
    with pytest.raises(RetraceError, match="adds things"):
        plan_jobs(sources, suite="crate")
    with pytest.raises(RetraceError, match="--scale"):
        open_scene(site.but(scale=2))


def test_a_missing_habitat_names_the_fix(monkeypatch, refusal, tmp_path):
    monkeypatch.setitem(sys.modules, "habitat_sim", None)
    flags = "--simulator", "habitat", "--scene", house(tmp_path / "a.glb"), "--out", tmp_path
    assert "Habitat does not import" in refusal("demo", *flags)


def test_the_doctor_checks_a_scene_and_its_episodes(simulator, cli, tmp_path):
    house(tmp_path / "a.glb", up="z")
    file = write_episodes(tmp_path / "e.json.gz", [episode("a.glb", (-3, 0, 0), (3, 0, 0))])
    checks = cli("doctor", "--simulator", simulator, "--episodes", file)["checks"]
    assert [check["name"] for check in checks] == [
        "floor",
        "pictures",
        "camera",
        "axes",
        "episodes",
    ]


def test_the_papers_recipe_trains_on_episodes_in_a_back_end(simulator, tmp_path, cli):
    house(tmp_path / "a.glb", up="z")
    legs = [episode("a.glb", (-3, 0, z), (3, 0, -1.5)) for z in (-1.5, 2, 0, -2)]
    flags = "--scene", tmp_path, "--pointnav", write_episodes(tmp_path / "train.json.gz", legs)
    cli("train", "paper", *TINY_FAINT, *flags, "--simulator", simulator, "--out", tmp_path / "run")
    drives = [e.repeat for s in sorted(tmp_path.glob("run/shards/*")) for e in read_shard(s)]
    drives.sort(key=lambda drive: drive.poses[0, 1])
    assert all(np.isnan(d.ranges_m).all() and not d.depths_m.any() for d in drives)  # Never used.
    starts_m = in_house([(-3, -2), (-3, 0), (-3, 1.5), (-3, 2)])
    assert np.array([d.poses[0, :2] for d in drives]) == pytest.approx(starts_m, abs=0.15)
    assert np.abs([d.poses[-1, :2] - in_house((3, 1.5)) for d in drives]).max() < 0.3


def test_an_episode_that_starts_on_the_stairs_ends_neither_training_nor_evaluation(tmp_path, cli):
    house(tmp_path / "a.glb", up="z")
    legs = [episode("a.glb", (-3, up_m, 0), (3, 0, -1.5)) for up_m in (0, 1.7)]
    flags = "--scene", tmp_path, "--pointnav", write_episodes(tmp_path / "train.json.gz", legs)
    summary = cli("eval", *flags, "--routes", 2, "--workers", 1, "--out", tmp_path)
    assert (summary["routes"], summary["skipped"]) == (1, 1)
    flags = *flags, "--simulator", "builtin", "--rounds", 1, "--worlds", 2, "--episodes", 1
    cli("train", "paper", *TINY_FAINT, *flags, "--out", tmp_path / "run")
    assert sorted(len(read_shard(shard)) for shard in tmp_path.glob("run/shards/*")) == [0, 1]


def test_the_matcher_trains_in_habitat_without_the_things_that_it_cannot_draw(
    double, tmp_path, cli
):
    flags = "--rounds 1 --worlds 1 --epochs 0.1 --validation-routes 1 --workers 1 --floor 0"
    flags = *flags.split(), "--scene", house(tmp_path / "a.glb", up="z"), "--out", tmp_path / "run"
    assert cli("train", "smoke", "--simulator", "habitat", *flags)["samples"] > 100


def test_adaptation_explores_in_habitat(double, tmp_path, cli):
    flags = "--trips 2 --runs 1 --steps 50 --run-steps 20 --explorations 0 --workers 1 --floor 0"
    flags = *flags.split(), "--scene", house(tmp_path / "a.glb", up="z"), "--out", tmp_path / "run"
    methods = "--methods", "unadapted,calibrated_matching"
    rows = cli("adapt", "quick", "--simulator", "habitat", *flags, *methods)["methods"]
    assert rows["calibrated_matching"]["position_error_m"] < rows["unadapted"]["position_error_m"]
