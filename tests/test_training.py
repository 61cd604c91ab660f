import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from retrace import Model, RetraceError
from retrace.navigation.bundle import SHIPPED
from retrace.routes import pictures
from retrace.training import dagger
from retrace.training.collect import Task, collect
from retrace.training.learner import Learner
from retrace.training.losses import MATCHED, _point_matches
from retrace.training.pool import Pool
from retrace.training.recipes import Recipe, load_recipe
from retrace.training.run import RunFolder
from retrace.training.shards import TokenCache, count_samples, read_shard


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collection")
    task = Task(
        900_006, 3, SHIPPED, 0.5, 0.7, folder / "a.shard", TokenCache(folder / "tokens", 10**9)
    )
    collect(task)
    return task


@pytest.fixture(scope="module")
def pool(task):
    return Pool([task.shard], task.cache, Model.shared(), 10**8)


def test_the_student_takes_over_as_in_the_authors_code():
    assert [Recipe().student_share(r) for r in (0, 1, 9)] == pytest.approx(
        [0, 0.2, 0.866], abs=1e-3
    )


def test_a_shard_holds_whole_episodes_that_student_and_oracle_shared(task):
    episodes = read_shard(task.shard)
    assert len(episodes) == 3
    for episode in episodes:
        repeat = episode.repeat
        assert (
            len(repeat.jpegs)
            == len(repeat.poses)
            == len(episode.waypoints)
            == len(episode.commands)
        )
        assert repeat.arcs_m[0] < 0.7
        assert repeat.arcs_m.max() > episode.taught.arcs_m[-1] - 0.1
        driven_m = np.linalg.norm(np.diff(repeat.poses[:, :2], axis=0), axis=1)[~episode.shoved[1:]]
        assert driven_m.max() < 0.12
    assert 0.35 < np.concatenate([episode.by_student for episode in episodes]).mean() < 0.65


def test_a_hard_task_lifts_the_view_of_a_robot_taught_by_phone(task, tmp_path):
    hard = replace(task, world=900_009, episodes=4, shard=tmp_path / "h.shard", hard=True)
    episodes = read_shard(collect(hard))
    lifted = [
        e for e in episodes if e.repeat.mounts[0, 1] > np.radians(e.repeat.camera.pitch_deg + 5)
    ]
    assert lifted
    for episode in lifted:
        assert episode.repeat.camera.hfov_deg < 90
        assert pictures.decode(episode.repeat.jpegs[0]).shape == (126, 224, 3)


def test_only_the_last_of_several_rounds_of_the_matcher_is_hard():
    recipe = load_recipe("default")
    assert [recipe.worlds_in(index) for index in range(5)] == [140, 140, 140, 140, 420]
    assert recipe.steps_in(4, 6400) == 2 * recipe.steps_in(3, 6400)
    assert not load_recipe("default", rounds=1).is_hard(0)
    assert not load_recipe("default", architecture="faint").is_hard(4)


def test_a_hard_round_learns_from_its_own_worlds_and_counts_all(tmp_path, monkeypatch):
    pools, make = [], dagger.Pool
    monkeypatch.setattr(
        dagger, "Pool", lambda shards, *a, **k: pools.append((shards, k)) or make(shards, *a, **k)
    )
    sizes = {"worlds": 1, "episodes": 1, "epochs": 0.1, "validation_routes": 0, "workers": 1}
    log = dagger.train(Recipe(rounds=2, hard_round=2, **sizes), tmp_path).log
    assert [(sorted(s.stem for s in shards), given["hard"]) for shards, given in pools] == [
        (["00-00000"], False),
        (["01-00000", "01-00001"], True),
    ]
    assert log.rounds[-1].samples == sum(map(count_samples, tmp_path.glob("shards/*")))


def test_the_token_cache_finds_the_room_of_deleted_files(task, tmp_path):
    cache, model = TokenCache(tmp_path, 10**9), Model.shared()
    cache.put(task.shard, model, np.zeros((300, 60, 192), np.int8))
    assert cache.room_bytes() < 10**9 - 3e6
    cache.path(task.shard, model).unlink()
    cache.recount()
    assert cache.room_bytes() == 10**9


def test_a_large_batch_in_parts_gives_nearly_the_loss_of_the_whole(pool, monkeypatch):
    batch, recipe = pool.draw(np.random.default_rng(0), 32), Recipe(device="cpu")
    (whole,) = Learner(recipe).steps([batch], [0])
    monkeypatch.setattr("retrace.training.learner.CPU_PICTURES", 16)
    assert (learner := Learner(recipe))._parts(batch) == 2
    assert next(learner.steps([batch], [0])) == pytest.approx(whole, rel=0.03)


def test_a_task_done_twice_gives_the_same_shard(task, tmp_path):
    assert (
        collect(replace(task, shard=tmp_path / "b.shard")).read_bytes() == task.shard.read_bytes()
    )


def test_a_student_action_that_would_collide_is_not_taken(task, tmp_path, monkeypatch):
    monkeypatch.setattr(Model.shared(), "controller", lambda *_: (400.0, 0.0))
    (episode,) = read_shard(
        collect(replace(task, episodes=1, student_share=1, shard=tmp_path / "c.shard"))
    )
    assert not episode.by_student.any()
    assert episode.commands[:, 0].max() <= 0.3


def test_each_frame_is_encoded_once_and_a_lost_cache_comes_back(task, tmp_path, monkeypatch):
    model = Model.shared()
    again = TokenCache(tmp_path, 0).get(task.shard, model)
    assert not list(tmp_path.iterdir())  # It had no budget.
    monkeypatch.setattr(Model, "encode", None)
    assert np.abs(task.cache.get(task.shard, model).astype(int) - again).max() <= 1


def test_the_cache_stops_at_its_budget_whoever_fills_it(tmp_path):
    for name in "abcd":  # Each worker process has its own copy.
        cache = TokenCache(tmp_path, 2_500_000)
        cache.put(Path(name), Model.shared(), np.zeros(10**6, np.int8))
    assert sorted(path.stem for path in tmp_path.glob("*/*.npy")) == ["a", "b"]


def test_the_pool_keeps_to_its_budget_whatever_is_on_disk(task):
    pool = Pool([task.shard] * 10_000, task.cache, Model.shared(), 10**7)
    assert pool._tokens.nbytes <= 10**7
    assert len(pool._frames["poses"]) <= len(pool._tokens)


def test_a_picture_matches_itself_point_for_point(pool, rng):
    batch = {name: torch.from_numpy(value) for name, value in pool.draw(rng, 8)._asdict().items()}
    batch["keyframe_poses"] *= 0
    batch["keyframe_cameras"][:] = batch["cameras"][:, None]
    usable = torch.ones_like(batch["same_world"][:, MATCHED])
    identity = 30 * torch.eye(60).expand(*usable.shape, -1, -1)
    assert _point_matches(identity, batch, usable) < 0.01
    # A keyframe turned left sees everything further right.
    batch["keyframe_poses"][..., 2] = 0.25
    right, left = (_point_matches(identity.roll(shift, -1), batch, usable) for shift in (1, -1))
    assert right < 0.7 * left


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_loss_falls(device, pool, rng):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    learner = Learner(Recipe(device=device))
    losses = list(learner.steps([pool.draw(rng, 8) for _ in range(60)], [3e-3] * 60))
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])


def test_loading_ahead_changes_no_loss_and_divergence_is_told(pool, rng):
    batches, learner = [pool.draw(rng, 2) for _ in range(4)], Learner(Recipe(device="cpu"))
    singly = [next(learner.steps([batch], [3e-3])) for batch in batches]
    assert list(Learner(Recipe(device="cpu")).steps(batches, [3e-3] * 4)) == singly
    with pytest.raises(RetraceError, match="diverged"):
        next(learner.steps([batches[0]._replace(waypoints=batches[0].waypoints * np.nan)], [3e-3]))


def test_a_run_that_is_killed_again_and_again_ends_as_one_that_was_not(tmp_path):
    def start(out):
        # Legs of ten steps, so that a tiny run has checkpoints in the middle of a round.
        script = "import sys, torch, retrace.training.dagger as d, retrace_cli.main as m;"
        script += "d.LEG_STEPS = 10; torch.set_num_threads(1); sys.exit(m.main())"
        flags = "--episodes 1 --epochs 3 --batch 8 --validation-routes 1 --workers 2 --json"
        command = [sys.executable, "-c", script, "train", "smoke", "--out", out, *flags.split()]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def log():
        return json.loads((out / "run.json").read_text())

    whole, out = json.loads(start(tmp_path / "whole").communicate()[0]), tmp_path / "killed"
    for moment in (
        lambda: any(out.glob("shards/*.shard")),
        lambda: len(log()["rounds"]) == 1 and log()["step"] >= 10,
    ):
        process = start(out)
        while not moment():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
        process.communicate(timeout=60)  # Returns only once the workers, which share the pipe, end.
        assert not (out / "model").exists()
    shutil.rmtree(out / "tokens")
    resumed = json.loads(start(out).communicate()[0])

    assert (resumed["rounds"], resumed["samples"]) == (2, whole["samples"])
    first, second = (
        Path(run["model"], "weights.safetensors").read_bytes() for run in (whole, resumed)
    )
    assert first == second
    assert log()["rounds"][0]["samples"] < log()["rounds"][1]["samples"]
    assert (out / "success.png").exists()


def test_a_folder_serves_one_run_at_a_time_and_one_recipe(tmp_path):
    def claim(folder, **settings):
        with RunFolder(folder).claimed(Recipe(**settings)):
            pass

    with (
        RunFolder(tmp_path / "run").claimed(Recipe()),
        pytest.raises(RetraceError, match="another run"),
    ):
        claim(tmp_path / "run")
    claim(tmp_path / "run", workers=7)
    with pytest.raises(RetraceError, match="seed = 0, not 1"):
        claim(tmp_path / "run", seed=1)
    with pytest.raises(RetraceError, match="other files"):
        claim(tmp_path)


def test_flags_win_over_a_config_saved_on_windows(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbfrounds = 7\r\nbeta = 0.5\r\n")
    recipe = load_recipe("quick", tmp_path / "a.toml", beta="0.25")
    assert (recipe.rounds, recipe.beta, recipe.worlds) == (7, 0.25, load_recipe("quick").worlds)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("round = 2", "'round'"),
        ("beta = 2", "beta"),
        ("rounds: 2", "line 1"),
        ("rounds = true", "rounds: .*true or false"),
        ("", "empty"),
    ],
)
def test_a_bad_config_names_its_fault(text, cause, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(RetraceError, match=cause):
        load_recipe("quick", tmp_path / "a.toml")
