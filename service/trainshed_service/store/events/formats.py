"""Stored events as JSON and as Arrow, with no Pydantic object for each."""

import math
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct

from trainshed_service.store.events.selection import COLUMNS
from trainshed_service.store.values import timestamps

if TYPE_CHECKING:
    import pyarrow as pa

Rows = list[tuple[Any, ...]]
"""Each has the fields of `selection.COLUMNS`."""

_TIME = COLUMNS.index("time")
_NOT_FINITE = {math.inf: "Infinity", -math.inf: "-Infinity"}


class _At(Struct, gc=False):
    epoch: int
    iteration: int
    rank: int
    thread: int
    frame: Raw | None
    operation: str


class _Event(Struct, gc=False):
    name: str
    value: float | str
    weight: float
    attempt: int
    time: str
    at: _At


class Page(Struct):
    """What `schemas.events.EventPage` describes."""

    events: list[_Event]
    cursor: str
    more: bool
    rewind: dict[str, int] | None = None

    def json(self) -> bytes:
        return msgspec.json.encode(self)


def to_page(rows: Rows, cursor: str, more: bool) -> Page:
    events = []
    for row, time in zip(rows, timestamps([row[_TIME] for row in rows]), strict=True):
        _, name, value, weight, attempt, _, epoch, iteration, rank, thread, frame, operation = row
        if value is None or not math.isfinite(value):
            value = _NOT_FINITE.get(value, "NaN")
        at = _At(epoch, iteration, rank, thread, frame and Raw(frame), operation)
        events.append(_Event(name, value, weight, attempt, time, at))
    return Page(events, cursor, more)


def export_schema() -> "pa.Schema":
    """The columns of an export. `frame` is JSON text."""
    import pyarrow as pa  # slow to load, and only exports need it

    types = dict.fromkeys(("name", "frame", "operation"), pa.string())
    types |= {"value": pa.float64(), "weight": pa.float64(), "time": pa.timestamp("ms", "UTC")}
    return pa.schema([(name, types.get(name, pa.int64())) for name in COLUMNS[1:]])


def to_record_batch(rows: Rows) -> "pa.RecordBatch":
    import pyarrow as pa

    schema = export_schema()
    columns = dict(zip(COLUMNS, zip(*rows, strict=True), strict=True))
    columns["value"] = tuple(math.nan if value is None else value for value in columns["value"])
    return pa.record_batch([pa.array(columns[f.name], f.type) for f in schema], schema=schema)
