"""Several jobs side by side."""

from trainshed_core.schemas.base import Schema
from trainshed_core.schemas.history import History

MAX_COMPARED = 100
"""The most jobs whose curves one call gives."""


class Histories(Schema):
    histories: dict[str, History]
    """By job id."""
