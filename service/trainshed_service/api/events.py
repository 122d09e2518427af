"""Events and log lines, by cursor, with an optional long poll."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, NamedTuple

import msgspec
from fastapi import APIRouter, Query, Request, Response

from trainshed_core.at import Operation
from trainshed_core.limits import MAX_SERIES_NAME
from trainshed_core.schemas.events import MAX_PAGE, EventPage
from trainshed_core.schemas.jobs import ACTIVE, State
from trainshed_core.schemas.logs import LogPage
from trainshed_service.api import exports
from trainshed_service.api.dependencies import (
    After,
    Api,
    Attempt,
    Cursor,
    Epoch,
    ForViewers,
    JobId,
    Rank,
)
from trainshed_service.api.openapi import also
from trainshed_service.api.replies import RawJson

MAX_WAIT_SECONDS = 30

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["events and logs"])
Name = Annotated[str | None, Query(max_length=MAX_SERIES_NAME, description="Only this series.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE, description="The most entries in the page.")]
Wait = Annotated[
    float,
    Query(
        ge=0,
        le=MAX_WAIT_SECONDS,
        description="Seconds to wait for something new, while the job is queued or running.",
    ),
]


class _Found(NamedTuple):
    body: bytes
    cursor: str
    has_entries: bool


@router.get("/events", response_model=EventPage, responses=also(304))
async def get_events(
    api: ForViewers,
    request: Request,
    job_id: JobId,
    name: Name = None,
    operation: Operation | None = None,
    rank: Rank = None,
    epoch: Epoch = None,
    attempt: Attempt = None,
    after: After = None,
    cursor: Cursor = None,
    limit: Limit = 1000,
    wait: Wait = 0,
) -> Response:
    """Every value that the job logged. Only `attempt` reaches those that a restart superseded."""

    def find(after: str | None) -> _Found:
        api.backend.scheduler.watch(job_id)
        page = api.store.events.page(job_id, name, operation, rank, epoch, attempt, after, limit)
        return _Found(page.json(), page.cursor, bool(page.events or page.more or page.rewind))

    return await _poll(api, request, job_id, find, after or cursor, wait)


@router.get(
    "/events/export", response_class=Response, responses=also(files=exports.MEDIA_TYPES.values())
)
async def export_events(
    api: ForViewers,
    job_id: JobId,
    format: exports.Format = "csv",
    name: Name = None,
    operation: Operation | None = None,
    rank: Rank = None,
    epoch: Epoch = None,
    attempt: Attempt = None,
) -> Response:
    """All the events so far, as one file."""

    def begin() -> Response:
        batches = api.store.events.export(job_id, name, operation, rank, epoch, attempt)
        return exports.export_events(batches, job_id, format)

    return await api.read(begin)


@router.get("/logs", response_model=LogPage, responses=also(304))
async def get_logs(
    api: ForViewers,
    request: Request,
    job_id: JobId,
    rank: Rank = None,
    attempt: Attempt = None,
    after: After = None,
    cursor: Cursor = None,
    limit: Limit = 1000,
    tail: Annotated[
        int | None,
        Query(ge=0, lt=2**31, description="Without a cursor, start so many lines before the end."),
    ] = None,
    wait: Wait = 0,
) -> Response:
    """What the job's ranks printed."""

    def find(after: str | None) -> _Found:
        api.backend.scheduler.watch(job_id)
        page = api.store.logs.page(job_id, rank, attempt, after, limit, tail)
        return _Found(msgspec.json.encode(page), page.cursor, bool(page.lines or page.more))

    return await _poll(api, request, job_id, find, after or cursor, wait)


async def _poll(
    api: Api,
    request: Request,
    job_id: str,
    find: Callable[[str | None], _Found],
    after: str | None,
    wait: float,
) -> Response:
    """The next page, as soon as it holds something or there is no more reason to wait."""
    if not wait:
        return RawJson(await api.read(lambda: find(after).body))
    changes = api.backend.changes
    now = asyncio.get_running_loop().time
    deadline = now() + wait

    def look(may_wait: bool) -> Response | None:
        nonlocal after
        # The state is read first, so that an ended job's last page lacks nothing.
        may_wait = may_wait and api.store.jobs.state(job_id) in (State.QUEUED, *ACTIVE)
        found = find(after)
        after = found.cursor
        return None if may_wait and not found.has_entries else RawJson(found.body)

    with changes.watch(job_id) as changed:
        while True:
            changed.clear()
            may_wait = now() < deadline and not changes.closed
            if response := await api.read(partial(look, may_wait)):
                return response
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await changed.wait()
            if await request.is_disconnected():
                deadline = 0
