"""DAgger. Each round collects with the last student, then trains on all the data so far.

Every stage is skipped if its result is on disk, so running the same command again resumes.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from retrace.errors import RetraceError
from retrace.evaluation.metrics import summarise
from retrace.evaluation.suite import gather, plan_jobs
from retrace.files import PathLike
from retrace.models.export import save_bundle
from retrace.navigation.bundle import Bundle
from retrace.navigation.model import Model
from retrace.sim.seeds import world_seed
from retrace.training.collect import Task
from retrace.training.host import Host, LocalHost
from retrace.training.learner import Learner
from retrace.training.log import Progress, Round, RunLog
from retrace.training.pool import Pool
from retrace.training.recipes import Recipe
from retrace.training.run import RunFolder
from retrace.training.shards import TokenCache, read_shard

LEG_STEPS = 1000  # A leg draws from one pool of shards, and ends with a checkpoint.
WARM_UP_STEPS = 50
T = TypeVar("T")


@dataclass(frozen=True)
class Trained:
    model: Path
    log: RunLog


def train(recipe: Recipe, out: PathLike, host: Host | None = None) -> Trained:
    """Under torchrun every process calls this, and all must see the same folder."""
    folder, learner = RunFolder(Path(out)), Learner(recipe.seed, recipe.device)
    with closing(learner.group) as group, folder.claimed(recipe) if group.leads else nullcontext():
        if recipe.batch < group.size:
            raise RetraceError(
                f"a batch of {recipe.batch} cannot be shared by {group.size} processes"
            )
        return _Run(recipe, folder, learner, host or LocalHost(recipe.workers)).finish()


class _Run:
    def __init__(self, recipe: Recipe, folder: RunFolder, learner: Learner, host: Host) -> None:
        self._recipe, self._folder, self._learner, self._host = recipe, folder, learner, host
        self._cache = TokenCache(folder.tokens, int(recipe.cache_gb * 1e9))
        self._log = RunLog(recipe=recipe)
        if saved := folder.load():
            self._log = saved[0]
            learner.restore(saved[1])
        self._began_s = time.monotonic() - self._log.seconds
        self._round = len(self._log.rounds)

    def finish(self) -> Trained:
        group, recipe = self._learner.group, self._recipe
        group.wait()  # All have read the checkpoint before the leader writes another.
        while self._round < recipe.rounds:
            tasks = self._tasks(self._round + 1)
            if group.leads:
                self._collect(tasks)
            group.wait()
            shards = [task.shard for task in tasks]
            samples = sum(len(e.waypoints) for s in shards for e in read_shard(s, with_jpegs=False))
            self._learn(shards, math.ceil(recipe.epochs * samples / recipe.batch))
            self._round += 1
            if group.leads:
                self._finish_round(samples)
            self._save(step=0)
        if group.leads:
            self._bundle(self._folder.final_model)
        group.wait()
        return Trained(self._folder.final_model, self._log)

    def _tasks(self, rounds: int) -> list[Task]:
        recipe = self._recipe
        return [
            Task(
                world=world_seed("training", recipe.seed, round_index * recipe.worlds + index),
                episodes=recipe.episodes,
                student=self._folder.model(round_index),
                student_share=recipe.student_share(round_index),
                shove=recipe.shove,
                shard=self._folder.shard(round_index, index),
                cache=self._cache,
            )
            for round_index, index in np.ndindex(rounds, recipe.worlds)
        ]

    def _collect(self, tasks: list[Task]) -> None:
        """Make whatever is missing of this round's shards and earlier ones."""
        missing = [task for task in tasks if not task.shard.exists()]
        later = (self._recipe.rounds - self._round - 1) * self._recipe.worlds
        self._folder.check_room(
            (len(missing) + later) * self._recipe.episodes, self._cache.room_bytes()
        )
        # Fetch the encoder once, before every worker tries to.
        Bundle(self._bundle(self._folder.model(self._round))).encoder_weights()
        for _ in self._tracked(
            self._round, "collecting", self._host.collect(missing), len(missing)
        ):
            pass

    def _learn(self, shards: list[Path], steps: int) -> None:
        recipe, model = self._recipe, Model(self._folder.model(self._round))
        while (first := self._log.step) < steps:
            # Seeded by its place in the run, so a resumed leg draws the very same batches.
            rng = np.random.default_rng([recipe.seed, self._round, first, 3])
            shuffled = [shards[index] for index in rng.permutation(len(shards))]
            pool = Pool(shuffled, self._cache, model, recipe.pool_mb * 10**6)
            leg, losses = range(first, min(first + LEG_STEPS, steps)), []
            for step in leg:
                rate = recipe.learning_rate * _schedule(self._round / recipe.rounds, step, steps)
                losses.append(self._learner.step(pool.draw(rng, recipe.batch), rate))
                loss = float(np.mean(losses[-100:]))
                self._report(self._round, "training", step + 1, steps, loss)
            del pool  # Before the next is loaded.
            self._save(step=leg.stop, loss=loss)

    def _finish_round(self, samples: int) -> None:
        recipe, index = self._recipe, self._round - 1
        model, validation = self._bundle(self._folder.model(self._round)), {}
        if recipe.validation_routes:
            jobs = plan_jobs(
                routes=recipe.validation_routes, seed=recipe.seed, purpose="validation"
            )
            batches = self._tracked(
                index, "validating", self._host.evaluate(model, jobs), len(jobs)
            )
            validation = summarise(gather(jobs, batches))
        share, loss = recipe.student_share(index), self._log.loss
        done = Round(student_share=share, samples=samples, loss=loss, validation=validation)
        self._host.finish_round(model, done)
        self._log = self._log.model_copy(update={"rounds": (*self._log.rounds, done)})
        if validation:
            self._log.draw_curve(self._folder.path / "success.png")

    def _bundle(self, path: Path) -> Path:
        return path if path.exists() else save_bundle(self._learner.network, path)

    def _save(self, **changes: Any) -> None:
        seconds = time.monotonic() - self._began_s
        self._log = self._log.model_copy(update=changes | {"seconds": seconds})
        if self._learner.group.leads:
            self._folder.save(self._log, self._learner.state())

    def _tracked(self, index: int, stage: str, items: Iterable[T], total: int) -> Iterator[T]:
        self._report(index, stage, 0, total)
        for done, item in enumerate(items, 1):
            self._report(index, stage, done, total)
            yield item

    def _report(
        self, index: int, stage: str, done: int, total: int, loss: float | None = None
    ) -> None:
        if self._learner.group.leads:
            rounds = self._recipe.rounds
            self._host.report(
                Progress(
                    round=index + 1, rounds=rounds, stage=stage, done=done, total=total, loss=loss
                )
            )


def _schedule(run_done: float, step: int, steps: int) -> float:
    """Each round ends at a rate of zero, so that each student is a settled one."""
    return min((step + 1) / WARM_UP_STEPS, 1, 1.5 * (1 - step / steps)) * (1 - 0.5 * run_done)
