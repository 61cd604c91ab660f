"""What every service has: health, reflection, limits, status codes, logs, metrics and shutdown."""

import json
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from retrace.errors import RetraceError, describe
from retrace_rpc import tls, watchdog
from retrace_rpc.channels import SIZE_OPTIONS
from retrace_rpc.settings import METRICS_PORT, Settings, join_address
from retrace_rpc.status import CODES

MAX_CALLS = 256  # Above the most workers, who all pull a model at the start of a round.
IDLE_S = 60.0  # How long a client may take over a stream's first message, or any of an upload's.
# A drive may rightly fall silent, as when its camera does. Pings find a client that has gone.
KEEPALIVE_OPTIONS = [("grpc.keepalive_time_ms", 20_000), ("grpc.http2.max_pings_without_data", 0)]
GRACE_S = 2.0

CALLS = prometheus_client.Counter("retrace_rpc_calls", "Finished calls", ["method", "code"])
log = logging.getLogger("retrace")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time_s": round(record.created, 3),
            "level": record.levelname,
            "event": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}), default=str)


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    log.setLevel(logging.INFO)


def note(event: str, level: int = logging.INFO, **fields: Any) -> None:
    log.log(level, event, extra={"fields": fields})


@contextmanager
def serving(
    settings: Settings, port: int, name: str, register: Callable[[grpc.Server], None]
) -> Iterator[threading.Event]:
    """Serve the service of this full name. The event is set when a signal asks it to stop."""
    settings.require_tls_for(settings.host)
    server = grpc.server(
        ThreadPoolExecutor(MAX_CALLS),
        interceptors=[_Guard()],
        maximum_concurrent_rpcs=MAX_CALLS,
        options=[
            *SIZE_OPTIONS,
            *KEEPALIVE_OPTIONS,
            ("grpc.so_reuseport", 0),
        ],  # Or a second copy would share the port.
    )
    register(server)
    checks = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        (name, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )
    _listen(server, settings, port)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    server.start()
    checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    note("serving", service=name, port=port)
    try:
        yield stop
    finally:
        checks.enter_graceful_shutdown()
        server.stop(GRACE_S).wait()
        note("stopped", service=name)


def _listen(server: grpc.Server, settings: Settings, port: int) -> None:
    address, secure = join_address(settings.host, port), {}
    try:
        if folder := settings.tls_dir:
            authority, key, ours = tls.read_certificates(folder)
            server.add_secure_port(
                address, grpc.ssl_server_credentials([(key, ours)], authority, True)
            )
            secure = {
                "certfile": str(folder / tls.CERTIFICATE_FILE),
                "keyfile": str(folder / tls.KEY_FILE),
                "client_cafile": str(folder / tls.AUTHORITY_FILE),
                "client_auth_required": True,
            }
        else:
            server.add_insecure_port(address)
        prometheus_client.start_http_server(port + METRICS_PORT, settings.host, **secure)  # type: ignore[arg-type]
    except (RuntimeError, OSError) as error:
        raise RetraceError(
            f"cannot listen on {address} ({describe(error)}); "
            "stop what is there, or set RETRACE_PORT"
        ) from None


class _Guard(grpc.ServerInterceptor):
    """Lets a servicer raise the library's errors and do nothing else about failure."""

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, method = continuation(handler_call_details), handler_call_details.method
        if handler is None or not method.startswith("/retrace."):
            return handler
        kinds = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
        kind = next(kind for kind in kinds if getattr(handler, kind))

        def call(request: Any, context: grpc.ServicerContext) -> Any:
            if handler.request_streaming:
                request = _timed(request, context, only_first=handler.response_streaming)
            return getattr(handler, kind)(request, context)

        def unary(request: Any, context: grpc.ServicerContext) -> Any:
            with _accounted(method, context):
                return call(request, context)

        def streaming(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with _accounted(method, context):
                yield from call(request, context)

        return handler._replace(**{kind: streaming if handler.response_streaming else unary})


def _timed(
    requests: Iterator[Any], context: grpc.ServicerContext, only_first: bool
) -> Iterator[Any]:
    while True:
        with watchdog.within(IDLE_S, context.cancel):
            request = next(requests, None)
        if request is None:
            return
        yield request
        if only_first:
            yield from requests


@contextmanager
def _accounted(method: str, context: grpc.ServicerContext) -> Iterator[None]:
    began_s, code, details = time.monotonic(), grpc.StatusCode.CANCELLED, ""
    try:
        yield
        code = grpc.StatusCode.OK
    except RetraceError as error:
        code, details = CODES[type(error)], str(error)[:2000]  # It travels in a header.
    except grpc.RpcError:
        raise  # The client went away, or gRPC has already refused what it sent.
    except Exception:
        log.exception("unexpected failure")
        code, details = grpc.StatusCode.INTERNAL, "the service failed; its log has the cause"
    finally:
        CALLS.labels(method, code.name).inc()
        seconds = round(time.monotonic() - began_s, 4)
        if code is not grpc.StatusCode.OK or not method.endswith(
            "/Step"
        ):  # Which comes every tick.
            note("call", method=method, code=code.name, seconds=seconds, details=details)
    if details:
        context.abort(code, details)
