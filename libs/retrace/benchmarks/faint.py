"""Full-size FAINT, run and trained our way and the authors', with the same weights."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from retrace.benchmarks.authors import AuthorsTick
from retrace.benchmarks.tick import PASSES, drive_frames, row, timed
from retrace.files import PathLike
from retrace.models.export import save_bundle
from retrace.models.subgoal import FRAMES, SubgoalPolicy
from retrace.navigation.model import Model
from retrace.sim.seeds import world_seed
from retrace.training.clips import Clips
from retrace.training.collect import Task, collect
from retrace.training.learner import Learner
from retrace.training.recipes import RECIPES
from retrace.training.shards import TokenCache

# Theia's shape, with weights that anyone can fetch.
RECIPE = RECIPES["paper"].model_copy(
    update={"encoder": "vit-tiny", "places": "resnet18", "device": "cpu"}
)
BATCH = 256
AUTHORS_BATCH = 8  # Their cost is by the sample, and a small batch stays in the processor's cache.
STEPS = 2


def time_faint(_model: PathLike | None, seed: int) -> list[dict[str, Any]]:
    learner = Learner(RECIPE)
    assert isinstance(learner.network, SubgoalPolicy)
    theirs = copy.deepcopy(learner.network)
    with tempfile.TemporaryDirectory() as scratch:
        model = Model(bundle := save_bundle(theirs, Path(scratch, "model")))
        shard, cache = Path(scratch, "a.shard"), TokenCache(Path(scratch), 0)
        collect(Task(world_seed("training", seed, 0), 16, bundle, 0, 0, shard, cache))
        clips = Clips([shard], cache, model, 2**30, augment=True, recorded=False)
    return [_tick(model, theirs.eval(), seed), _training(learner, clips, theirs.train(), seed)]


def _tick(model: Model, theirs: SubgoalPolicy, seed: int) -> dict[str, Any]:
    """From a 640x360 frame to waypoints. Choosing the subgoal is left out on both sides."""
    frames, authors = drive_frames(seed), AuthorsTick(theirs)
    goal, state = model.encode(frames[-1:])[None], model.initial_state(1)

    def ours(rgb: Any) -> None:
        sight = model.match(model.encode([rgb]), goal, np.zeros(1, np.float32))
        state.update(model.steer(sight, state)[1])

    ours_ms, authors_ms = [], []
    for _ in range(PASSES):
        ours_ms += [timed(ours, rgb)[1] for rgb in frames[:12]][1:]
        authors_ms += [timed(authors.steer)[1] for _ in range(5)][1:]
    return row("faint_tick", float(np.median(ours_ms)), float(np.median(authors_ms)), "ms")


def _training(learner: Learner, clips: Clips, theirs: SubgoalPolicy, seed: int) -> dict[str, Any]:
    """Ours includes decoding and augmenting. Theirs is given its pictures ready."""
    rng = np.random.default_rng(seed)
    optimiser = torch.optim.AdamW(weight for weight in theirs.parameters() if weight.requires_grad)
    ready = {k: torch.from_numpy(v) for k, v in clips.draw(rng, AUTHORS_BATCH).share(0, 1).items()}
    sevens = ready["frames"][torch.column_stack([ready["seen"][ready["history"]], ready["goals"]])]
    labels = [ready[name] for name in ("waypoints", "goal_steps", "reachable")]

    def authors() -> None:
        with torch.no_grad():
            tokens = theirs.encoder(sevens.flatten(0, 1)).unflatten(0, sevens.shape[:2])
        history = theirs.remember(tokens[:, :FRAMES].flatten(0, 1)).reshape(len(tokens), FRAMES, -1)
        losses = theirs.losses(history, tokens[:, FRAMES - 1], tokens[:, FRAMES], *labels)
        optimiser.zero_grad()
        torch.autograd.backward(list(losses.values()))
        optimiser.step()

    ours_ms, authors_ms = [], []
    for _ in range(STEPS):
        ours_ms.append(timed(lambda: learner.step(clips.draw(rng, BATCH), RECIPE.learning_rate))[1])
        authors_ms += [timed(authors)[1] for _ in range(2)]
    rates = BATCH / np.median(ours_ms), AUTHORS_BATCH / np.median(authors_ms)
    return row("faint_training", 1000 * float(rates[0]), 1000 * float(rates[1]), "samples/s")
