"""Files that each format version wrote. They must open for good: add to them, and change none."""

from pathlib import Path

import numpy as np
import pytest

import retrace
from retrace.mapping.corrector import PoseCorrector
from retrace.navigation.bundle import Bundle
from retrace.registry.store import Store
from retrace.registry.versions import Registry
from retrace.robot.drives import list_drives
from retrace.training.datasets.gnm import find_trajectories
from retrace.training.log import RunLog
from retrace.training.shards import read_shard

FORMAT_1 = Path(__file__).parent / "data" / "format-1"


def test_a_route_opens_whole():
    route = retrace.Route.load(FORMAT_1 / "short.route")
    assert (route.frames, route.source_indices, route.camera.hfov_deg) == (4, (0, 2, 3), 90)
    assert route.picture(2).shape == (36, 64, 3)


def test_a_shard_opens_whole():
    (episode,) = read_shard(FORMAT_1 / "short.shard")
    assert (len(episode.taught.jpegs), len(episode.repeat.jpegs)) == (2, 2)
    assert episode.waypoints.shape == (2, 5, 3)
    assert episode.repeat.camera.width_px == 256
    assert episode.repeat.mounts[1, 0] == pytest.approx(episode.repeat.camera.height_m)
    assert np.isnan(episode.repeat.ranges_m).all()  # Which training passes over.


def test_a_run_log_opens_whole():
    log = RunLog.parse((FORMAT_1 / "run.json").read_text(), "run.json")
    assert [done.student_share for done in log.rounds] == pytest.approx([0, 0.2])
    assert log.recipe.worlds == 2


def test_a_registry_and_its_bundle_open_whole():
    registry = Registry(Store(str(FORMAT_1 / "registry")))
    version = registry.get("best")
    assert (version.recipe, registry.score(version).success) == ({"seed": 7}, 0.9)
    bundle = Bundle(FORMAT_1 / "registry" / "bundles" / version.id)
    assert (bundle.id, bundle.files()) == (version.id, dict(registry.files(version)))


def test_a_shard_with_obstacles_opens_whole():
    (episode,) = read_shard(FORMAT_1.with_name("format-2") / "short.shard")
    assert episode.repeat.ranges_m[episode.repeat.is_new].tolist() == [0.5, 0.5]


def test_a_robots_run_log_opens_whole():
    ((log, drive),) = list_drives(FORMAT_1 / "drives")
    assert (drive.reason, drive.robot.max_speed_m_s) == ("someone pressed stop", 0.2)
    assert len(retrace.replay(retrace.Route.load(FORMAT_1 / "short.route"), log)) == 2


def test_a_pose_corrector_opens_whole():
    corrector = PoseCorrector.load(FORMAT_1 / "corrector.safetensors")
    assert (corrector.per_action[1, 2], corrector.spread[0, 0]) == (0.05, 0.01)
    assert corrector.camera.height_m == 1.25


def test_a_dataset_opens_whole():
    (drive,) = find_trajectories([FORMAT_1 / "dataset"])
    assert (drive.hfov_deg, drive.simulated, drive.picture(1).shape) == (90, True, (16, 16, 3))
    assert drive.poses()[:, 0].tolist() == [0, 0.1]
