"""The client's end of a connection."""

import queue
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from retrace.errors import UnavailableError
from retrace_rpc import tls, watchdog
from retrace_rpc.settings import Settings, split_address
from retrace_rpc.status import translated

MAX_MESSAGE_BYTES = 32 * 2**20  # A raw 4K frame is 25 MB.
CHUNK_BYTES = 2**20
CALL_S, TRANSFER_S = 30.0, 600.0
SIZE_OPTIONS = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
Request = TypeVar("Request")
Response = TypeVar("Response")


def open_channel(settings: Settings, address: str) -> grpc.Channel:
    settings.require_tls_for(split_address(address)[0])
    options = [
        *SIZE_OPTIONS,
        ("grpc.enable_http_proxy", 0),  # Or a shell's proxy would be sent our pictures.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit a back-off.
    ]
    if settings.tls_dir is None:
        return grpc.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(*tls.read_certificates(settings.tls_dir))
    return grpc.secure_channel(address, credentials, options)


def is_healthy(settings: Settings, address: str) -> bool:
    with open_channel(settings, address) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=2
            )
        except grpc.RpcError:
            return False
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def chunks(data: bytes) -> Iterator[bytes]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data) or 1, CHUNK_BYTES))


class Conversation(Generic[Request, Response]):
    """A two-way stream used in turns: one request, one response, each with its own deadline."""

    def __init__(self, service: str, method: Callable[[Iterator[Request]], Any]) -> None:
        self._service = service
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._call = method(iter(self._requests.get, None))

    def ask(self, request: Request, seconds: float) -> Response:
        self._requests.put(request)
        try:
            with translated(self._service), watchdog.within(seconds, self._call.cancel):
                if (response := next(self._call, None)) is None:
                    raise UnavailableError(
                        f"the {self._service} service ended the run; start another"
                    )
        except BaseException:
            self.close()  # Or gRPC's sending thread would wait on our queue for ever.
            raise
        return response

    def close(self) -> None:
        self._requests.put(None)
        self._call.cancel()
