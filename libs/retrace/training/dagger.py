"""DAgger. Each round collects with the last student, then trains on all the data so far.

Every stage is skipped if its result is on disk, so running the same command again resumes.
"""

import functools
import math
import time
from collections import deque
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
from retrace.sim.sites import Site
from retrace.training.clips import ClipBatch, Clips
from retrace.training.collect import Task
from retrace.training.host import Host, LocalHost
from retrace.training.learner import Learner
from retrace.training.log import Progress, Round, RunLog
from retrace.training.pool import Batch, Pool
from retrace.training.recipes import Recipe
from retrace.training.recorded import Drive, checked_drives, pack, plan_packing
from retrace.training.run import RunFolder
from retrace.training.shards import TokenCache, count_samples
from retrace.workers import ahead, run_jobs

LEG_STEPS = 1000  # A leg draws from one pool of shards, and ends with a checkpoint.
WARM_UP_STEPS = 50
T = TypeVar("T")


@dataclass(frozen=True)
class Trained:
    model: Path
    log: RunLog


def train(recipe: Recipe, out: PathLike, host: Host | None = None) -> Trained:
    """Under torchrun every process calls this, and all must see the same folder."""
    folder, host = RunFolder(Path(out)), host or LocalHost(recipe.workers)
    # Inputs are checked before the folder is claimed, or a mistyped path would tie it to a recipe.
    located = host.located(recipe)
    sites = located.sites() if recipe.worlds else []
    learner = Learner(recipe, located.init or None)
    with closing(learner.group) as group:
        if recipe.batch < group.size:
            raise RetraceError(
                f"a batch of {recipe.batch} cannot be shared by {group.size} processes"
            )
        if recipe.augment and learner.is_matcher:
            raise RetraceError("the matcher trains on cached tokens; drop --augment")
        drives = checked_drives(located, learner.is_matcher)
        with folder.claimed(recipe) if group.leads else nullcontext():
            return _Run(recipe, folder, learner, host).finish(sites, drives)


class _Run:
    def __init__(self, recipe: Recipe, folder: RunFolder, learner: Learner, host: Host) -> None:
        self._recipe, self._folder, self._learner, self._host = recipe, folder, learner, host
        self._cache = TokenCache(folder.tokens, int(recipe.cache_gb * 1e9))
        self._log = folder.load(learner.restore) or RunLog(recipe=recipe)
        self._began_s = time.monotonic() - self._log.seconds
        self._round = len(self._log.rounds)
        self._samples = functools.cache(count_samples)

    def finish(self, sites: list[Site], drives: list[Drive]) -> Trained:
        group, recipe = self._learner.group, self._recipe
        group.wait()  # All have read the checkpoint before the leader writes another.
        recorded = self._pack(drives) if self._round < recipe.rounds else []
        while self._round < recipe.rounds:
            tasks = self._tasks(self._round + 1, sites)
            if group.leads:
                self._collect(tasks)
            group.wait()
            every = [task.shard for task in tasks]
            simulated = [task.shard for task in tasks if task.hard] or every
            if not any(map(self._samples, simulated or recorded)):
                raise RetraceError("no route was found in any world; raise --worlds")
            samples = sum(map(self._samples, simulated + recorded))
            self._learn(simulated, recorded, recipe.steps_in(self._round, samples))
            self._round += 1
            if group.leads:
                self._finish_round(sum(map(self._samples, every + recorded)), sites)
            self._save(step=0)
        if group.leads:
            self._bundle(self._folder.final_model)
        group.wait()
        return Trained(self._folder.final_model, self._log)

    def _pack(self, drives: list[Drive]) -> list[Path]:
        """The shards of recorded drives. The leader makes them, and the others then find them."""
        recipe, group = self._recipe, self._learner.group
        if not group.leads:
            group.wait()
        packings = plan_packing(
            drives, self._folder, recipe.drives_hfov_deg, self._learner.is_matcher
        )
        if group.leads:
            if missing := [packing for packing in packings if not packing.shard.exists()]:
                packed = run_jobs(pack, missing, recipe.workers)
                for _ in self._tracked(self._round, "reading", packed, len(missing)):
                    pass
            group.wait()
        shards = [packing.shard for packing in packings]
        if drives and not any(map(self._samples, shards)):
            raise RetraceError("no recorded drive is long enough; each needs 3 s and 0.5 m")
        return shards

    def _tasks(self, rounds: int, sites: list[Site]) -> list[Task]:
        recipe, tasks = self._recipe, []
        # Every episode has one turn before any has a second, whatever the size of its floor.
        visits = [(s, i) for s in sites for i in range(0, len(s.episodes) or 1, recipe.episodes)]
        order = np.random.default_rng([recipe.seed, 5]).permutation(len(visits))
        places = [(r, index) for r in range(rounds) for index in range(recipe.worlds_in(r))]
        for number, (round_index, index) in enumerate(places):
            site = None
            if visits:
                site, first = visits[order[number % len(visits)]]
                site = site.with_episodes(first, recipe.episodes)
            task = Task(
                world=world_seed("training", recipe.seed, number),
                episodes=recipe.episodes,
                student=self._folder.model(round_index),
                student_share=recipe.student_share(round_index),
                shove=recipe.shove,
                shard=self._folder.shard(round_index, index),
                cache=self._cache,
                site=site,
                hard=recipe.is_hard(round_index),
            )
            tasks.append(task)
        return tasks

    def _collect(self, tasks: list[Task]) -> None:
        """Make whatever is missing of this round's shards and earlier ones."""
        missing = [task for task in tasks if not task.shard.exists()]
        self._cache.recount()
        later = sum(map(self._recipe.worlds_in, range(self._round + 1, self._recipe.rounds)))
        self._folder.check_room(
            (len(missing) + later) * self._recipe.episodes, self._cache.room_bytes()
        )
        # Fetch the encoder once, before every worker tries to.
        Bundle(self._bundle(self._folder.model(self._round))).encoder_weights()
        for _ in self._tracked(
            self._round, "collecting", self._host.collect(missing), len(missing)
        ):
            pass

    def _learn(self, simulated: list[Path], recorded: list[Path], steps: int) -> None:
        model = Model(self._folder.model(self._round))
        while (first := self._log.step) < steps:
            leg = range(first, min(first + LEG_STEPS, steps))
            batches = self._batches({False: simulated, True: recorded}, model, leg)
            rates = (_rate(self._recipe, self._round, step, steps) for step in leg)
            recent = deque[float](maxlen=100)
            for done, loss in enumerate(self._learner.steps(batches, rates), first + 1):
                recent.append(loss)
                self._report(self._round, "training", done, steps, float(np.mean(recent)))
            self._save(step=leg.stop, loss=float(np.mean(recent)))

    def _batches(
        self, shards: dict[bool, list[Path]], model: Model, leg: range
    ) -> Iterator[Batch | ClipBatch]:
        # Seeded by its place in the run, so a resumed leg draws the very same batches.
        rng = np.random.default_rng([self._recipe.seed, self._round, leg.start, 3])
        pools = self._pools(shards, model, rng)

        def draw(_step: int) -> Batch | ClipBatch:
            of_drives = len(pools) > 1 and rng.random() < self._recipe.drives_share
            return pools[of_drives].draw(rng, self._recipe.batch)

        yield from ahead(draw, leg)

    def _pools(
        self, shards: dict[bool, list[Path]], model: Model, rng: np.random.Generator
    ) -> list[Pool | Clips]:
        """One of simulated shards and one of recorded ones, where there are any."""
        pools: list[Pool | Clips] = []
        budget_bytes = self._recipe.pool_mb * 10**6 // sum(map(bool, shards.values()))
        for recorded, paths in shards.items():
            if shuffled := [paths[index] for index in rng.permutation(len(paths))]:
                given = shuffled, self._cache, model, budget_bytes
                pools.append(
                    Pool(*given, hard=self._recipe.is_hard(self._round))
                    if self._learner.is_matcher
                    else Clips(*given, augment=self._recipe.augment, recorded=recorded)
                )
        return pools

    def _finish_round(self, samples: int, sites: list[Site]) -> None:
        recipe, index = self._recipe, self._round - 1
        model, validation = self._bundle(self._folder.model(self._round)), {}
        if recipe.validation_routes:
            # In a user's scenes, on random routes: their episodes are what it was trained on.
            scenes = tuple(dict.fromkeys(site.path for site in sites))[: recipe.validation_routes]
            sources = recipe.model_copy(update={"scene": scenes, "pointnav": ""})
            jobs = plan_jobs(
                sources, routes=recipe.validation_routes, seed=recipe.seed, purpose="validation"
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


def _rate(recipe: Recipe, round_index: int, step: int, steps: int) -> float:
    """Each round ends at a rate of zero, so that each student is a settled one."""
    rising = (step + 1) / (warm_up_steps := max(WARM_UP_STEPS, recipe.warm_up * steps))
    if recipe.optimiser == "adamw":
        done = max(0, step - warm_up_steps) / max(1, steps - warm_up_steps)
        return recipe.learning_rate * min(rising, (1 + math.cos(math.pi * done)) / 2)
    falling = 1.5 * (1 - step / steps)
    run_done = round_index / (recipe.rounds - recipe.is_hard(recipe.rounds - 1))
    return recipe.learning_rate * (min(rising, 1, falling) * (1 - 0.5 * run_done))
