"""The trainer service, and its metrics."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import redis
from grpc import ServicerContext
from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from retrace.errors import LimitError
from retrace.evaluation.suite import MAX_ROUTES
from retrace.registry import adaptations
from retrace.registry.store import Store
from retrace.training.recipes import Recipe
from retrace_rpc import tasks, wire, wire_trials
from retrace_rpc.channels import chunks
from retrace_rpc.clients.registry import RegistryClient
from retrace_rpc.queued import evaluation_tasks
from retrace_rpc.server import serving
from retrace_rpc.settings import Settings
from retrace_rpc.v1 import evaluation_pb2, recipe_pb2, trainer_pb2_grpc
from retrace_rpc.v1 import trainer_pb2 as pb
from retrace_services.trainer.adaptation import from_client
from retrace_services.trainer.runs import RunRecord, Runs

GAUGES = {
    "dagger_running": "1 while a run is under way",
    "dagger_round": "The round under way, or else the last; from 1",
    "dagger_student_share": "The chance that the student acts, in that round",
    "dagger_idle_seconds": "Since a running job last made progress",
    "dagger_loss": "Over the last 100 steps",
    "dagger_samples": "Labelled frames, at the last finished round",
    "dagger_success": "On validation routes, at the last finished round",
    "dagger_spl": "Likewise",
    "dagger_collision": "Likewise",
    "queue_depth": "Tasks waiting or being done",
    "queue_set_aside": "Tasks that failed for good; the last thousand are kept",
}


class TrainerService(trainer_pb2_grpc.TrainerServiceServicer):
    def __init__(self, runs: Runs, queue: Any, settings: Settings) -> None:
        self._runs, self._queue = runs, queue
        self._registry, self._store = RegistryClient(settings), Store(settings.store_url)

    def StartRun(
        self, request: pb.StartRunRequest, context: ServicerContext
    ) -> pb.StartRunResponse:
        text = request.adaptation_json
        recipe = from_client(text) if text else Recipe(**wire.unpack(request.recipe))
        return pb.StartRunResponse(run=self._pack(self._runs.start(request.name, recipe)))

    def WatchRun(
        self, request: pb.WatchRunRequest, context: ServicerContext
    ) -> Iterator[pb.WatchRunResponse]:
        while context.is_active():
            record = self._runs.get(request.name)
            yield pb.WatchRunResponse(run=self._pack(record))
            if not record.active:
                return
            time.sleep(1)

    def ListRuns(
        self, request: pb.ListRunsRequest, context: ServicerContext
    ) -> Iterator[pb.ListRunsResponse]:
        return (pb.ListRunsResponse(run=self._pack(record)) for record in self._runs.all())

    def CancelRun(
        self, request: pb.CancelRunRequest, context: ServicerContext
    ) -> pb.CancelRunResponse:
        return pb.CancelRunResponse(run=self._pack(self._runs.cancel(request.name)))

    def ResumeRun(
        self, request: pb.ResumeRunRequest, context: ServicerContext
    ) -> pb.ResumeRunResponse:
        return pb.ResumeRunResponse(run=self._pack(self._runs.resume(request.name)))

    def DeleteRun(
        self, request: pb.DeleteRunRequest, context: ServicerContext
    ) -> pb.DeleteRunResponse:
        run = self._pack(self._runs.get(request.name))
        self._runs.delete(request.name, self._store)
        return pb.DeleteRunResponse(run=run)

    def Evaluate(
        self, request: pb.EvaluateRequest, context: ServicerContext
    ) -> Iterator[pb.EvaluateResponse]:
        if len(request.trials) > MAX_ROUTES:
            raise LimitError(f"an evaluation has at most {MAX_ROUTES:,} trials")
        for trials in request.trials:
            wire_trials.check_job(trials)
        bodies = evaluation_tasks(self._registry.get(request.model).id, request.trials)
        with closing(tasks.run_batch(self._queue, bodies, context.is_active)) as batch:
            for result in tasks.in_order(batch):
                yield pb.EvaluateResponse(results=evaluation_pb2.TrialResults.FromString(result))

    def PullAdaptation(
        self, request: pb.PullAdaptationRequest, context: ServicerContext
    ) -> Iterator[pb.PullAdaptationResponse]:
        for name, data in adaptations.files(self._store, request.id):
            for chunk in chunks(data):
                yield pb.PullAdaptationResponse(file=name, chunk=chunk)

    def _pack(self, record: RunRecord) -> pb.Run:
        status, log = self._runs.status(record.name), self._runs.log(record.name)
        return pb.Run(
            name=record.name,
            recipe=wire.pack(recipe_pb2.Recipe, record.recipe.model_dump())
            if record.recipe
            else None,
            adaptation_json=record.adaptation.model_dump_json() if record.adaptation else "",
            state=pb.RunState.Value(f"RUN_STATE_{record.state.upper()}"),
            reason=record.reason,
            progress=wire.pack(pb.Progress, status.progress.model_dump())
            if status.progress
            else None,
            model=status.model,
            log_json=log.model_dump_json(indent=2) if log else "",
        )


class _Metrics(Collector):
    """Read at each scrape from the run's own files, so they hold across restarts."""

    def __init__(self, runs: Runs, queue: Any) -> None:
        self._runs, self._queue = runs, queue

    def collect(self) -> Iterator[GaugeMetricFamily]:
        values = {"dagger_running": 0.0} | (
            self._of_run(self._runs.current) if self._runs.current else {}
        )
        with suppress(redis.RedisError):
            values["queue_depth"] = self._queue.xlen(tasks.TASKS)
            values["queue_set_aside"] = self._queue.xlen(tasks.SET_ASIDE)
        for name, value in values.items():
            yield GaugeMetricFamily(f"retrace_{name}", GAUGES[name], value)
        losses = GaugeMetricFamily(
            "retrace_adapt_loss", "Over the last 20 iterations", labels=["stage"]
        )
        if (name := self._runs.current) and self._runs.get(name).adaptation:
            for stage, loss in self._runs.status(name).losses.items():
                losses.add_metric([stage], loss)
        yield losses

    def _of_run(self, name: str) -> dict[str, float]:
        record, status, log = self._runs.get(name), self._runs.status(name), self._runs.log(name)
        running = record.state == "running"
        values = {
            "running": float(running),
            "idle_seconds": running * (time.time() - status.time_s),
        }
        if log and log.rounds:
            last = log.rounds[-1]
            values |= {"samples": last.samples, "loss": last.loss}
            values |= {
                key: last.validation[key]
                for key in ("success", "spl", "collision")
                if last.validation
            }
        if record.recipe and (progress := status.progress):
            values |= {
                "round": progress.round,
                "student_share": record.recipe.student_share(progress.round - 1),
            }
            if progress.loss is not None:
                values["loss"] = progress.loss
        return {f"dagger_{key}": value for key, value in values.items()}


def serve(settings: Settings) -> None:
    runs, queue = Runs(settings.home / "runs", settings.gpus), tasks.connect(settings)
    REGISTRY.register(_Metrics(runs, queue))
    service = TrainerService(runs, queue, settings)
    register = partial(trainer_pb2_grpc.add_TrainerServiceServicer_to_server, service)
    with serving(
        settings, settings.listen_port("trainer"), "retrace.v1.TrainerService", register
    ) as stop:
        runs.work(stop)
