"""The Python client and the `trainshed` command."""

from typing import TYPE_CHECKING, Any

from trainshed_client.errors import (
    Conflict,
    Invalid,
    NotFound,
    Refused,
    TimedOut,
    TrainshedError,
    Unauthorized,
    Unreachable,
)

if TYPE_CHECKING:
    from trainshed_client.client import Client
    from trainshed_core.schemas.events import Event, Rewind

__all__ = [
    "Client",
    "Conflict",
    "Event",
    "Invalid",
    "NotFound",
    "Refused",
    "Rewind",
    "TimedOut",
    "TrainshedError",
    "Unauthorized",
    "Unreachable",
]


def __getattr__(name: str) -> Any:
    # These load at first use, so that `trainshed --help` waits for neither httpx nor Pydantic.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trainshed_client import client

    return getattr(client, name)
