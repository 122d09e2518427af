"""Submitting, reading and steering sweeps."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, Path, Query, Response

from trainshed_core.config.base import Section
from trainshed_core.config.json_schema import SweepConfig, posted_sweep_schema
from trainshed_core.config.parsing import Parsed
from trainshed_core.config.sweep import SweepSettings, TrialCount
from trainshed_core.schemas.sweeps import Importance, Sweep, SweepPage, TrialPage, TrialState
from trainshed_service import housekeeping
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
    Owner,
)
from trainshed_service.api.jobs import (
    DELETE_RESPONSES,
    MAX_JOBS,
    DryRun,
    IdempotencyKey,
    Limit,
    Search,
    SeveralValues,
    States,
    deleted,
)
from trainshed_service.api.openapi import also
from trainshed_service.api.provenance import GitState
from trainshed_service.api.replies import RawJson
from trainshed_service.sweeps import submission

router = APIRouter(prefix="/v1/sweeps", tags=["sweeps"])
SweepId = Annotated[str, Path(description="The sweep's `id`.", examples=["s7d04be1c952"])]


class SweepChange(Section):
    """What to change. A key that is left out, or null, stays as it is."""

    trials: TrialCount | None = None
    """Trials that have been submitted stay. More make a sweep that has succeeded go on."""
    parallel: TrialCount | None = None


@router.post("", status_code=201, responses={200: {"model": Sweep}} | also(409))
async def submit_sweep(
    api: ForMembers,
    config: Annotated[
        Parsed,
        Depends(UncheckedDocument(SweepConfig, examples.SWEEPS, schema=posted_sweep_schema)),
    ],
    response: Response,
    git: GitState,
    dry_run: DryRun = False,
    key: IdempotencyKey = None,
) -> Sweep:
    """Start a sweep from a job's config with a `sweep` key, in JSON or YAML."""
    sweep = await to_thread.run_sync(
        submission.submit, api.backend, api.caller, config, key, dry_run, git
    )
    if dry_run:
        response.status_code = 200
        return sweep
    api.backend.scheduler.start()
    api.backend.changes.notify(sweep.id)
    response.headers["Location"] = f"/v1/sweeps/{sweep.id}"
    return sweep


@router.get("", responses=also(304))
async def list_sweeps(
    api: ForViewers,
    state: States = None,
    search: Search = None,
    owner: Owner = None,
    after: After = None,
    cursor: Cursor = None,
    before: Before = None,
    limit: Limit = 100,
) -> SweepPage:
    """Sweeps, the newest first."""
    page = api.store.sweeps.page
    return await api.read(
        lambda: page(set(state or ()), search, owner, after or cursor, before, limit)
    )


@router.get("/{sweep_id}", responses=also(304))
async def get_sweep(api: ForViewers, sweep_id: SweepId) -> Sweep:
    """A sweep, with its state, counts of trials and best trial."""
    return await api.read(lambda: api.store.sweeps.get(sweep_id, api.caller.acts_for))


@router.get("/{sweep_id}/trials", responses=also(304))
async def list_trials(
    api: ForViewers,
    sweep_id: SweepId,
    state: Annotated[
        list[TrialState] | None, SeveralValues, Query(description="Those in any of these states.")
    ] = None,
    sort: Annotated[
        str,
        Query(
            max_length=20,
            description="`number`, `-number`, `value`, `-value`, or `best` for the leaderboard. "
            "Trials without a value come last.",
        ),
    ] = "number",
    after: After = None,
    cursor: Cursor = None,
    before: Before = None,
    limit: Limit = MAX_JOBS,
) -> TrialPage:
    """A sweep's trials, each with its parameters and value."""
    query = partial(api.store.sweeps.trials, sweep_id, set(state or ()), sort)
    return await api.read(lambda: query(after or cursor, before, limit))


@router.get("/{sweep_id}/importance", response_model=Importance, responses=also(304))
async def get_importance(api: ForViewers, sweep_id: SweepId) -> Response:
    """How much each parameter matters for reaching the best values."""

    def work_out(sweep: Sweep) -> Importance:
        from trainshed_service.sweeps.importance import importance

        settings = SweepSettings.model_validate(sweep.config["sweep"])
        return importance(settings, api.store.trials.judged(sweep_id))

    def query() -> bytes:
        sweep = api.store.sweeps.get(sweep_id)
        judged = (TrialState.SUCCEEDED, TrialState.PRUNED, TrialState.FAILED)
        version = tuple(sweep.counts[state] for state in judged)
        return api.cache.get(("importance", sweep_id), version, lambda: work_out(sweep))

    return RawJson(await api.read(query))


@router.patch("/{sweep_id}", responses=also(409))
async def update_sweep(
    api: ForOwners,
    sweep_id: SweepId,
    change: Annotated[SweepChange, Depends(Document(SweepChange, examples.SWEEP_CHANGES))],
) -> Sweep:
    """Change how many trials a sweep has, or how many run at once."""
    sweep = await _change(api, partial(api.store.sweeps.update, **dict(change)), sweep_id)
    api.backend.scheduler.start()
    return sweep


@router.post("/{sweep_id}/cancel", responses=also(409))
async def cancel_sweep(api: ForOwners, sweep_id: SweepId) -> Sweep:
    """End a sweep and its trials for good."""
    return await _change(api, partial(api.store.sweeps.cancel, by=api.caller.name), sweep_id)


@router.post("/{sweep_id}/pause", responses=also(409))
async def pause_sweep(api: ForOwners, sweep_id: SweepId) -> Sweep:
    """Start no further trial, and pause the open ones. It stays `running` until they have."""
    return await _change(api, partial(api.store.sweeps.pause, by=api.caller.name), sweep_id)


@router.post("/{sweep_id}/resume", responses=also(409))
async def resume_sweep(api: ForOwners, sweep_id: SweepId) -> Sweep:
    """Go on with a paused sweep, or with a failed one and its failed trials."""
    sweep = await _change(api, partial(api.store.sweeps.resume, by=api.caller.name), sweep_id)
    api.backend.scheduler.start()
    return sweep


async def _change(api: Api, action: Callable[[str], list[str]], sweep_id: str) -> Sweep:
    for job_id in await to_thread.run_sync(action, sweep_id):
        api.changed(job_id)
    api.backend.changes.notify(sweep_id)
    return await api.read(lambda: api.store.sweeps.get(sweep_id))


@router.delete("/{sweep_id}", status_code=204, response_class=Response, responses=DELETE_RESPONSES)
async def delete_sweep(api: ForOwners, sweep_id: SweepId) -> Response:
    """Remove a sweep that has ended, with its trials' jobs and all their data."""
    storage = api.backend.storage
    gone = await to_thread.run_sync(housekeeping.delete_sweep, api.store, storage, sweep_id)
    return deleted(gone)
