"""Events, media and log lines as they travel from a rank to the database."""

from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trainshed_core.at import At, Frame, Operation

EVENT_ROW = np.dtype(
    [
        ("series", "<i4"),  # index into EventBatch.series
        ("frame", "<i4"),  # index into EventBatch.frames
        ("epoch", "<i8"),
        ("iteration", "<i8"),
        ("thread", "<i8"),
        ("time", "<i8"),  # milliseconds since 1970, UTC
        ("value", "<f8"),
        ("weight", "<f8"),  # finite and not negative
    ]
)


class EventBatch(Struct, tag=True, frozen=True):
    """Consecutive events of one rank, in the order that they were logged."""

    first: int
    """How many events the rank logged before these, in this attempt."""
    series: list[tuple[str, Operation]]
    frames: list[Frame | None]
    packed: bytes
    """An array of `EVENT_ROW`."""

    @property
    def rows(self) -> NDArray[np.void]:
        return np.frombuffer(self.packed, EVENT_ROW)


class Media(Struct, tag=True, frozen=True):
    """A logged image or text."""

    number: int
    """How many the rank logged before it, in this attempt."""
    name: str
    kind: Literal["image", "text"]
    at: At
    time: int
    """Milliseconds since 1970, UTC."""
    data: bytes
    """A PNG file, or UTF-8."""
    caption: str = ""


class LogBatch(Struct, tag=True, frozen=True):
    """Consecutive lines of one rank's output."""

    first: int
    """How many lines the rank wrote before these, in this attempt."""
    time: int
    """Milliseconds since 1970, UTC."""
    lines: list[str]
