"""Runs on disk, and the thread that has them done one at a time. Both outlive a killed service."""

import logging
import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from retrace.errors import ExistsError, LimitError, NotFoundError, RetraceError, StateError
from retrace.files import Header, checked_name, write_text
from retrace.mapping.recipes import AdaptRecipe
from retrace.registry.store import Store
from retrace.training.log import LOG_FILE, Progress, RunLog
from retrace.training.recipes import Recipe
from retrace_rpc.server import note

RECORD_FILE, STATUS_FILE, RUN_FOLDER = "record.json", "status.json", "run"
MAX_WAITING, MAX_CRASHES = 100, 3
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


class RunRecord(Header):
    """What the service writes."""

    name: str
    recipe: Recipe | None = None
    adaptation: AdaptRecipe | None = None  # In place of `recipe`.
    created_s: float
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"] = "queued"
    reason: str = ""

    @property
    def active(self) -> bool:
        return self.state in ("queued", "running")

    def resumed_by(self, other: "RunRecord") -> bool:
        ours, theirs = (each.recipe or each.adaptation for each in (self, other))
        return bool(ours and theirs and ours.lasting() == theirs.lasting())


class JobStatus(Header):
    """What the job writes."""

    time_s: float = 0.0
    progress: Progress | None = None
    losses: dict[str, float] = Field(default_factory=dict)  # The last of each stage.
    model: str = ""
    reason: str = ""


class Runs:
    def __init__(self, folder: Path, processes: int) -> None:
        self._folder, self._processes = folder, processes
        self._lock = threading.RLock()
        self._working_on = ""
        self.current = ""  # The run under way, or else the last one.

    def start(self, name: str, recipe: Recipe | AdaptRecipe) -> RunRecord:
        asked: dict[str, Any] = {"recipe" if isinstance(recipe, Recipe) else "adaptation": recipe}
        new = RunRecord(name=name, created_s=time.time(), **asked)
        with self._lock:
            if not self._file(name, RECORD_FILE).exists():
                if sum(record.active for record in self.all()) >= MAX_WAITING:
                    raise LimitError(f"{MAX_WAITING} runs are waiting; cancel some")
                return self._write(new)
            record = self.get(name)
            if not record.resumed_by(new):
                raise ExistsError(
                    f"the run {name} has other settings; use those, or a new name or folder"
                )
            return self._write(record, **asked)

    def get(self, name: str) -> RunRecord:
        if not (path := self._file(name, RECORD_FILE)).exists():
            raise NotFoundError(f"there is no run {name!r}; see `retrace runs list`")
        return RunRecord.read(path)

    def all(self) -> list[RunRecord]:
        records = []
        for path in self._folder.glob(f"*/{RECORD_FILE}"):
            # A damaged one says so when asked for, and stops no other.
            with suppress(RetraceError):
                records.append(self.get(path.parent.name))
        return sorted(records, key=lambda record: record.created_s)

    def status(self, name: str) -> JobStatus:
        path = self._file(name, STATUS_FILE)
        return JobStatus.read(path) if path.exists() else JobStatus()

    def log(self, name: str) -> RunLog | None:
        path = self._file(name, RUN_FOLDER) / LOG_FILE
        return RunLog.read(path) if path.exists() else None

    def cancel(self, name: str) -> RunRecord:
        with self._lock:
            if (record := self.get(name)).state in ("succeeded", "failed"):
                raise StateError(f"the run {name} has already {record.state}")
            return self._write(record, state="cancelled")

    def resume(self, name: str) -> RunRecord:
        with self._lock:
            if (record := self.get(name)).state == "succeeded":
                raise StateError(f"the run {name} has already succeeded")
            return record if record.active else self._write(record, state="queued", reason="")

    def delete(self, name: str, store: Store) -> None:
        with self._lock:
            if self.get(name).active or name == self._working_on:
                raise StateError(f"the run {name} has not ended; cancel it first")
            store.delete(f"shards/{name}")
            self.current = "" if self.current == name else self.current
            shutil.rmtree(self._folder / name)

    def work(self, stop: threading.Event) -> None:
        """A run that was under way when the service stopped goes first, from its checkpoint."""
        self.current = next((record.name for record in reversed(self.all())), "")
        while not stop.wait(0.3):
            try:
                with self._lock:
                    waiting = [record for record in self.all() if record.active]
                    if not waiting:
                        continue
                    first = min(waiting, key=lambda record: record.state != "running")
                    self.current = self._working_on = self._write(first, state="running").name
                self._see_through(self.current, stop)
            except RetraceError as error:  # A full disk, on which not even failure can be written.
                note("run held up", logging.ERROR, cause=str(error))
                stop.wait(10)
            finally:
                self._working_on = ""

    def _see_through(self, name: str, stop: threading.Event) -> None:
        for _ in range(MAX_CRASHES):
            write_text(
                self._file(name, STATUS_FILE), JobStatus(time_s=time.time()).model_dump_json()
            )
            code = self._run_job(name, stop)
            with self._lock:
                record, status = self.get(name), self.status(name)
                note("job ended", run=name, code=code, reason=status.reason)
                if stop.is_set() or record.state != "running":
                    return
                if status.model or status.reason:
                    self._write(
                        record,
                        state="succeeded" if status.model else "failed",
                        reason=status.reason,
                    )
                    return
        reason = (
            f"its process died {MAX_CRASHES} times, last with code {code}; see the trainer's log"
        )
        self._write(self.get(name), state="failed", reason=reason)

    def _run_job(self, name: str, stop: threading.Event) -> int:
        command, environment = [sys.executable], dict(os.environ)
        if self._processes > 1 and self.get(name).recipe:
            # Torch's own meeting point would listen on every interface, so they meet in files.
            meeting = self._file(name, f"rendezvous-{secrets.token_hex(4)}")
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={self._processes}"]
            command += [
                "--rdzv-backend=c10d",
                "--rdzv-conf=store_type=file",
                "--local-addr=127.0.0.1",
            ]
            command += [f"--rdzv-endpoint={meeting}-agent"]
            environment |= LOOPBACK_ONLY | {"RETRACE_RENDEZVOUS": f"file://{meeting}"}
        command += ["-m", "retrace_services.trainer.job", str(self._folder / name)]
        # The job ends when its input closes: on leaving this block, or if this process is killed.
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as job:
            while (
                job.returncode is None and not stop.is_set() and self.get(name).state == "running"
            ):
                with suppress(subprocess.TimeoutExpired):
                    job.wait(0.3)
        return job.returncode

    def _file(self, name: str, file: str) -> Path:
        return self._folder / checked_name(name, "run") / file

    def _write(self, record: RunRecord, **changes: object) -> RunRecord:
        record = record.model_copy(update=changes)
        write_text(self._file(record.name, RECORD_FILE), record.model_dump_json(indent=2))
        return record
