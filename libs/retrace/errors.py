"""What Retrace raises on purpose. The kinds matter only to a service, which maps them to codes."""

from pydantic import ValidationError


class RetraceError(Exception):
    """Bad input or a missing part. The message names the cause and the fix."""


class NotFoundError(RetraceError):
    """A name that nothing has."""


class ExistsError(RetraceError):
    """A name that is taken."""


class StateError(RetraceError):
    """A good request that does not suit how things stand now."""


class LimitError(RetraceError):
    """Too large, too many, or no room on the disk."""


class UnavailableError(RetraceError):
    """Another process did not answer, or a download failed. The same call may work later."""


class NoRoomError(RetraceError):
    """A scene has no floor where one was looked for."""


def describe(error: Exception) -> str:
    """Put an outside library's error on one line, to quote in a message of ours."""
    if isinstance(error, ValidationError):
        return "; ".join(
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
            for fault in error.errors()[:3]
        )
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split())[:300] or type(error).__name__
