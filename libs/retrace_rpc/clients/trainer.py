"""Runs and evaluations on the trainer service."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from retrace.errors import UnavailableError
from retrace.evaluation.suite import Job, Result
from retrace.files import atomic_path, checked_name
from retrace.mapping.recipes import AdaptRecipe
from retrace.training.recipes import Recipe
from retrace_rpc import wire, wire_trials
from retrace_rpc.channels import CALL_S, TRANSFER_S, open_channel
from retrace_rpc.settings import Settings
from retrace_rpc.status import OUTAGE_S, translated
from retrace_rpc.v1 import recipe_pb2, trainer_pb2_grpc
from retrace_rpc.v1 import trainer_pb2 as pb

ACTIVE = (pb.RUN_STATE_QUEUED, pb.RUN_STATE_RUNNING)
WATCH_S, EVALUATE_S = 60.0, 24 * 3600.0


class TrainerClient:
    def __init__(self, settings: Settings) -> None:
        self._stub = trainer_pb2_grpc.TrainerServiceStub(
            open_channel(settings, settings.address("trainer"))
        )

    @translated("trainer")
    def start(self, name: str, recipe: Recipe) -> pb.Run:
        request = pb.StartRunRequest(
            name=name, recipe=wire.pack(recipe_pb2.Recipe, recipe.model_dump())
        )
        return self._stub.StartRun(request, timeout=CALL_S).run

    @translated("trainer")
    def start_adaptation(self, name: str, recipe: AdaptRecipe) -> pb.Run:
        request = pb.StartRunRequest(name=name, adaptation_json=recipe.model_dump_json())
        return self._stub.StartRun(request, timeout=CALL_S).run

    @translated("trainer")
    def pull_adaptation(self, identity: str, folder: Path) -> None:
        parts = self._stub.PullAdaptation(pb.PullAdaptationRequest(id=identity), timeout=TRANSFER_S)
        for name, chunks in itertools.groupby(parts, lambda part: part.file):
            with atomic_path(folder / checked_name(name, "file")) as scratch:
                scratch.write_bytes(b"".join(part.chunk for part in chunks))

    def watch(self, name: str) -> Iterator[pb.Run]:
        """Yield the run until it ends. After the first answer, it waits out a restart."""
        heard_s = -math.inf
        while True:
            try:
                with translated("trainer"):
                    for response in self._stub.WatchRun(
                        pb.WatchRunRequest(name=name), timeout=WATCH_S
                    ):
                        heard_s = time.monotonic()
                        yield response.run
                        if response.run.state not in ACTIVE:
                            return
            except UnavailableError:
                if time.monotonic() - heard_s > OUTAGE_S:
                    raise
                time.sleep(0.5)

    @translated("trainer")
    def runs(self) -> list[pb.Run]:
        return [
            response.run for response in self._stub.ListRuns(pb.ListRunsRequest(), timeout=CALL_S)
        ]

    @translated("trainer")
    def cancel(self, name: str) -> pb.Run:
        return self._stub.CancelRun(pb.CancelRunRequest(name=name), timeout=CALL_S).run

    @translated("trainer")
    def resume(self, name: str) -> pb.Run:
        return self._stub.ResumeRun(pb.ResumeRunRequest(name=name), timeout=CALL_S).run

    @translated("trainer")
    def delete(self, name: str) -> pb.Run:
        return self._stub.DeleteRun(pb.DeleteRunRequest(name=name), timeout=TRANSFER_S).run

    def evaluate(self, model: str, jobs: Sequence[Job]) -> Iterator[list[Result]]:
        request = pb.EvaluateRequest(model=model, trials=map(wire_trials.pack_job, jobs))
        with translated("trainer"):
            for response in self._stub.Evaluate(request, timeout=EVALUATE_S):
                yield wire_trials.unpack_results(response.results)
