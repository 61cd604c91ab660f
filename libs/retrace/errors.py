"""The one exception that Retrace raises for bad input."""

from pydantic import ValidationError


class RetraceError(Exception):
    """Bad input or a missing part. The message names the cause and the fix."""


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
