"""What the services cost. Each benchmark starts a stack of its own."""

import functools
import hashlib
import http.server
import multiprocessing
import os
import shutil
import statistics
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from retrace.benchmarks.measure import Job, MissingError, Reading, median_s, peak_mb, timed
from retrace.benchmarks.tick import PASSES, Ticker
from retrace.errors import RetraceError
from retrace.evaluation.suite import plan_jobs
from retrace.navigation.bundle import Bundle, write_bundle
from retrace.navigation.navigator import State
from retrace.routes import pictures
from retrace.routes.route import Route
from retrace.sim.seeds import world_seed
from retrace.training.collect import Task
from retrace.training.host import Host, LocalHost
from retrace.training.shards import TokenCache, count_frames
from retrace_rpc import tasks
from retrace_rpc.clients.registry import RegistryClient
from retrace_rpc.clients.robot import PlacesClient, RemoteNavigator
from retrace_rpc.clients.trainer import TrainerClient
from retrace_rpc.queued import QueuedHost
from retrace_rpc.settings import Settings
from retrace_services.stack.control import scratch_stack, status

WORLDS_PER_WORKER = 12
NULL_TASKS = 4000
PUSHES = 3


def journey(job: Job, route: Path, live: Path) -> dict[str, Reading]:
    """Through policy and places, with raw frames on loopback."""

    def start() -> None:
        PlacesClient(settings).put("bench", Route.load(route))
        with closing(RemoteNavigator(settings, "bench", simulated=True)) as remote:
            remote.step(pictures.decode(min(live.iterdir())), 0.0)

    with _stack(workers=1, model=job.model) as settings:
        readings = {"startup": Reading(timed(start)[1])}
        with closing(RemoteNavigator(settings, "bench", simulated=True)) as remote:
            readings["tick"] = Ticker(remote.step).median_ms(live, PASSES, [State.FOLLOWING])
        return _with_memory(readings, settings, "places", "policy")


def transfer(job: Job, size_mb: int) -> dict[str, Reading]:
    """The shipped model, padded with noise, as the registry stores a known version only once."""
    shipped, rng = Bundle(), np.random.default_rng(job.seed)
    files = {name: shipped.read(name) for name in shipped.manifest.sha256}
    padding = max(16, size_mb * 10**6 - sum(map(len, files.values())))
    folders = [
        write_bundle(job.folder / str(n), shipped.manifest, files | {"noise": rng.bytes(padding)})
        for n in range(PUSHES)
    ]

    def pull() -> None:
        with tempfile.TemporaryDirectory(dir=job.folder) as fresh:
            client.pull(pushes[0][0].id, Path(fresh, "model"))

    with _stack(workers=1) as settings:
        client = RegistryClient(settings)
        pushes = [timed(client.push, folder) for folder in folders]
        push_s = statistics.median(seconds for _, seconds in pushes)
        readings = {"push": Reading(size_mb / push_s), "pull": Reading(size_mb / median_s(pull))}
        readings = _with_memory(readings, settings, "registry")
    return readings | {"http": Reading(size_mb / _http_pull_s(folders[0]))}


def evaluation_s(job: Job, seed: int, routes: int) -> Reading:
    with _stack() as settings:
        version, jobs = (
            RegistryClient(settings).push(job.model).id,
            plan_jobs(routes=routes, seed=seed),
        )
        seconds = timed(lambda: list(TrainerClient(settings).evaluate(version, jobs)))[1]
        return Reading(seconds, "", _memory_mb(settings, "trainer", "rollout", "registry", "redis"))


def queue(job: Job) -> dict[str, Reading]:
    """The same worlds collected through the queue and by local processes."""

    def frames_per_s(host: Host, folder: Path) -> Reading:
        cache, count = TokenCache(folder / "tokens", 2**40), WORLDS_PER_WORKER * settings.workers
        worlds = (world_seed("training", job.seed, index) for index in range(count))
        jobs = [Task(w, 8, student, 0.5, 0.7, folder / f"{w}.shard", cache) for w in worlds]
        shards, seconds = timed(lambda: list(host.collect(jobs)))
        return Reading(sum(map(count_frames, shards)) / seconds)

    with _stack() as settings:
        student = Bundle(job.model).export(settings.home / "rounds" / "00")
        host = QueuedHost(settings, "bench", {}, lambda _: None)
        readings = {"queued": frames_per_s(host, settings.home / "queued")}
        readings = _with_memory(readings, settings, "rollout", "registry", "redis")
        local = frames_per_s(LocalHost(settings.workers), settings.home / "local")
    return readings | {"local": local}


def scaling(job: Job, counts: Sequence[int]) -> dict[str, Reading]:
    """Worker processes with a null simulator, and as many clients pulling the model at once."""

    def run_tasks() -> None:
        list(tasks.run_batch(client, [bytes(64)] * NULL_TASKS, stream="null"))

    def pull_all(count: int) -> None:
        folders = [settings.home / f"pull-{count}-{index}" for index in range(max(counts))]
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda folder: RegistryClient(settings).pull(version, folder), folders))

    readings = {}
    with _stack(workers=1) as settings:
        version, client = RegistryClient(settings).push(job.model).id, tasks.connect(settings)
        for count in counts:
            with _null_workers(settings, count, client):
                rate = NULL_TASKS / timed(run_tasks)[1]
            readings[f"tasks {count}"] = Reading(rate, "", _memory_mb(settings, "redis"))
            rate = max(counts) / timed(pull_all, count)[1]
            readings[f"pulls {count}"] = Reading(rate, "", _memory_mb(settings, "registry"))
    return readings


@contextmanager
def _stack(**values: Any) -> Iterator[Settings]:
    """Timing things is no reason to install programs, as starting a stack would."""
    for program in ("redis-server", "prometheus"):
        if not shutil.which(program):
            raise MissingError(f"the services need {program}; install it, or run `./just up` once")
    with scratch_stack(**values) as settings:
        yield settings


def _memory_mb(settings: Settings, *names: str) -> float:
    """Of this client and these services, which are no children of it."""
    pids = [service.pid for service in status(settings) if service.name in names]
    return sum(peak_mb(pid) for pid in (os.getpid(), *pids) if pid)


def _with_memory(
    readings: dict[str, Reading], settings: Settings, *names: str
) -> dict[str, Reading]:
    used_mb = _memory_mb(settings, *names)
    return {key: reading._replace(peak_mb=used_mb) for key, reading in readings.items()}


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


def _http_pull_s(folder: Path) -> float:
    """Each file from Python's HTTP server: fetched, hashed and written."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def pull() -> None:
        with tempfile.TemporaryDirectory(dir=folder.parent) as fresh:
            for name in os.listdir(folder):
                with direct.open(f"http://127.0.0.1:{server.server_port}/{name}") as response:
                    hashlib.sha256(data := response.read())
                Path(fresh, name).write_bytes(data)

    handler = functools.partial(_QuietHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            return median_s(pull)
        finally:
            server.shutdown()


@contextmanager
def _null_workers(settings: Settings, count: int, client: Any) -> Iterator[None]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    processes = [
        context.Process(target=_null_worker, args=(settings, i), daemon=True) for i in range(count)
    ]
    for process in processes:
        process.start()
    try:
        while client.info("clients")["blocked_clients"] < count:
            if not all(process.is_alive() for process in processes):
                raise RetraceError("a null worker died; see if memory ran out")
            time.sleep(0.1)
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()


def _null_worker(settings: Settings, index: int) -> None:
    tasks.Worker(tasks.connect(settings), f"null-{index}", lambda _: b"", stream="null").run(
        threading.Event()
    )
