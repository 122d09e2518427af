"""Events: every value that a job logged."""

from trainshed_core.at import At
from trainshed_core.schemas.base import Schema, Time, Value

MAX_PAGE = 10_000
"""The most events or log lines in one page."""


class Event(Schema):
    name: str
    value: Value
    weight: float
    """What the value counts for in a mean. For `loss` it is the loss's denominator."""
    attempt: int
    time: Time
    at: At


class Rewind(Schema):
    """A restart has superseded events. Drop what you hold from `iteration` on."""

    attempt: int
    """The attempt that restarted."""
    iteration: int


class EventPage(Schema):
    events: list[Event]
    """In the order that they were stored, which for each rank is the order they were logged in."""
    cursor: str
    """Pass it as `after` for what follows."""
    more: bool
    """Whether to ask again at once."""
    rewind: Rewind | None
    """Where it is set the page is empty, and the next ones bring all that is valid from there."""
