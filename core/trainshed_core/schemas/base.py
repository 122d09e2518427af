"""What every schema is built from."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer, WithJsonSchema


class Schema(BaseModel):
    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="strings", defer_build=True
    )


class Paged(Schema):
    """A page of a sorted list."""

    total: int
    """How many entries match, on all pages together."""
    offset: int
    """How many of them come before this page."""
    cursor: str | None
    """Pass it as `after` for the next page; null on the last one."""
    previous: str | None
    """Pass it as `before` for the page before; null on the first one."""


def _to_milliseconds(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


_NUMBER: dict[str, Any] = {
    "anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]
}
Value = Annotated[float, WithJsonSchema(_NUMBER)]
"""A logged number. In JSON, those that are not finite are text."""
Time = Annotated[
    datetime,
    PlainSerializer(_to_milliseconds, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]
