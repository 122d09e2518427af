"""What a job's ranks printed."""

from trainshed_core.schemas.base import Schema, Time


class LogLine(Schema):
    time: Time
    attempt: int
    rank: int
    text: str


class LogPage(Schema):
    lines: list[LogLine]
    """Oldest first."""
    cursor: str
    """Pass it as `after` for what follows."""
    more: bool
    """Whether to ask again at once."""
    dropped: int
    """How many of the job's oldest lines are gone because its output passed the limit."""
