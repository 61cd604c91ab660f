"""The papers' policies through our training loop and Navigator, and the studies of them."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import retrace
from retrace import Model, Navigator, RetraceError
from retrace.models.design import ARCHITECTURES
from retrace.navigation.control import RobotProfile, head_for
from retrace.navigation.subgoals import Nodes, PlaceFilter
from retrace.routes.frames import Frame
from retrace.studies.arms import SIZES
from retrace.studies.catalogue import STUDIES
from retrace.studies.run import judge
from retrace.training.clips import HINDSIGHT_FRAMES, Clips
from retrace.training.collect import Task, collect
from retrace.training.dagger import _rate
from retrace.training.learner import Learner
from retrace.training.recipes import RECIPES, load_recipe
from retrace.training.shards import TokenCache, read_shard
from retrace_cli.main import main


def tiny(**changes):
    return load_recipe(
        "paper", None, SIZES["smoke"], encoder="vit-tiny", places="resnet18", **changes
    )


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """Studies in one folder share their models. Theia and EigenPlaces are not fetched."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retrace.models.weights.obtainable", lambda source: False)
        yield tmp_path_factory.mktemp("studies")


@pytest.fixture(scope="module")
def faint(studies):
    assert main(["study", "dagger", "--smoke", "--workers", "1", "--out", str(studies)]) == 0
    return sorted(studies.glob("runs/faint-*/model"))[0]


@pytest.fixture(scope="module")
def task(faint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    task = Task(900_006, 2, faint, 0.5, 0.1, folder / "a.shard", TokenCache(folder, 10**9))
    collect(task)
    return task


def clips_of(task, **options):
    options = {"augment": False, "recorded": False} | options
    return Clips([task.shard], task.cache, Model.shared(task.student), 10**9, **options)


def test_the_place_filter_is_the_deployed_one_without_its_faults():
    even, place = np.full(6, 0.5), PlaceFilter()
    assert place.update(np.eye(6)[0] * 1.0000001) == 0  # A cosine that rounds above 1.
    place._belief = np.eye(6)[0]
    place.update(even)
    assert place._belief[:3] == pytest.approx([2 / 3, 1 / 3, 0])
    assert place.update(np.eye(6)[5]) < 3  # One look-alike cannot make it jump.
    assert [place.update(np.eye(6)[node]) for node in (1, 2, 2, 3, 3)][-1] == 3
    assert PlaceFilter().update(even) == 0  # Equal quantiles.


def test_the_authors_controller_saturates_and_turns_toward_what_is_behind():
    def twist(x_m, y_m):
        return head_for(np.tile([x_m, y_m, 0], (5, 1)), RobotProfile())

    assert twist(0.05, 0.005) == pytest.approx((0.2, 4 * np.arctan(0.1)))
    assert twist(0.2, -0.2) == (0.3, -0.9)
    assert twist(-0.1, 0.01) == (0, 0.9)


def test_nodes_are_as_far_apart_in_time_at_any_frame_rate(faint, drive, route):
    thrice = (rgb for rgb in drive.frames for _ in range(3))
    fast = retrace.teach(Frame(rgb, index / 12) for index, rgb in enumerate(thrice))
    fast = retrace.Route.load(fast.to_bytes())
    slow_s, fast_s = (
        Nodes(each, Model(faint)).source_indices * each.frame_period_s for each in (route, fast)
    )
    assert np.median(np.diff(slow_s)) == pytest.approx(2, abs=0.3)
    assert fast_s == pytest.approx(slow_s, abs=0.6)


def test_a_subgoal_policy_finds_its_way_along_its_own_recording(faint, drive, route):
    steps = retrace.replay(route, drive.frames + drive.frames[-1:] * 4, model=faint)
    errors = [abs(step.taught_frame - index) for index, step in enumerate(steps[:-8])]
    assert np.median(errors) <= 4
    assert steps[-1].state == "arrived"
    with pytest.raises(RetraceError, match="cannot drive in reverse"):
        Navigator(route, model=faint, reverse=True)


def test_a_sample_looks_neither_across_a_push_nor_into_another_drive(task, rng):
    drives = [(e.taught, e.repeat, e.shoved) for e in read_shard(task.shard)]
    poses = np.concatenate([f.poses for taught, repeat, _ in drives for f in (taught, repeat)])
    arcs_m = np.concatenate([f.arcs_m for taught, repeat, _ in drives for f in (taught, repeat)])
    assert any(shoved[1:].any() for *_, shoved in drives)
    batch = clips_of(task).draw(rng, 2000)
    assert np.linalg.norm(np.diff(poses[batch.history][..., :2], axis=1), axis=-1).max() < 0.08
    ahead_m = arcs_m[batch.goals] - arcs_m[batch.history[:, -1]]
    assert ahead_m.min() >= 0
    assert 0.25 < np.median(ahead_m) < ahead_m.max() < 1.5

    batch = clips_of(task, recorded=True).draw(rng, 2000)
    later = batch.goals - batch.history[:, -1]
    assert set(later) == set(range(HINDSIGHT_FRAMES + 1))
    moved_m = np.linalg.norm(poses[batch.goals, :2] - poses[batch.history[:, -1], :2], axis=1)
    assert (moved_m <= 0.08 * later).all()


def test_pictures_are_augmented_afresh_and_shared_among_samples_and_processes(task, rng):
    clips = clips_of(task, augment=True)
    batch = clips.draw(rng, 256)
    whole, halves = batch.share(0, 1), [batch.share(rank, 2) for rank in (0, 1)]
    assert len(whole["frames"]) < 2 * 256

    def pictures(share):
        return share["frames"][np.column_stack([share["seen"][share["history"]], share["goals"]])]

    assert np.array_equal(pictures(whole), np.concatenate(list(map(pictures, halves))))
    assert (pictures(whole) != pictures(replace(batch, seed=1).share(0, 1))).mean() > 0.9


@pytest.mark.parametrize(("optimiser", "augment"), [("muon", False), ("adamw", True)])
def test_faint_learns(optimiser, augment, task, rng):
    learner, clips = Learner(tiny(optimiser=optimiser)), clips_of(task, augment=augment)
    losses = list(learner.steps([clips.draw(rng, 16) for _ in range(60)], [1e-3] * 60))
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])


def test_a_batch_taken_in_parts_gives_the_gradient_of_the_whole(task, rng, monkeypatch):
    batch, gradients = clips_of(task).draw(rng, 256), []
    monkeypatch.setattr("retrace.training.learner._has_fast_bfloat16", lambda _: False)
    for parts in (16, 1):
        learner = Learner(tiny())
        assert learner._parts(batch) == 16
        learner._parts = lambda _, parts=parts: parts
        next(learner.steps([batch], [0]))
        gradients.append(learner.network.positions.grad.numpy())
    assert gradients[0] == pytest.approx(gradients[1], rel=1e-2, abs=1e-6)


def test_the_papers_recipes_have_its_settings_and_never_fall_back_on_generated_worlds(
    tmp_path, refusal
):
    paper, real = RECIPES["paper"], RECIPES["paper-real"]
    assert (paper.rounds, paper.worlds * paper.episodes, paper.batch) == (10, 10_000, 512)
    rates = [_rate(real, 0, step, 3000) / 5e-4 for step in (199, 400, 1700, 2999)]
    assert rates == pytest.approx([0.5, 1, 0.5, 0], abs=1e-3)
    for recipe, cause in (
        ("paper", "--scene"),
        ("paper-10pct", "--scene"),
        ("mixed", "--drives"),
        ("paper-real", "--drives"),
    ):
        assert cause in refusal("train", recipe, "--out", tmp_path / "run")
    assert "one design" in refusal("train", "quick", "--fusion", "cat", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_only_routes_that_differ_decide_a_ranking():
    def outcomes(text):
        return {index: mark == "+" for index, mark in enumerate(text)}

    better, worse = outcomes("++++++" + "+" * 50), outcomes("------" + "+" * 50)
    assert judge(better, worse)["verdict"] == "holds"
    assert judge(worse, better)["verdict"] == "does not hold"
    assert judge(better, worse | {0: True})["verdict"] == "undecided"


@pytest.mark.parametrize("name", STUDIES)
def test_every_study_runs(name, studies, cli):
    findings = cli("study", name, "--smoke", "--workers", 1, "--out", studies)
    names = {row["arm"] for row in findings["rows"]}
    assert {"Retrace", *itertools.chain(*STUDIES[name].rankings)} <= names
    assert {(row["suite"], row["protocol"]) for row in findings["rows"]} == set(
        itertools.product(STUDIES[name].suites[-1:], ("paper", "camera"))
    )
    assert json.loads((studies / f"{name}.json").read_text())["rows"] == findings["rows"]
    assert Path(findings["plot"]).stat().st_size > 10_000
    if name == "baselines":
        trained = {path.name.split("-")[0] for path in studies.glob("runs/*")}
        assert trained == set(ARCHITECTURES[1:])
    if name == "encoders":
        assert "vit-tiny in place of theia-cddsv" in findings["rows"][0]["notes"]
        assert findings["rows"][0]["name"] == "vit-tiny for Theia CDDSV"
        assert "ViT-tiny" not in names
        assert [each["in_paper"] for each in findings["rankings"][:3]] == [False, True, True]
    if name == "data":
        assert "recorded simulated drives" in Path(findings["table"]).read_text()


def test_a_study_that_is_run_again_repeats_nothing(faint, studies, cli, monkeypatch):
    before = json.loads((studies / "dagger.json").read_text())["rows"]
    monkeypatch.setattr(Model, "__init__", None)
    assert cli("study", "dagger", "--smoke", "--out", studies)["rows"] == before
