"""Both ends of queued simulation: the host that a DAgger run is handed, and a worker's task."""

import hashlib
import importlib.metadata
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from retrace.errors import NotFoundError, StateError
from retrace.evaluation.suite import Job, Result, run_job
from retrace.files import checked_name
from retrace.navigation.bundle import Bundle
from retrace.navigation.model import Model
from retrace.registry.store import Store
from retrace.training.collect import Task, collect
from retrace.training.log import Progress, Round
from retrace.training.recipes import Recipe
from retrace.training.shards import TokenCache, count_frames
from retrace_rpc import tasks, wire_trials
from retrace_rpc.clients.registry import RegistryClient
from retrace_rpc.settings import Settings
from retrace_rpc.status import patiently
from retrace_rpc.v1 import evaluation_pb2, rollout_pb2

RELEASE = importlib.metadata.version("retrace-nav")


def evaluation_tasks(model_id: str, trials: Sequence[evaluation_pb2.Trials]) -> list[bytes]:
    return [_body(model=model_id, trials=each) for each in trials]


class QueuedHost:
    """Students go to the registry, tasks to Redis, and shards come back through the store."""

    def __init__(
        self,
        settings: Settings,
        run: str,
        recipe: dict[str, Any],
        report: Callable[[Progress], None],
    ) -> None:
        self.report, self._run, self._recipe = report, checked_name(run, "run"), recipe
        self._redis, self._store = tasks.connect(settings), Store(settings.store_url)
        self._registry, self._scenes = RegistryClient(settings), settings.scenes

    def located(self, recipe: Recipe) -> Recipe:
        """A client names what is in the scene folder or the registry, and no other file of ours."""

        def path(name: str) -> str:
            return str(wire_trials.in_scene_folder(name, self._scenes))

        found: dict[str, Any] = {
            name: tuple(map(path, getattr(recipe, name))) for name in ("scene", "drives")
        }
        if recipe.pointnav:
            found |= {"pointnav": path(recipe.pointnav)}
            found["scene"] = found["scene"] or (str(self._scenes),)
        if recipe.init not in ("", "default"):
            found["init"] = str(patiently(self._registry.cached, recipe.init))
        return recipe.model_copy(update=found)

    def collect(self, jobs: Sequence[Task]) -> Iterator[Path]:
        ids = {student: self.publish(student) for student in sorted({job.student for job in jobs})}
        bodies = [
            _body(
                model=ids[job.student],
                collection=rollout_pb2.Collection(
                    world=job.world,
                    episodes=job.episodes,
                    student_share=job.student_share,
                    shove=job.shove,
                    run=self._run,
                    site=wire_trials.pack_site(job.site, self._scenes) if job.site else None,
                    without_tokens=not job.cache.budget_bytes,
                    hard=job.hard,
                ),
            )
            for job in jobs
        ]
        for index, _ in tasks.run_batch(self._redis, bodies):
            patiently(self._fetch, jobs[index], *_keys(bodies[index]))
            yield jobs[index].shard

    def evaluate(self, model: Path, jobs: Sequence[Job]) -> Iterator[list[Result]]:
        trials = [wire_trials.pack_job(job, self._scenes) for job in jobs]
        bodies = evaluation_tasks(self.publish(model), trials)
        for result in tasks.in_order(tasks.run_batch(self._redis, bodies)):
            yield wire_trials.unpack_results(evaluation_pb2.TrialResults.FromString(result))

    def finish_round(self, model: Path, done: Round) -> None:
        version = self.publish(model)
        if done.validation:
            patiently(self._registry.record_score, version, done.validation)

    def publish(self, model: Path) -> str:
        """Upload a run's model, which is in a folder named for its round, after its parent."""
        parent = model.with_name(f"{int(model.name) - 1:02d}")
        parent_id = Bundle(parent).id if parent.exists() else ""
        try:
            return patiently(self._registry.push, model, self._recipe, parent_id).id
        except NotFoundError:  # A run that began without this registry.
            self.publish(parent)
            return patiently(self._registry.push, model, self._recipe, parent_id).id

    def _fetch(self, job: Task, shard_key: str, tokens_key: str) -> None:
        if self._store.exists(tokens_key):  # Tokens only pass through the store.
            if job.cache.room_bytes() > 0:
                path = job.cache.path(job.shard, Model.shared(job.student))
                self._store.fetch(tokens_key, path)
                job.cache.count(path)
            self._store.delete(tokens_key)
        self._store.fetch(shard_key, job.shard)


class TaskRunner:
    def __init__(self, settings: Settings, note_frames: Callable[[int], None]) -> None:
        self._store, self._registry = Store(settings.store_url), RegistryClient(settings)
        self._scenes, self._note_frames = settings.scenes, note_frames

    def __call__(self, body: bytes) -> bytes:
        task = rollout_pb2.Task.FromString(body)
        if task.release != RELEASE:
            raise StateError(
                f"the trainer is release {task.release}, and a worker {RELEASE}; upgrade both"
            )
        model = self._registry.cached(task.model)
        if task.HasField("trials"):
            results = run_job(model, wire_trials.unpack_job(task.trials, self._scenes))
            self._note_frames(
                sum(len(r.trial.taught_poses) + len(r.trial.driven_poses) for r in results)
            )
            return wire_trials.pack_results(results).SerializeToString()
        shard_key, tokens_key = _keys(body)
        if not self._store.exists(shard_key):
            self._collect(task.collection, model, shard_key, tokens_key)
        return b""

    def _collect(
        self, asked: rollout_pb2.Collection, model: Path, shard_key: str, tokens_key: str
    ) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            shard, site = Path(scratch, "new.shard"), None
            cache = TokenCache(Path(scratch), 0 if asked.without_tokens else 2**40)
            if asked.HasField("site"):
                site = wire_trials.unpack_site(asked.site, self._scenes)
            collect(
                Task(
                    asked.world,
                    asked.episodes,
                    model,
                    asked.student_share,
                    asked.shove,
                    shard,
                    cache,
                    site,
                    asked.hard,
                )
            )
            for tokens in cache.folder.glob("*/*.npy"):
                self._store.put(tokens_key, tokens.read_bytes())
            self._store.put(shard_key, shard.read_bytes())  # Last, as it marks the task as done.
            self._note_frames(count_frames(shard))


def _body(**fields: Any) -> bytes:
    return rollout_pb2.Task(release=RELEASE, **fields).SerializeToString(deterministic=True)


def _keys(body: bytes) -> tuple[str, str]:
    """Of a collection's shard, and of its tokens."""
    run = checked_name(rollout_pb2.Task.FromString(body).collection.run, "run")
    stem = f"shards/{run}/{hashlib.sha256(body).hexdigest()[:32]}"
    return f"{stem}.shard", f"{stem}.npy"
