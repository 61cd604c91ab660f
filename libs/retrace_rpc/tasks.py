"""The task queue: one Redis stream, and a consumer group of workers.

Redis is only the messenger. A batch holds a lease that its owner renews; if Redis forgets the
lease, the owner sends again whatever is unfinished, and if the owner dies, workers drop its tasks.
"""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from retrace.errors import RetraceError, StateError, UnavailableError, describe
from retrace_rpc import tls
from retrace_rpc.server import log, note
from retrace_rpc.settings import Settings, split_address
from retrace_rpc.status import patiently

TASKS, GROUP, SET_ASIDE = "retrace:tasks", "workers", "retrace:set-aside"
LEASE_S = 15
HEARTBEAT_S, RECLAIM_S = 1.0, 8.0
MAX_ATTEMPTS = 3
LONGEST_TASK_S = 900.0  # Then its worker counts as hung, and another takes it.


def connect(settings: Settings) -> Any:
    host, port = split_address(settings.address("redis"))
    settings.require_tls_for(host)
    password = settings.redis_password
    if not password and settings.password_file.exists():
        password = settings.password_file.read_text().strip()
    secure: dict[str, Any] = {}
    if folder := settings.tls_dir:
        secure = {
            "ssl": True,
            "ssl_check_hostname": True,
            "ssl_ca_certs": str(folder / tls.AUTHORITY_FILE),
            "ssl_certfile": str(folder / tls.CERTIFICATE_FILE),
            "ssl_keyfile": str(folder / tls.KEY_FILE),
        }
    # No retries of its own: it would send a batch twice. Protocol 2, for replies of a known shape.
    return redis.Redis(
        host,
        port,
        password=password,
        socket_timeout=10,
        retry=Retry(NoBackoff(), 0),
        protocol=2,
        **secure,
    )


def run_batch(
    client: Any,
    bodies: Sequence[bytes],
    wanted: Callable[[], bool] = lambda: True,
    stream: str = TASKS,
) -> Generator[tuple[int, bytes], None, None]:
    """Yield (index, result) once for each task, as they finish. Raises if one is set aside."""
    batch, pending = secrets.token_hex(8), dict(enumerate(bodies))
    cursor = b"0"

    def read() -> list[tuple[bytes, dict[bytes, bytes]]]:
        try:
            if not client.exists(_lease(batch)):
                _submit(client, stream, batch, pending)
            streams = client.xread({_results(batch): cursor}, count=64, block=1000)
        except redis.AuthenticationError:
            raise StateError("Redis refused the password; check RETRACE_REDIS_PASSWORD") from None
        except redis.RedisError as error:
            raise UnavailableError(
                f"Redis failed ({describe(error)}); see `retrace status`"
            ) from None
        return streams[0][1] if streams else []

    try:
        with _beating(lambda: client.expire(_lease(batch), LEASE_S)):
            while pending and wanted():
                for cursor, fields in patiently(read):
                    with suppress(redis.RedisError):
                        client.xdel(_results(batch), cursor)
                    index = int(fields[b"index"])
                    if pending.pop(index, None) is None:
                        continue  # Done twice.
                    if b"reason" in fields:
                        raise StateError(f"a task was set aside: {fields[b'reason'].decode()}")
                    yield index, fields[b"result"]
    finally:
        with suppress(redis.RedisError):
            client.delete(_lease(batch), _results(batch))


def in_order(results: Iterator[tuple[int, bytes]]) -> Iterator[bytes]:
    early, wanted = {}, 0
    for index, result in results:
        early[index] = result
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1


def _submit(client: Any, stream: str, batch: str, pending: dict[int, bytes]) -> None:
    with client.pipeline() as transaction:
        for index, body in pending.items():
            transaction.xadd(stream, {"batch": batch, "index": index, "body": body})
        transaction.set(_lease(batch), 1, ex=LEASE_S)
        transaction.execute()


def _lease(batch: str) -> str:
    return f"retrace:lease:{batch}"


def _results(batch: str) -> str:
    return f"retrace:results:{batch}"


class Worker:
    def __init__(
        self, client: Any, name: str, work: Callable[[bytes], bytes], stream: str = TASKS
    ) -> None:
        self._stream = stream
        self._client, self._name, self._work = client, name, work
        self._next_reclaim_s = 0.0

    def run(self, stop: threading.Event, paused: Callable[[], bool] = lambda: False) -> None:
        while not stop.is_set():
            try:
                if paused():
                    stop.wait(0.1)
                elif taken := self._reclaim() or self._take():
                    self._do(*taken, stop)
            except redis.RedisError as error:
                if "NOGROUP" in str(error):
                    with suppress(redis.RedisError):  # Another worker may be first.
                        self._client.xgroup_create(self._stream, GROUP, "0", mkstream=True)
                else:
                    note("Redis failed", logging.WARNING, cause=describe(error))
                    stop.wait(1)

    def _take(self) -> tuple[bytes, dict[bytes, bytes], int] | None:
        streams = self._client.xreadgroup(
            GROUP, self._name, {self._stream: ">"}, count=1, block=1000
        )
        return (streams[0][1][0][0], streams[0][1][0][1], 1) if streams else None

    def _reclaim(self) -> tuple[bytes, dict[bytes, bytes], int] | None:
        """Take over a task whose worker has gone quiet. XAUTOCLAIM would need Redis 6.2."""
        if time.monotonic() < self._next_reclaim_s:
            return None
        for held in self._client.xpending_range(self._stream, GROUP, "-", "+", 1024):
            if held["time_since_delivered"] >= 1000 * RECLAIM_S:
                claimed = self._client.xclaim(
                    self._stream, GROUP, self._name, int(1000 * RECLAIM_S), [held["message_id"]]
                )
                if claimed and claimed[0][1]:
                    return (*claimed[0], held["times_delivered"] + 1)
        self._next_reclaim_s = time.monotonic() + HEARTBEAT_S
        return None

    def _do(
        self, entry: bytes, task: dict[bytes, bytes], attempt: int, stop: threading.Event
    ) -> None:
        batch = task[b"batch"].decode()
        if not self._client.exists(_lease(batch)):
            return self._finish(entry, task, {})
        if attempt > MAX_ATTEMPTS:
            return self._finish(
                entry, task, {"reason": f"its worker died or hung {MAX_ATTEMPTS} times"}
            )
        hold = partial(
            self._client.xclaim, self._stream, GROUP, self._name, 0, [entry], justid=True
        )
        try:
            with _beating(hold, LONGEST_TASK_S):
                # A dead registry is not the task's fault, and costs it no attempt.
                result = patiently(self._work, task[b"body"], stop=stop)
        except Exception as error:  # Whatever a task does, the worker goes on to the next.
            reason = str(error) if isinstance(error, RetraceError) else repr(error)
            log.warning("task failed", exc_info=True, extra={"fields": {"attempt": attempt}})
            if attempt >= MAX_ATTEMPTS and not stop.is_set():
                return self._finish(entry, task, {"reason": reason})
            # Mark it as long idle, so that it is tried again at once.
            hold(idle=int(1000 * RECLAIM_S))
            self._next_reclaim_s = 0.0
        else:
            self._finish(entry, task, {"result": result})

    def _finish(self, entry: bytes, task: dict[bytes, bytes], outcome: dict[str, Any]) -> None:
        results = _results(task[b"batch"].decode())
        with self._client.pipeline() as transaction:
            if outcome:
                transaction.xadd(results, {"index": task[b"index"], **outcome}).expire(
                    results, 3600
                )
            if "reason" in outcome:
                transaction.xadd(SET_ASIDE, {"body": task[b"body"], **outcome}, maxlen=1000)
            transaction.xack(self._stream, GROUP, entry).xdel(self._stream, entry).execute()


@contextmanager
def _beating(beat: Callable[[], object], longest_s: float = math.inf) -> Iterator[None]:
    """Tell Redis every second that we are alive, whatever the block is busy with."""
    done, deadline_s = threading.Event(), time.monotonic() + longest_s

    def repeat() -> None:
        while not done.wait(HEARTBEAT_S) and time.monotonic() < deadline_s:
            with suppress(redis.RedisError):
                beat()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
