"""Training on recorded drives: alone, mixed with simulation, and from a user's bag."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from drives import TINY_FAINT
from retrace.navigation.bundle import Bundle
from retrace.training.datasets.trajectory import write_trajectory
from retrace.training.learner import Learner
from retrace.training.recorded import plan_packing
from retrace.training.run import RunFolder
from retrace.training.shards import read_shard
from test_datasets import ODOMETRY, TIMES_S, write_bag

REAL = "train", "paper-real", *TINY_FAINT, "--rounds", 1, "--worlds", 0


def straight(folder, step_m, frames):
    write_trajectory(folder, np.arange(len(frames))[:, None] * (step_m, 0, 0), frames)


def test_every_datasets_steps_are_scaled_to_one_pace(drive, tmp_path, cli):
    for name, step_m in (("tartan_drive", 0.72), ("go_stanford", 0.12)):
        straight(tmp_path / "data" / name / "a", step_m, drive.frames[:20])
    trained = cli(*REAL, "--drives", tmp_path / "data", "--out", tmp_path / "run")
    assert trained["samples"] == 15 + 12  # TartanDrive's last three are left out.
    (shard,) = tmp_path.glob("run/shards/*")
    for episode in read_shard(shard):
        assert episode.waypoints[0, :, 0] == pytest.approx(0.075 * np.arange(1, 6))


def test_bad_drives_are_named(drive, tmp_path, refusal):
    assert "absent" in refusal(*REAL, "--drives", tmp_path / "absent", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    straight(tmp_path / "data/a", 0.1, drive.frames[:20])
    flags = "--drives", tmp_path / "data", "--out", tmp_path / "run"
    assert "--drives-hfov-deg" in refusal("train", "mixed", *flags)
    assert not (tmp_path / "run").exists()
    (tmp_path / "data/a/7.jpg").unlink()
    assert "a: 7.jpg: it is missing" in refusal(*REAL, *flags)


def test_a_bag_that_is_recorded_again_is_read_again(tmp_path):
    def planned():
        (packing,) = plan_packing([bag], RunFolder(tmp_path / "run"), 90, for_matcher=True)
        return packing

    bag = write_bag(tmp_path / "a.bag", TIMES_S, ODOMETRY)
    first = planned()
    assert planned().shard == first.shard
    shutil.rmtree(bag)
    write_bag(bag, TIMES_S[:35], ODOMETRY)
    assert planned().shard != first.shard
    assert len(planned().trajectories[0].poses()) < len(first.trajectories[0].poses())


def test_mixed_fine_tunes_the_shipped_model_on_a_bag_and_in_simulation(tmp_path, cli, monkeypatch):
    recorded, load = [], Learner._load
    monkeypatch.setattr(
        Learner,
        "_load",
        lambda self, batch: recorded.append(not batch.depths_m.any()) or load(self, batch),
    )
    bag = write_bag(tmp_path / "a.bag", TIMES_S, ODOMETRY)
    flags = "--rounds 1 --worlds 1 --episodes 2 --epochs 1 --batch 4 --validation-routes 0"
    flags = *flags.split(), "--drives", bag, "--drives-hfov-deg", 90, "--out", tmp_path / "run"
    model = cli("train", "mixed", *flags)["model"]
    assert 0.1 < np.mean(recorded) < 0.5
    before, after = (
        safetensors.numpy.load(Bundle(each).read("weights.safetensors")) for each in (None, model)
    )
    name = "matcher.describe.weight"
    assert 0 < np.abs(after[name] - before[name]).mean() < 0.1 * np.abs(before[name]).mean()
