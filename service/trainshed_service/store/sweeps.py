"""Sweeps as their users see and steer them."""

import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, Row, Select, bindparam, case, delete, func, select, update

from trainshed_core.config.sweep import SweepSettings
from trainshed_core.config.trials import planned_trials
from trainshed_core.config.validation import unknown
from trainshed_core.schemas.jobs import ENDED, State
from trainshed_core.schemas.provenance import Git
from trainshed_core.schemas.sweeps import (
    ENDED_TRIALS,
    SWEEP_ID_PREFIX,
    Sweep,
    SweepPage,
    Trial,
    TrialPage,
    TrialState,
)
from trainshed_service.errors import Conflict, Invalid
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.job_list import fold, is_found
from trainshed_service.store.jobs import Idempotency, delete_jobs, pause_job, resume_job
from trainshed_service.store.ownership import JobRow
from trainshed_service.store.paging import Order, read_page
from trainshed_service.store.states import move
from trainshed_service.store.tables.jobs import jobs
from trainshed_service.store.tables.sweeps import sweeps, trials
from trainshed_service.store.timeline import by_request
from trainshed_service.store.trials import (
    GOING,
    SweepRow,
    best_first,
    count_submitted,
    move_sweep,
    sweep_row,
)
from trainshed_service.store.uploads import keep_for_sweep
from trainshed_service.store.values import storable
from trainshed_service.store.webhooks import with_notify

MAX_RETRIED = 20
"""How many of its failed trials a failed sweep runs again when it is resumed."""
_DELETED_AT_ONCE = 200

_TRIAL_STATE = case(
    (trials.c.state.is_not(None), trials.c.state),
    # A trial succeeds only together with its value, a moment after its job.
    (jobs.c.state == State.SUCCEEDED, TrialState.RUNNING.value),
    else_=func.coalesce(jobs.c.state, TrialState.CANCELLED.value),
)
_WITH_OPEN_JOBS = trials.outerjoin(jobs, trials.c.state.is_(None) & (jobs.c.key == trials.c.job))
_OF_SWEEP = trials.c.sweep == bindparam("key")
# With the states spelt out, the index alone answers it.
_ENDED_COUNTS = (
    select(trials.c.state, func.count())
    .where(_OF_SWEEP, trials.c.state.in_(sorted(ENDED_TRIALS)))
    .group_by(trials.c.state)
)
_OPEN_STATES = (
    select(_TRIAL_STATE).select_from(_WITH_OPEN_JOBS).where(_OF_SWEEP, trials.c.state.is_(None))
)
_TRIALS = select(
    *trials.c["number", "parameters", "value", "has_model"],
    *jobs.c["at", "run_milliseconds"],
    jobs.c.id.label("job"),
    _TRIAL_STATE.label("state"),
    func.coalesce(trials.c.reason, jobs.c.reason, "").label("reason"),
).outerjoin_from(trials, jobs)


class SweepStore:
    """The methods that steer a sweep give the ids of the jobs that they changed."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        config: dict[str, Any],
        devices: dict[str, Any],
        idempotency: Idempotency | None,
        owner: str,
        git: Git | None = None,
    ) -> Sweep:
        """If the key is taken, give the sweep that has it."""
        sweep_id = SWEEP_ID_PREFIX + secrets.token_hex(6)[1:]
        values = _new_row(sweep_id, config, owner) | {"devices": devices, "git": git and dict(git)}
        if idempotency:
            values |= {"idempotency_key": idempotency.key, "request_hash": idempotency.request_hash}
        statement = (
            self._database.insert(sweeps)
            .on_conflict_do_nothing(index_elements=[sweeps.c.idempotency_key])
            .returning(sweeps.c.key)
        )
        with self._database.write() as connection:
            if (key := connection.scalar(statement, values)) is not None:
                keep_for_sweep(connection, key, config, owner)
                return _sweep(values, {}, None, for_owner=True)
        earlier = idempotency and self.repeated(idempotency)
        if not earlier:
            raise Conflict("the sweep that had this Idempotency-Key was just deleted; try again")
        return earlier

    def preview(self, config: dict[str, Any], owner: str) -> Sweep:
        """The sweep that `create` would make, with an empty id."""
        row = _new_row("", config, owner) | {"reason": "a dry run: nothing was queued"}
        return _sweep(row, {}, None, for_owner=True)

    def repeated(self, idempotency: Idempotency) -> Sweep | None:
        """The sweep that an earlier request with this key made."""
        with self._database.read() as connection:
            query = select(sweeps).where(sweeps.c.idempotency_key == idempotency.key)
            if (row := connection.execute(query).first()) is None:
                return None
            idempotency.expect_repeat(f"sweep {row.id}", row.request_hash)
            return _described(connection, row, for_owner=True)

    def get(self, sweep_id: str, acts_for: Callable[[str], bool] = lambda owner: False) -> Sweep:
        """Its config has `notify` only for a reader who `acts_for` its owner."""
        with self._database.read() as connection:
            row = sweep_row(connection, sweep_id)
            return _described(connection, row, acts_for(row.owner))

    def owner(self, sweep_id: str) -> str:
        with self._database.read() as connection:
            return str(sweep_row(connection, sweep_id).owner)

    def page(
        self,
        states: Collection[State],
        search: str | None,
        owner: str | None,
        after: str | None,
        before: str | None,
        limit: int,
    ) -> SweepPage:
        rows = select(sweeps.c.key)
        if states:
            rows = rows.where(sweeps.c.state.in_(states))
        if owner:
            rows = rows.where(sweeps.c.owner == storable(owner))
        if search:
            rows = rows.where(is_found(sweeps, search))
        with self._database.read() as connection:
            order = Order("sweeps", sweeps.c.key, key_descends=True)
            page = read_page(connection, rows, order, after, before, limit)
            query = select(sweeps).where(sweeps.c.key.in_(page.keys)).order_by(*order.clauses)
            found = connection.execute(query).all()
            return SweepPage(sweeps=[_described(connection, row) for row in found], **page.place)

    def trials(
        self,
        sweep_id: str,
        states: Collection[TrialState],
        sort: str,
        after: str | None,
        before: str | None,
        limit: int,
    ) -> TrialPage:
        with self._database.read() as connection:
            sweep = sweep_row(connection, sweep_id)
            mine = trials.c.sweep == sweep.key
            rows = select(trials.c.number).where(mine)
            if states:
                rows = rows.select_from(_WITH_OPEN_JOBS).where(_TRIAL_STATE.in_(states))
            order = _trial_order(sort, sweep.config["sweep"]["mode"])
            page = read_page(connection, rows, order, after, before, limit)
            query = _TRIALS.where(mine, trials.c.number.in_(page.keys)).order_by(*order.clauses)
            return TrialPage(trials=[*map(_trial, connection.execute(query))], **page.place)

    def cancel(self, sweep_id: str, by: str) -> list[str]:
        with self._holding(sweep_id) as (connection, row):
            _expect(row, {*GOING, State.PAUSED}, "be cancelled")
            move_sweep(connection, row.key, State.CANCELLED, f"cancelled {by_request(by)}")
            held = _held_open_jobs(connection, row)
            for job in held:
                move(connection, job, State.CANCELLED, "cancelled with its sweep", by)
            return [job.id for job in held]

    def pause(self, sweep_id: str, by: str) -> list[str]:
        """It goes on until its running trials have their checkpoints."""
        with self._holding(sweep_id) as (connection, row):
            _expect(row, GOING, "be paused")
            held = _held_open_jobs(connection, row)
            changed = _pause_each(connection, held, by)
            if any(job.state == State.RUNNING for job in held):
                values = {"pausing": True, "reason": "waiting for its running trials to pause"}
                connection.execute(update(sweeps).where(sweeps.c.key == row.key), values)
            else:
                move_sweep(connection, row.key, State.PAUSED, f"paused {by_request(by)}")
            return changed

    def go_on_pausing(self, sweep_id: str) -> list[str]:
        """Pause the scripts that could not be paused when the sweep was asked to, and now can."""
        with self._holding(sweep_id) as (connection, row):
            held = _held_open_jobs(connection, row) if row.pausing else []
            return _pause_each(connection, held, None)

    def resume(self, sweep_id: str, by: str) -> list[str]:
        with self._holding(sweep_id) as (connection, row):
            if not row.pausing:
                _expect(row, {State.PAUSED, State.FAILED}, "be resumed")
            open_jobs = _held_open_jobs(connection, row)
            held = [job for job in open_jobs if job.pausing or job.state == State.PAUSED]
            if row.state == State.FAILED:
                failed = _jobs_of(row).where(jobs.c.state == State.FAILED).limit(MAX_RETRIED)
                held += connection.execute(failed.with_for_update()).all()
            for job in held:
                resume_job(connection, job, by)
            insists = row.insists or row.state == State.FAILED
            move_sweep(
                connection, row.key, State.RUNNING, f"resumed {by_request(by)}", insists=insists
            )
            return [job.id for job in held]

    def update(self, sweep_id: str, *, trials: int | None, parallel: int | None) -> list[str]:
        """Change what is not None. More trials make a sweep that has succeeded go on."""
        with self._holding(sweep_id) as (connection, row):
            _expect(row, set(State) - {State.CANCELLED}, "be changed")
            values = {"trials": row.trials, "parallel": parallel or row.parallel}
            if trials is not None:
                planned = planned_trials(SweepSettings.model_validate(row.config["sweep"]), trials)
                values["trials"] = max(planned, count_submitted(connection, row.key))
            connection.execute(update(sweeps).where(sweeps.c.key == row.key), values)
            if row.state == State.SUCCEEDED and values["trials"] > row.trials:
                move_sweep(connection, row.key, State.RUNNING, "given more trials")
        return []

    def delete(self, sweep_id: str) -> list[str]:
        """Remove an ended sweep with its jobs, a few at a time so that other writers get turns."""
        deleted: list[str] = []
        while True:
            with self._holding(sweep_id) as (connection, row):
                if row.state not in ENDED:
                    raise Conflict(f"sweep {row.id} is {row.state}; cancel it before you delete it")
                if resumed := _held_open_jobs(connection, row):
                    raise Conflict(f"its job {resumed[0].id} was resumed; cancel that first")
                query = _jobs_of(row).limit(_DELETED_AT_ONCE).with_for_update()
                some = connection.execute(query).all()
                delete_jobs(connection, some)
                deleted += [job.id for job in some]
                if len(some) < _DELETED_AT_ONCE:
                    connection.execute(delete(sweeps).where(sweeps.c.key == row.key))
                    return deleted

    @contextmanager
    def _holding(self, sweep_id: str) -> Iterator[tuple[Connection, SweepRow]]:
        with self._database.write() as connection:
            yield connection, sweep_row(connection, sweep_id, hold=True)


def _new_row(sweep_id: str, config: dict[str, Any], owner: str) -> dict[str, Any]:
    return {
        "id": sweep_id,
        "name": config.get("name", ""),
        "folded_name": fold(config.get("name", "")),
        "labels": config.get("labels", {}),
        "owner": owner,
        "config": {key: value for key, value in config.items() if key != "notify"},
        "notify": config.get("notify"),
        "state": State.QUEUED,
        "reason": "waiting for its first trial to start",
        "pausing": False,
        "insists": False,
        "trials": config["sweep"]["trials"],
        "parallel": config["sweep"]["parallel"],
        "created_at": clock.now(),
        "ended_at": None,
    }


def _expect(row: SweepRow, states: Collection[State], action: str) -> None:
    if row.state not in states:
        raise Conflict(f"sweep {row.id} is {row.state}, so it cannot {action}")


def _jobs_of(sweep: SweepRow) -> Select[*tuple[Any, ...]]:
    return select(jobs).where(jobs.c.sweep == sweep.id).order_by(jobs.c.key)


def _held_open_jobs(connection: Connection, sweep: SweepRow) -> Sequence[JobRow]:
    query = _jobs_of(sweep).where(jobs.c.state.in_(set(State) - ENDED))
    return connection.execute(query.with_for_update()).all()


def _pause_each(connection: Connection, held: Sequence[JobRow], by: str | None) -> list[str]:
    changed = []
    for job in held:
        if job.state != State.PAUSED and not job.pausing:
            with suppress(Conflict):  # A script that has not yet asked for a checkpoint.
                pause_job(connection, job, by)
                changed.append(job.id)
    return changed


def _trial_order(sort: str, mode: str) -> Order:
    orders = {
        "number": Order(sort, trials.c.number, key_descends=False),
        "-number": Order(sort, trials.c.number, key_descends=True),
        "best": Order(sort, trials.c.number, False, trials.c.value, mode == "max"),
        "value": Order(sort, trials.c.number, False, trials.c.value, False),
        "-value": Order(sort, trials.c.number, False, trials.c.value, True),
    }
    if sort not in orders:
        raise Invalid({"sort": unknown("sort", sort, list(orders))})
    return orders[sort]


def _described(connection: Connection, row: SweepRow, for_owner: bool = False) -> Sweep:
    mine = trials.c.sweep == row.key
    counts = Counter(dict(connection.execute(_ENDED_COUNTS, {"key": row.key}).all()))
    counts.update(connection.scalars(_OPEN_STATES, {"key": row.key}))
    ended = select(trials.c.number).where(
        mine, trials.c.state.is_not(None), trials.c.value.is_not(None)
    )
    number = ended.order_by(*best_first(row.config["sweep"]["mode"])).limit(1).correlate(None)
    best = connection.execute(_TRIALS.where(mine, trials.c.number == number.scalar_subquery()))
    return _sweep(row._asdict(), counts, next(map(_trial, best.all()), None), for_owner)


def _sweep(
    row: dict[str, Any], counts: dict[str, int], best: Trial | None, for_owner: bool
) -> Sweep:
    settings = row["config"]["sweep"]
    return Sweep.model_validate(
        row
        | {name: settings[name] for name in ("metric", "operation", "mode")}
        | {name: row[name] and clock.to_datetime(row[name]) for name in ("created_at", "ended_at")}
        | {"counts": dict.fromkeys(TrialState, 0) | counts, "best": best}
        | {"config": with_notify(row) if for_owner else row["config"]}
    )


def _trial(row: Row[*tuple[Any, ...]]) -> Trial:
    derived = {
        "has_model": row.has_model and row.job is not None,
        "iterations": row.at["iteration"] + 1 if row.at else 0,
        "run_seconds": (row.run_milliseconds or 0) / 1000,
    }
    return Trial.model_validate(row._asdict() | derived)
