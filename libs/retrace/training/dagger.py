"""DAgger. Each round collects with the last student, then trains on all the data so far.

Every stage is skipped if its result is on disk, so running the same command again resumes.
"""

import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from retrace.evaluation.metrics import summarise
from retrace.evaluation.suite import evaluate
from retrace.files import PathLike
from retrace.models.export import save_bundle
from retrace.navigation.model import Model
from retrace.sim.seeds import world_seed
from retrace.training.collect import Collector, Task, local_collector
from retrace.training.learner import Learner
from retrace.training.pool import Pool
from retrace.training.recipes import Recipe
from retrace.training.run import Round, RunFolder, RunLog
from retrace.training.shards import TokenCache, read_shard

LEG_STEPS = 1000  # A leg draws from one pool of shards, and ends with a checkpoint.
WARM_UP_STEPS = 50


@dataclass(frozen=True)
class Trained:
    model: Path
    log: RunLog


def train(
    recipe: Recipe, out: PathLike, collector: Collector | None = None, *, progress: bool = False
) -> Trained:
    folder, learner = RunFolder(Path(out)), Learner(recipe.seed, recipe.device)
    with folder.claimed(recipe):
        run = _Run(recipe, folder, learner, collector or local_collector(recipe.workers), progress)
        while len(run.log.rounds) < recipe.rounds:
            run.do_round(len(run.log.rounds))
        return Trained(run.bundle(folder.final_model), run.log)


class _Run:
    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        learner: Learner,
        collector: Collector,
        progress: bool,
    ) -> None:
        self._recipe, self._folder, self._learner = recipe, folder, learner
        self._collector, self._progress = collector, progress
        self._cache = TokenCache(folder.tokens, int(recipe.cache_gb * 1e9))
        self.log = RunLog(recipe=recipe)
        if saved := folder.load():
            self.log = saved[0]
            learner.restore(saved[1])
        self._began_s = time.monotonic() - self.log.seconds

    def do_round(self, index: int) -> None:
        student = self.bundle(self._folder.model(index))
        model = Model(student)  # This also fetches the encoder, before every worker tries to.
        shards = self._collect(index)
        samples = sum(
            len(e.waypoints) for shard in shards for e in read_shard(shard, with_jpegs=False)
        )
        self._learn(
            index, shards, model, math.ceil(self._recipe.epochs * samples / self._recipe.batch)
        )
        validation = self._validate(self.bundle(self._folder.model(index + 1)))
        share = self._recipe.student_share(index)
        done = Round(
            student_share=share, samples=samples, loss=self.log.loss, validation=validation
        )
        if validation:
            self._folder.draw_curve(
                self.log.model_copy(update={"rounds": (*self.log.rounds, done)})
            )
        self._save(rounds=(*self.log.rounds, done), step=0)

    def bundle(self, path: Path) -> Path:
        return path if path.exists() else save_bundle(self._learner.network, path)

    def _collect(self, last_round: int) -> list[Path]:
        """Make whatever is missing of this round's shards and earlier ones. Return them all."""
        recipe = self._recipe
        tasks = [
            Task(
                world=world_seed("training", recipe.seed, round_index * recipe.worlds + index),
                episodes=recipe.episodes,
                student=self._folder.model(round_index),
                student_share=recipe.student_share(round_index),
                shove=recipe.shove,
                shard=self._folder.shard(round_index, index),
                cache=self._cache,
            )
            for round_index, index in np.ndindex(last_round + 1, recipe.worlds)
        ]
        missing = [task for task in tasks if not task.shard.exists()]
        with self._bar(last_round, "collecting", len(missing), "world") as bar:
            for _ in self._collector(missing):
                bar.update()
        return [task.shard for task in tasks]

    def _learn(self, index: int, shards: list[Path], model: Model, steps: int) -> None:
        recipe = self._recipe
        with self._bar(index, "training", steps, "step", self.log.step) as bar:
            while (first := self.log.step) < steps:
                # Seeded by its place in the run, so a resumed leg draws the very same batches.
                rng = np.random.default_rng([recipe.seed, index, first, 3])
                shuffled = [shards[i] for i in rng.permutation(len(shards))]
                pool = Pool(shuffled, self._cache, model, recipe.pool_mb * 10**6)
                leg, losses = range(first, min(first + LEG_STEPS, steps)), []
                for step in leg:
                    rate = recipe.learning_rate * _schedule(index / recipe.rounds, step, steps)
                    losses.append(self._learner.step(pool.draw(rng, recipe.batch), rate))
                    bar.set_postfix(loss=f"{np.mean(losses[-100:]):.3f}", refresh=False)
                    bar.update()
                del pool  # Before the next is loaded.
                self._save(step=leg.stop, loss=float(np.mean(losses[-100:])))

    def _validate(self, model: Path) -> dict[str, Any]:
        if not self._recipe.validation_routes:
            return {}
        evaluation = evaluate(
            model,
            routes=self._recipe.validation_routes,
            seed=self._recipe.seed,
            purpose="validation",
            workers=self._recipe.workers,
            progress=self._progress,
        )
        summary = summarise(evaluation)
        if self._progress:
            tqdm.write(
                f"success {summary['success']:.2f} on {summary['routes']} routes", sys.stderr
            )
        return summary

    def _save(self, **changes: Any) -> None:
        seconds = time.monotonic() - self._began_s
        self.log = self.log.model_copy(update=changes | {"seconds": seconds})
        self._folder.save(self.log, self._learner.state())

    def _bar(self, index: int, stage: str, total: int, unit: str, done: int = 0) -> "tqdm[Any]":
        title = f"round {index + 1}/{self._recipe.rounds}, {stage}"
        return tqdm(
            None, title, total, unit=unit, initial=done, mininterval=1, disable=not self._progress
        )


def _schedule(run_done: float, step: int, steps: int) -> float:
    """Each round ends at a rate of zero, so that each student is a settled one."""
    return min((step + 1) / WARM_UP_STEPS, 1, 1.5 * (1 - step / steps)) * (1 - 0.5 * run_done)
