"""Curves and summaries of a job's events."""

import math
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from trainshed_core.at import Operation
from trainshed_core.schemas.base import Schema, Time, Value
from trainshed_core.schemas.tabular import Tabular

MAX_POINTS = 100_000
"""The most points in one curve."""


class HistoryRow(Schema):
    """One point of a curve: a single iteration, or a bucket that reaches up to the next point."""

    iteration: int
    time: Time
    mean: float | None
    min: float | None
    max: float | None
    nonfinite: int


class History(Schema, Tabular):
    """A curve, as parallel arrays with one entry for each point."""

    name: str
    operation: Operation
    rank: int | None
    """Null for the job's own curve: at each iteration, the weighted mean over ranks."""
    bucket: int
    """How many iterations a point spans; 1 where each iteration is a point."""
    iteration: list[int]
    """The first iteration of the point that has a value."""
    time: list[str]
    """When that iteration was logged, in RFC 3339 and UTC."""
    mean: list[float | None]
    """The weighted mean of the point's finite values. Null, like `min` and `max`, without any."""
    min: list[float | None]
    max: list[float | None]
    nonfinite: list[int]
    """At how many of the point's iterations the curve is NaN or infinite."""

    def columns(self) -> dict[str, list[Any]]:
        """The fields of a `HistoryRow`, with times as `datetime`s and NaN for a missing number."""
        columns = {
            field: [math.nan if value is None else value for value in getattr(self, field)]
            for field in HistoryRow.model_fields
        }
        return columns | {"time": [*map(datetime.fromisoformat, self.time)]}

    def rows(self) -> list[dict[str, int | float | str | None]]:
        """The points, each with the fields of a `HistoryRow`."""
        fields = list(HistoryRow.model_fields)
        points = zip(*(getattr(self, field) for field in fields), strict=True)
        return [dict(zip(fields, point, strict=True)) for point in points]


AxisUnit = Literal["epochs", "samples", "seconds"]


class Axis(Schema):
    """How far a job had got after some of its iterations. Between them, interpolate.

    Both lists are empty where the job's events do not tell.
    """

    iteration: list[int]
    """Rising. -1 stands for the start."""
    value: list[float]
    """Never falling."""


class Epoch(Schema):
    """What each operation last logged in the epoch. The training `loss` is the epoch's mean."""

    epoch: int
    training: dict[str, Value] = Field(default_factory=dict)
    training_validation: dict[str, Value] = Field(default_factory=dict)
    evaluation: dict[str, Value] = Field(default_factory=dict)
    inference: dict[str, Value] = Field(default_factory=dict)


class Epochs(Schema):
    epochs: list[Epoch]


class Series(Schema):
    name: str
    operation: Operation
    ranks: list[int]
    """The ranks that logged it."""
    events: int
    first_iteration: int
    last_iteration: int


class SeriesList(Schema):
    series: list[Series]
    """By name, then operation."""
