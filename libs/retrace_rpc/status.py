"""Our errors as gRPC status codes, and back."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from grpc import StatusCode

from retrace import errors

CODES = {
    errors.NotFoundError: StatusCode.NOT_FOUND,
    errors.ExistsError: StatusCode.ALREADY_EXISTS,
    errors.StateError: StatusCode.FAILED_PRECONDITION,
    errors.LimitError: StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: StatusCode.UNAVAILABLE,
    errors.RetraceError: StatusCode.INVALID_ARGUMENT,
}
NO_ANSWER = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)
OUTAGE_S = 600.0  # How long a run waits for a service, the store or Redis to come back.
T = TypeVar("T")


@contextmanager
def translated(service: str) -> Iterator[None]:
    """Raise a failed call's status as the error that it stands for."""
    try:
        yield
    except grpc.RpcError as error:
        details = error.details() or ""
        if error.code() in NO_ANSWER:
            raise errors.UnavailableError(
                f"no answer from the {service} service ({details[:200]}); see `retrace status`, "
                "or start it with `./just up`"
            ) from None
        kinds = {code: kind for kind, code in CODES.items()}
        raise kinds.get(error.code(), errors.RetraceError)(details) from None


def patiently(call: Callable[..., T], *arguments: Any, stop: threading.Event | None = None) -> T:
    """Repeat a call that is safe to repeat, while what it needs is restarting."""
    deadline_s, cause = time.monotonic() + OUTAGE_S, ""
    while True:
        try:
            return call(*arguments)
        except errors.UnavailableError as error:
            if str(error) != cause:
                logging.getLogger("retrace").warning(
                    "waiting", extra={"fields": {"cause": (cause := str(error))}}
                )
            if (stop or threading.Event()).wait(0.5) or time.monotonic() > deadline_s:
                raise
