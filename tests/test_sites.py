import gzip
import json

import numpy as np
import pytest
import trimesh

from drives import room
from houses import OFFSET_M, UPSTAIRS_M, episode, house, in_house, sites_of, write_episodes
from retrace import RetraceError
from retrace.evaluation.suite import plan_jobs
from retrace.sim import pointnav
from retrace.sim.body import Body
from retrace.sim.catalogue import open_scene
from retrace.sim.planner import Planner
from retrace.sim.scene import Camera, Lighting
from retrace.sim.sites import Site, Sources
from retrace.sim.teacher import Teacher
from retrace_rpc import wire_trials


@pytest.fixture
def data_set(tmp_path):
    """HM3D's layout. Each scene has episodes downstairs, upstairs, and from one to the other."""
    for name in "AB":
        scene_id = f"hm3d/val/0-{name}/{name}.basis.glb"
        house(tmp_path / "scenes" / scene_id, up="z")
        legs = [((-3, 0, -1.5), (3, 0, -1.5), 90), ((-3, UPSTAIRS_M, 2), (-1, UPSTAIRS_M, 2), -90)]
        legs += [((-3, 0, 0), (3, UPSTAIRS_M, 0))]
        episodes = [episode(f"data/scene_datasets/{scene_id}", *leg) for leg in legs]
        write_episodes(tmp_path / f"val/content/{name}.json.gz", episodes)
    return Sources(
        scene=tmp_path / "scenes", pointnav=write_episodes(tmp_path / "val/val.json.gz", [])
    )


@pytest.mark.parametrize(
    ("up", "scale", "offset_m"),
    [("z", 1, OFFSET_M), ("y", 1000, OFFSET_M), ("z", 1, (4e5, 80, -6e6))],
)
def test_floors_are_found_whatever_the_axes_units_and_origin(up, scale, offset_m, tmp_path):
    path = house(tmp_path / "a.glb", up=up, scale=scale, offset_m=offset_m)
    sites = sites_of(path, scale=1 / scale)
    assert [site.floor_m - offset_m[1] for site in sites] == pytest.approx(
        [0, UPSTAIRS_M], abs=1e-3
    )
    assert sites_of(path, scale=1 / scale, floor=1) == sites[1:]
    scene, pose = open_scene(sites[1]), np.append(in_house((0.13, -1), offset_m), 0)
    assert scene.floor_map(0.6).clearance_at(pose) == pytest.approx(1.37, abs=0.03)
    depth_m = scene.render_with_depth(pose, Camera(), Lighting())[1]
    assert depth_m[89, 160] == pytest.approx(1.37, abs=0.01)


@pytest.mark.parametrize("scale", [1000, 100, 0.01])
def test_a_scene_of_absurd_size_is_told_its_scale(scale, tmp_path):
    room().apply_scale(scale).export(tmp_path / "a.glb")
    with pytest.raises(RetraceError, match=f"--scale {1 / scale:g}$"):
        sites_of(tmp_path / "a.glb")


def test_a_scene_that_stands_either_way_up_asks_which(tmp_path):
    slabs = [((8, 2.5, 0.1), (0, 1.25, z)) for z in (-1.25, 1.25)]
    slabs += [((8, 0.1, 2.5), (0, y, 0)) for y in (0, 2.5)]
    move = trimesh.transformations.translation_matrix
    trimesh.Scene([trimesh.creation.box(size, move(at)) for size, at in slabs]).export(
        tmp_path / "a.glb"
    )
    with pytest.raises(RetraceError, match="--up y or --up z"):
        sites_of(tmp_path / "a.glb")
    assert sites_of(tmp_path / "a.glb", up="z")


def test_a_rough_and_sagging_scanned_floor_is_free_but_for_what_stands_on_it(rng, tmp_path):
    x, z = np.meshgrid(np.linspace(-4, 4, 161), np.linspace(-3, 3, 121))
    y = 0.05 * np.sin(x) + 0.01 * z + rng.normal(0, 0.006, x.shape)
    at = np.arange(x.size).reshape(x.shape)[:-1, :-1].reshape(-1, 1, 1)
    faces = (at + np.array([(0, 1, 161), (1, 162, 161)])).reshape(-1, 3)
    scene = room(floor=False, boxes=[((1, 0.2, 1), (0, 0.1, -1.5))])
    scene.add_geometry(trimesh.Trimesh(np.dstack([x, y, z]).reshape(-1, 3), faces))
    scene.export(tmp_path / "a.glb")
    (site,) = sites_of(tmp_path / "a.glb")
    spots_m = np.array([(0, 0.5), (1.6, -1.5), (-1.6, -1.5), (0.5, 1.5)])
    clearance_m = open_scene(site).floor_map(0.6).clearance_at(spots_m)
    assert clearance_m == pytest.approx([0.5, 1.45, 1.45, 0], abs=0.06)


def test_the_teacher_drives_an_episode_from_its_start_pose_to_its_goal(data_set, rng):
    down, up = data_set.sites()[:2]
    assert Site(**json.loads(down.model_dump_json())) in {down}
    assert down.with_episodes(1, 3).episodes == (*down.episodes[1:], *down.episodes)
    for site, start, goal, yaw in ((up, (-3, -2), (-1, -2), 0), (down, (-3, 1.5), (3, 1.5), np.pi)):
        body = Body(open_scene(site).floor_map(0.6), 0.18)
        planner = Planner(body.floor, 0.33)
        poses = Teacher().drive(planner, body, rng, site.episode(0))
        assert poses[[0, -1], :2] == pytest.approx(in_house([start, goal]), abs=0.15)
        assert np.cos(poses[0, 2] - yaw) == pytest.approx(1)
    assert Teacher().drive(planner, body, rng, down.episode(1)) is None  # It needs the stairs.


def test_routes_are_spread_over_scenes_and_repeat_no_episode(data_set):
    assert [job.scene.name for job in plan_jobs(data_set, routes=2)] == [
        "A.basis.glb",
        "B.basis.glb",
    ]
    jobs = plan_jobs(data_set, routes=50)
    assert sorted(index for job in jobs for index in job.indices) == list(range(6))
    assert len({(job.scene.path, each) for job in jobs for each in job.scene.episodes}) == 6


def test_an_evaluation_drives_episodes(data_set, cli, tmp_path):
    flags = "--scene", *data_set.scene, "--episodes", data_set.pointnav, "--floor", 0
    summary = cli("eval", *flags, "--routes", 1, "--workers", 1, "--out", tmp_path)
    assert (summary["routes"], summary["skipped"]) == (1, 0)
    assert "A.basis.glb" in (tmp_path / "report.html").read_text()


def test_a_job_crosses_the_wire_whole_and_stays_in_the_workers_folder(data_set, tmp_path):
    sent = plan_jobs(data_set, routes=6, remote=True)
    taken = [wire_trials.unpack_job(wire_trials.pack_job(job), tmp_path / "scenes") for job in sent]
    assert taken == plan_jobs(data_set, routes=6)
    for name in ("../val/val.json.gz", "hm3d/../../val", str(tmp_path)):
        with pytest.raises(RetraceError, match="cannot name a scene"):
            wire_trials.unpack_site(wire_trials.pack_site(Site(path=name)), tmp_path / "scenes")


@pytest.mark.parametrize(
    ("name", "count"),
    [("pointgoal_gibson.val_mini", 30), ("pointgoal_gibson_v2/val_mini/val_mini", 213)],
)
def test_published_episodes_are_read(name, count, shared_data):
    sources = Sources(pointnav=f"{shared_data}/habitat-pointnav/{name}.json.gz")
    sites = sources.sites(remote=True)
    assert sum(len(site.episodes) for site in sites) == count
    assert sites[0].path == "gibson/Greigsville.glb"
    with pytest.raises(RetraceError, match=r"need the scene gibson/Greigsville\.glb"):
        sources.sites()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"episodes": []}', "no episodes"),
        ("[]", "list named `episodes`"),
        (json.dumps({"episodes": [episode("a.glb", (np.nan, 0, 0), (0, 0, 0))]}), "start_position"),
        (" " * 2000, "over the limit"),
    ],
    ids=["empty", "no object", "not a number", "too large"],
)
def test_bad_episodes_are_refused(text, cause, monkeypatch, tmp_path):
    monkeypatch.setattr(pointnav, "MAX_JSON_BYTES", 1000)
    (tmp_path / "e.json.gz").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(RetraceError, match=cause):
        Sources(pointnav=str(tmp_path / "e.json.gz")).sites()


def test_generated_worlds_never_stand_in_for_scenes(refusal, tmp_path):
    assert Sources().sites() == []
    assert "give --scene" in refusal("eval", "--simulator", "habitat")
    assert "no scene is at" in refusal("eval", "--scene", tmp_path)
    assert "no floor 2" in refusal("eval", "--scene", house(tmp_path / "a.glb"), "--floor", 2)
