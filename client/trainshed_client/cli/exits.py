"""Errors as a few lines, and the exit codes."""

import sys

from trainshed_client.cli.text import plain
from trainshed_client.errors import Invalid, TrainshedError, Unauthorized, Unreachable

FAILED = 1
"""The job did not succeed, or the service refused."""
BAD_INPUT = 2
NO_SERVICE = 3
INTERRUPTED = 130


def report(error: TrainshedError | OSError) -> int:
    """Print `error`, and give the exit code for it."""
    lines = str(error).split("\n")
    if isinstance(error, OSError) and error.strerror:
        lines = [
            ": ".join(map(str, filter(None, [error.filename2 or error.filename, error.strerror])))
        ]
    elif isinstance(error, Invalid) and len(error.faults) > 1:
        lines = [f"{len(error.faults)} problems", *(f"  {fault}" for fault in error.faults)]
    print("error:", "\n".join(map(plain, lines)), file=sys.stderr)
    if isinstance(error, Invalid):
        return BAD_INPUT
    return NO_SERVICE if isinstance(error, Unreachable | Unauthorized) else FAILED
