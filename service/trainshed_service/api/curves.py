"""Curves and summaries of a job's events."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from trainshed_core.at import Operation
from trainshed_core.limits import MAX_SERIES_NAME
from trainshed_core.schemas.comparison import MAX_COMPARED, Histories
from trainshed_core.schemas.history import (
    MAX_POINTS,
    Axis,
    AxisUnit,
    Epochs,
    History,
    HistoryRow,
    SeriesList,
)
from trainshed_service.api import exports
from trainshed_service.api.dependencies import Api, ForViewers, Iteration, JobId
from trainshed_service.api.openapi import also
from trainshed_service.api.replies import RawJson
from trainshed_service.errors import Invalid

MAX_COMPARED_POINTS = 1_000_000
"""The most points that one call gives over all its curves."""

router = APIRouter(prefix="/v1", tags=["history"])
Name = Annotated[str, Query(max_length=MAX_SERIES_NAME, description="The series.")]
Points = Annotated[
    int,
    Query(ge=1, le=MAX_POINTS, description="With more iterations than this, they are bucketed."),
]
CurveRank = Annotated[
    int | None, Query(ge=0, lt=2**31, description="Default: the weighted mean over all ranks.")
]
Curve = tuple[str, Operation, int, int | None, int | None, int | None]
"""The name, operation, points, rank, start and end."""


@router.get(
    "/jobs/{job_id}/history",
    response_model=History | list[HistoryRow],
    responses=also(304, files=exports.MEDIA_TYPES.values()),
)
async def get_history(
    api: ForViewers,
    job_id: JobId,
    name: Name = "loss",
    operation: Operation = Operation.TRAINING,
    points: Points = 1000,
    rank: CurveRank = None,
    start: Iteration = None,
    end: Iteration = None,
    format: Annotated[
        Literal["json", "rows", "csv", "parquet"],
        Query(description="`json` gives parallel arrays, `rows` a list of points."),
    ] = "json",
) -> Response:
    """One curve. Its `min` and `max` keep every spike, however few the points."""
    curve = name, operation, points, rank, start, end

    def history() -> History:
        api.backend.scheduler.watch(job_id)
        return api.store.history.history(job_id, *curve)

    if format == "json":
        return RawJson(await api.read_shared((job_id, curve), partial(_curve, api, job_id, curve)))
    if format == "rows":
        return RawJson(await api.read(lambda: msgspec.json.encode(history().rows())))
    return await api.read(lambda: exports.export_history(history(), job_id, format))


@router.get("/history", response_model=Histories, responses=also(304, 404))
async def compare_histories(
    api: ForViewers,
    job: Annotated[list[str], Query(min_length=1, max_length=MAX_COMPARED, description="Job ids.")],
    name: Name = "loss",
    operation: Operation = Operation.TRAINING,
    points: Points = 1000,
    rank: CurveRank = None,
    start: Iteration = None,
    end: Iteration = None,
) -> Response:
    """The same curve of several jobs."""
    curve = name, operation, points, rank, start, end
    job_ids = dict.fromkeys(job_id for ids in job for job_id in ids.split(","))
    if len(job_ids) > MAX_COMPARED:
        raise Invalid({"job": f"should name at most {MAX_COMPARED} jobs"})
    if points > (most := MAX_COMPARED_POINTS // len(job_ids)):
        raise Invalid({"points": f"should be at most {most} for {len(job_ids)} jobs"})

    def query() -> bytes:
        curves = {job_id: msgspec.Raw(_curve(api, job_id, curve)) for job_id in job_ids}
        return msgspec.json.encode({"histories": curves})

    return RawJson(await api.read_shared(("curves", *job_ids, curve), query))


@router.get("/jobs/{job_id}/epochs", response_model=Epochs, responses=also(304))
async def get_epochs(api: ForViewers, job_id: JobId) -> Response:
    """Each epoch's mean loss and its last validation."""
    epochs = partial(api.store.history.epochs, job_id)
    return RawJson(await api.read(lambda: _cached(api, job_id, "epochs", epochs)))


@router.get("/jobs/{job_id}/axis", responses=also(304))
async def get_axis(
    api: ForViewers,
    job_id: JobId,
    unit: Annotated[AxisUnit, Query(description="`seconds` leaves out pauses and restarts.")],
) -> Axis:
    """What turns a curve's iterations into epochs, samples or seconds of training."""
    return await api.read(lambda: api.store.axes.axis(job_id, unit))


@router.get("/jobs/{job_id}/series", response_model=SeriesList, responses=also(304))
async def get_series(api: ForViewers, job_id: JobId) -> Response:
    """The series that the job has logged."""
    series = partial(api.store.history.series, job_id)
    return RawJson(await api.read(lambda: _cached(api, job_id, "series", series)))


def _curve(api: Api, job_id: str, curve: Curve) -> bytes:
    api.backend.scheduler.watch(job_id)
    return _cached(api, job_id, curve, partial(api.store.history.history, job_id, *curve))


def _cached(api: Api, job_id: str, what: Curve | str, make: Callable[[], BaseModel]) -> bytes:
    return api.cache.get((job_id, what), api.store.events.version(job_id), make)
