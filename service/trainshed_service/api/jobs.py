"""Submitting, finding and steering jobs."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import BeforeValidator, Field

from trainshed_core.config import JobConfig
from trainshed_core.config.base import Section
from trainshed_core.config.job import Labels, Name, Priority
from trainshed_core.config.json_schema import posted_schema
from trainshed_core.config.parsing import Parsed
from trainshed_core.schemas.comparison import MAX_COMPARED
from trainshed_core.schemas.jobs import Job, JobPage, State, Timeline
from trainshed_core.schemas.service import Role
from trainshed_service import housekeeping, submission
from trainshed_service.api import examples
from trainshed_service.api.bodies import Document, UncheckedDocument
from trainshed_service.api.dependencies import (
    After,
    Api,
    Before,
    Cursor,
    ForMembers,
    ForOwners,
    ForViewers,
    JobId,
    Owner,
)
from trainshed_service.api.openapi import also
from trainshed_service.api.provenance import GitState
from trainshed_service.errors import Invalid
from trainshed_service.store.job_list import JobFilter

MAX_JOBS = 1000
"""The most jobs, or timeline entries, in one page."""

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
Limit = Annotated[int, Query(ge=1, le=MAX_JOBS, description="The most entries in the page.")]
DryRun = Annotated[bool, Query(description="Only check it, and answer 200 with what it would be.")]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=255,
        description="A request that repeats the key gets what the first one made.",
    ),
]
SeveralValues = BeforeValidator(lambda values: [part for v in values for part in v.split(",")])
States = Annotated[
    list[State] | None, SeveralValues, Query(description="Those in any of these states.")
]
Search = Annotated[
    str | None, Query(max_length=200, description="Part of a name, or the start of an id.")
]


class JobChange(Section):
    """What to change. A key that is left out, or null, stays as it is."""

    name: Name | None = None
    labels: Labels | None = None
    """They replace all the job's labels."""
    priority: Priority | None = None
    learning_rate_scale: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """Multiplies the configured learning rates, in place of any earlier scale."""


@router.post("", status_code=201, responses={200: {"model": Job}} | also(409))
async def submit_job(
    api: ForMembers,
    config: Annotated[
        Parsed, Depends(UncheckedDocument(JobConfig, examples.CONFIGS, schema=posted_schema))
    ],
    response: Response,
    git: GitState,
    dry_run: DryRun = False,
    key: IdempotencyKey = None,
) -> Job:
    """Queue a job from a config in JSON or YAML."""
    job = await to_thread.run_sync(
        submission.submit, api.backend, api.caller, config, key, dry_run, git
    )
    if dry_run:
        response.status_code = 200
        return job
    api.backend.scheduler.start()
    api.changed(job.id)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("", responses=also(304))
async def list_jobs(
    api: ForViewers,
    state: States = None,
    label: Annotated[
        list[str] | None,
        Query(max_length=20, description="Jobs with all of these: `key=value`, or just `key`."),
    ] = None,
    search: Search = None,
    owner: Owner = None,
    sweep: Annotated[
        str | None,
        Query(max_length=64, description="A sweep's id, for its trials; `none` for no trials."),
    ] = None,
    ids: Annotated[
        list[str] | None,
        Query(alias="id", max_length=MAX_COMPARED, description="Only the jobs with these ids."),
    ] = None,
    sort: Annotated[
        str,
        Query(
            max_length=210,
            description="`created_at`, `name`, `run_seconds` or `result.METRIC`, with `-` in front "
            "for the highest first. Jobs without the value come last.",
        ),
    ] = "-created_at",
    after: After = None,
    cursor: Cursor = None,
    before: Before = None,
    limit: Limit = 100,
) -> JobPage:
    """Jobs, by default the newest first."""
    query = partial(
        api.store.jobs.page,
        JobFilter(set(state or ()), label or (), search, sweep, owner, ids or ()),
        sort=sort,
        after=after or cursor,
        before=before,
        limit=limit,
    )
    return await api.read(query)


@router.get("/{job_id}", responses=also(304))
async def get_job(api: ForViewers, job_id: JobId) -> Job:
    """A job, with its state, progress and latest values."""

    async def read(as_owner: bool) -> Job:
        query = partial(api.store.jobs.get, job_id, lambda owner: as_owner)
        return await api.read_shared(("job", job_id, as_owner), query)

    if api.caller.may(Role.ADMIN):
        return await read(as_owner=True)
    job = await read(as_owner=False)
    return await read(as_owner=True) if api.caller.acts_for(job.owner) else job


@router.patch("/{job_id}", responses=also(409))
async def update_job(
    api: ForOwners,
    job_id: JobId,
    change: Annotated[JobChange, Depends(Document(JobChange, examples.CHANGES))],
) -> Job:
    """Rename or relabel a job, or change its priority or learning rate while it runs."""

    def update(job_id: str, by: str) -> Job:
        # An admin may have raised it, and sending that back unchanged is no fault.
        if (
            change.priority is not None
            and change.priority > api.store.jobs.get(job_id).priority
            and (why := submission.priority_problem(api.store, api.caller, change.priority))
        ):
            raise Invalid({"priority": why})
        return api.store.jobs.update(job_id, by, **dict(change))

    return await _change(api, update, job_id)


@router.post("/{job_id}/cancel", responses=also(409))
async def cancel_job(api: ForOwners, job_id: JobId) -> Job:
    """End a job for good. It keeps its events, logs and checkpoints."""
    return await _change(api, api.store.jobs.cancel, job_id)


@router.post("/{job_id}/pause", responses=also(409))
async def pause_job(api: ForOwners, job_id: JobId) -> Job:
    """Free a job's devices. A running job stays `running` until it has taken a checkpoint."""
    return await _change(api, api.store.jobs.pause, job_id)


@router.post("/{job_id}/resume", responses=also(409))
async def resume_job(api: ForOwners, job_id: JobId) -> Job:
    """Queue a paused or failed job again, to go on from its last checkpoint."""
    job = await _change(api, api.store.jobs.resume, job_id)
    api.backend.scheduler.start()
    return job


async def _change(api: Api, action: Callable[[str, str], Job], job_id: str) -> Job:
    job = await to_thread.run_sync(action, job_id, api.caller.name)
    api.changed(job_id)
    return job


_DELETED_LATER = "It is deleted. Its data could not be removed yet, and will go later."
DELETE_RESPONSES = also(409) | {
    202: {"description": _DELETED_LATER, "content": {"text/plain": {"schema": {"type": "string"}}}}
}


@router.delete("/{job_id}", status_code=204, response_class=Response, responses=DELETE_RESPONSES)
async def delete_job(api: ForOwners, job_id: JobId) -> Response:
    """Remove a job that has ended, with all its data."""
    gone = await to_thread.run_sync(housekeeping.delete_job, api.store, api.backend.storage, job_id)
    api.changed(job_id)
    return deleted(gone)


def deleted(data_is_gone: bool) -> Response:
    return Response(status_code=204) if data_is_gone else PlainTextResponse(_DELETED_LATER, 202)


@router.get("/{job_id}/timeline", responses=also(304))
async def get_timeline(
    api: ForViewers,
    job_id: JobId,
    after: After = None,
    cursor: Cursor = None,
    limit: Limit = MAX_JOBS,
) -> Timeline:
    """State changes, attempts, failures, checkpoints and changes, each with its reason."""
    return await api.read(lambda: api.store.timeline.page(job_id, after or cursor, limit))
