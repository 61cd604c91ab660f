"""What the services cost. Each benchmark starts a stack of its own."""

import multiprocessing
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from retrace.benchmarks.tick import PASSES, drive_frames, row, tick_times_ms
from retrace.navigation.bundle import Bundle
from retrace.navigation.navigator import Navigator
from retrace.routes.route import teach
from retrace.sim.seeds import world_seed
from retrace.training.collect import Task
from retrace.training.host import Host, LocalHost
from retrace.training.shards import TokenCache, count_frames
from retrace_rpc import tasks
from retrace_rpc.clients.registry import RegistryClient
from retrace_rpc.clients.robot import PlacesClient, RemoteNavigator
from retrace_rpc.queued import QueuedHost
from retrace_rpc.settings import Settings
from retrace_services.stack.control import scratch_stack

WORLDS_PER_WORKER = 12
NULL_TASKS = 4000
WORKER_COUNTS = (1, 4, 16, 64)
Rows = list[dict[str, Any]]


def time_services(model: str, seed: int) -> Rows:
    """A 640x360 tick through policy and places, against the same tick in this process."""
    frames, ours_ms, local_ms = drive_frames(seed), [], []
    with scratch_stack(workers=1, model=model) as settings:
        PlacesClient(settings).put("bench", route := teach(frames))
        for _ in range(PASSES):
            with closing(RemoteNavigator(settings, "bench", simulated=True)) as remote:
                ours_ms += tick_times_ms(remote.step, frames)
            local_ms += tick_times_ms(Navigator(route, model=model).step, frames)
    return [row("services", float(np.median(ours_ms)), float(np.median(local_ms)), "ms")]


def time_queue(model: str, seed: int) -> Rows:
    """The same worlds collected through the queue and by local processes."""
    with scratch_stack() as settings:
        student = Bundle(model).export(settings.home / "rounds" / "00")

        def frames_per_s(host: Host, folder: Path) -> float:
            cache = TokenCache(folder / "tokens", 2**40)
            worlds = (
                world_seed("training", seed, i) for i in range(WORLDS_PER_WORKER * settings.workers)
            )
            jobs = [Task(w, 8, student, 0.5, 0.7, folder / f"{w}.shard", cache) for w in worlds]
            began_s = time.monotonic()
            shards = list(tqdm(host.collect(jobs), folder.name, len(jobs)))
            seconds = time.monotonic() - began_s
            return sum(map(count_frames, shards)) / seconds

        queued = frames_per_s(
            QueuedHost(settings, "bench", {}, lambda _: None), settings.home / "queued"
        )
        local = frames_per_s(LocalHost(settings.workers), settings.home / "local")
    return [row("queue", queued, local, "frames/s")]


def time_scaling(model: str, seed: int) -> Rows:
    """Worker processes with a null simulator, and as many clients pulling the model at once."""
    rows = []
    with scratch_stack(workers=1) as settings:
        version, client = RegistryClient(settings).push(model).id, tasks.connect(settings)
        for count in tqdm(WORKER_COUNTS, "scaling"):
            with _null_workers(settings, count, client):
                began_s = time.monotonic()
                done = sum(
                    1 for _ in tasks.run_batch(client, [bytes(64)] * NULL_TASKS, stream="null")
                )
                rows.append(
                    row(
                        f"queue, {count} workers",
                        done / (time.monotonic() - began_s),
                        None,
                        "tasks/s",
                    )
                )
            folders = [settings.home / f"pull-{count}-{i}" for i in range(max(WORKER_COUNTS))]
            began_s = time.monotonic()
            with ThreadPoolExecutor(count) as pool:
                list(
                    pool.map(lambda folder: RegistryClient(settings).pull(version, folder), folders)
                )
            rows.append(
                row(
                    f"registry, {count} workers",
                    len(folders) / (time.monotonic() - began_s),
                    None,
                    "pulls/s",
                )
            )
    return rows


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
