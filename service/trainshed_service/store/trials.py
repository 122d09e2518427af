"""Sweeps and trials as the reconciler sees and moves them.

Whoever changes a sweep holds its row first, and then the rows of its jobs.
"""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    bindparam,
    exists,
    func,
    insert,
    select,
    union,
    update,
)

from trainshed_core.config.job import Devices
from trainshed_core.config.sweep import SweepSettings
from trainshed_core.schemas.jobs import ENDED, Result, State
from trainshed_core.schemas.service import Role
from trainshed_core.schemas.sweeps import TrialState
from trainshed_service.errors import Conflict, NotFound
from trainshed_service.store import clock
from trainshed_service.store.checkpoints import drop_checkpoints
from trainshed_service.store.database import Database
from trainshed_service.store.states import change
from trainshed_service.store.tables.jobs import checkpoints, jobs
from trainshed_service.store.tables.sweeps import sweeps, trials
from trainshed_service.store.tables.users import users
from trainshed_service.store.timeline import record
from trainshed_service.store.webhooks import announce

FIRST_TRIALS = 8
"""How many of a sweep's first trials its `Standing` holds."""
REMEMBERED_NEWEST = 500
REMEMBERED_BEST = 100
"""A sampler learns from so many of a long sweep's trials, which keeps each draw quick."""

GOING = (State.QUEUED, State.RUNNING)
"""The states in which a sweep submits trials."""

Report = tuple[int, float | None]
"""A step, and the metric's value there; None if that is not finite."""
SweepRow = Row[*tuple[Any, ...]]


@dataclass(frozen=True)
class NewTrial:
    sweep_id: str
    number: int
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class TrialRecord:
    number: int
    parameters: dict[str, Any]
    state: TrialState | None
    """None until it has ended."""
    reason: str | None
    value: float | None
    reports: list[Report]
    steps: int


@dataclass(frozen=True)
class OpenTrial:
    """A trial whose ending the sweep has not taken in, with its job's row."""

    number: int
    value: float | None
    reports: list[Report]
    steps: int
    next_iteration: int
    job_id: str | None
    job_state: State
    """`cancelled` if the job was deleted."""
    reason: str
    stop_reason: str | None
    result: Result | None
    run_seconds: float


@dataclass(frozen=True)
class Standing:
    """Where a sweep stands. Its size does not grow with the number of trials."""

    id: str
    key: int
    name: str
    owner: str
    max_devices: int | None
    role: Role | None
    """Both are its owner's, who has no role once removed."""
    state: State
    reason: str
    pausing: bool
    insists: bool
    trials: int
    parallel: int | None
    config: dict[str, Any]
    settings: SweepSettings
    devices: Devices
    submitted: int
    has_value: bool
    """Whether any trial has ended with a value."""
    open: list[OpenTrial]
    first: list[TrialRecord]
    """Its first trials, for as long as none has a value."""


_KEYS_OF_START = ("init_from", "init_from.job", "init_from.checkpoint")
_ROW = select(sweeps).where(sweeps.c.id == bindparam("id"))
_HELD_ROW = _ROW.with_for_update()
_OWNER = select(users.c.max_devices, users.c.role).where(users.c.name == bindparam("name"))
_OF_SWEEP = trials.c.sweep == bindparam("key")
_LAST_NUMBER = select(func.max(trials.c.number)).where(_OF_SWEEP)
_HAS_VALUE = select(
    exists().where(_OF_SWEEP, trials.c.value.is_not(None), trials.c.state.is_not(None))
)
_RECORDS = select(*trials.c[TrialRecord.__slots__]).order_by(trials.c.number)
_OPEN = (
    select(
        *trials.c["number", "value", "reports", "steps", "next_iteration"],
        *jobs.c["id", "state", "reason", "stop_reason", "result", "run_milliseconds"],
    )
    .outerjoin_from(trials, jobs)
    .where(_OF_SWEEP, trials.c.state.is_(None))
)
_FIRST = _RECORDS.where(_OF_SWEEP, trials.c.number < FIRST_TRIALS)
_NEEDY = select(sweeps.c.id).where(
    sweeps.c.key.in_(
        union(
            select(sweeps.c.key).where(sweeps.c.state.in_(GOING)),
            select(trials.c.sweep).where(trials.c.state.is_(None)),
        )
    )
)


def sweep_row(connection: Connection, sweep_id: str, *, hold: bool = False) -> SweepRow:
    """The sweep's row; with `hold`, locked until the transaction ends."""
    query = _HELD_ROW if hold else _ROW
    row = connection.execute(query, {"id": sweep_id}).first() if sweep_id.isalnum() else None
    if row is None:
        raise NotFound(f"there is no sweep {sweep_id!r}")
    return row


def move_sweep(connection: Connection, key: int, state: State, reason: str, **values: Any) -> None:
    values |= {"state": state, "reason": reason, "pausing": False}
    values["ended_at"] = clock.now() if state in ENDED else None
    statement = update(sweeps).where(sweeps.c.key == key).returning(sweeps)
    row = connection.execute(statement, values).one()
    if state in ENDED and row.notify:
        _announce(connection, row)


def _announce(connection: Connection, sweep: SweepRow) -> None:
    settings = sweep.config["sweep"]
    shown = select(*trials.c["number", "parameters", "value"], jobs.c.id.label("job"))
    valued = shown.outerjoin_from(trials, jobs).where(
        trials.c.sweep == sweep.key, trials.c.state.is_not(None), trials.c.value.is_not(None)
    )
    best = connection.execute(valued.order_by(*best_first(settings["mode"])).limit(1)).first()
    scores = {f"best {settings['metric']}": best.value} if best else {}
    announce(connection, "sweep", sweep, {"best": best and best._asdict()}, scores)


def count_submitted(connection: Connection, key: int) -> int:
    last = connection.scalar(_LAST_NUMBER, {"key": key})
    return 0 if last is None else int(last) + 1


def best_first(mode: str | None) -> tuple[ColumnElement[Any], ...]:
    """Among equals, the earliest."""
    by_value = trials.c.value.desc() if mode == "max" else trials.c.value.asc()
    return by_value.nulls_last(), trials.c.number.asc()


def add_trial(connection: Connection, trial: NewTrial, **values: Any) -> int:
    """In the transaction that makes its job, so neither exists alone. Gives the sweep's key."""
    sweep = sweep_row(connection, trial.sweep_id, hold=True)
    if sweep.state not in GOING or sweep.pausing or trial.number >= sweep.trials:
        raise Conflict(f"sweep {sweep.id} takes no further trial")
    if trial.number < count_submitted(connection, sweep.key):
        raise Conflict(f"sweep {sweep.id} has its trial {trial.number} already")
    if "job" in values and has_one_start(sweep.config):
        _pin_start(connection, sweep, values["job"])
    values |= {"sweep": sweep.key, "number": trial.number, "parameters": trial.parameters}
    blank = {"has_model": False, "reports": [], "steps": 0, "next_iteration": 0}
    connection.execute(insert(trials), values | blank)
    return int(sweep.key)


def has_one_start(config: dict[str, Any]) -> bool:
    """Whether all trials of a sweep with this config start from the same checkpoint."""
    swept = config["sweep"]["parameters"].keys()
    return bool(config.get("init_from")) and swept.isdisjoint(_KEYS_OF_START)


def _pin_start(connection: Connection, sweep: SweepRow, job_key: int) -> None:
    """Turn `latest` or `best` into the iteration of which the first trial's job has a copy.

    Later trials take their files from that copy once the source has dropped its own.
    """
    config = connection.execute(select(jobs.c.config).where(jobs.c.key == job_key)).scalar_one()
    if config["init_from"] != sweep.config["init_from"]:
        pinned = sweep.config | {"init_from": config["init_from"]}
        connection.execute(update(sweeps).where(sweeps.c.key == sweep.key), {"config": pinned})


def expect_other_keeper(connection: Connection, job: Row[*tuple[Any, ...]]) -> None:
    """Before a trial's job is deleted: its sweep may have no other copy of where trials start."""
    sweep = sweep_row(connection, job.sweep)
    others = exists().where(jobs.c.sweep == job.sweep, jobs.c.key != job.key)
    is_needed = sweep.state not in ENDED and has_one_start(sweep.config)
    if is_needed and not connection.scalar(select(others)):
        raise Conflict(
            f"job {job.id} keeps the checkpoint that the trials of sweep {sweep.id} start from; "
            "wait for its next trial, or cancel the sweep"
        )


def reopen_trial(connection: Connection, job_key: int) -> None:
    """For a failed job that is resumed. Does nothing if it is no trial."""
    fresh = {"state": None, "reason": None, "value": None, "has_model": False}
    connection.execute(update(trials).where(trials.c.job == job_key), fresh)


class TrialStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def needy_sweeps(self) -> list[str]:
        """The ids of the sweeps that submit trials, or have any that are open."""
        with self._database.read() as connection:
            return list(connection.scalars(_NEEDY))

    def standing(self, sweep_id: str) -> Standing:
        with self._database.read() as connection:
            row = sweep_row(connection, sweep_id)
            mine = {"key": row.key}
            has_value = bool(connection.scalar(_HAS_VALUE, mine))
            open_rows = sorted(connection.execute(_OPEN, mine), key=lambda each: each.number)
            owner = connection.execute(_OWNER, {"name": row.owner}).one()
            copied = ("id", "key", "name", "reason", "pausing", "insists", "trials", "parallel")
            return Standing(
                **{name: getattr(row, name) for name in copied},
                owner=row.owner,
                **owner._asdict(),
                state=State(row.state),
                config=row.config,
                settings=SweepSettings.model_validate(row.config["sweep"]),
                devices=Devices.model_validate(row.devices),
                submitted=count_submitted(connection, row.key),
                has_value=has_value,
                open=[*map(_open_trial, open_rows)],
                first=[]
                if has_value
                else [TrialRecord(*r) for r in connection.execute(_FIRST, mine)],
            )

    def remembered(self, sweep: Standing) -> list[TrialRecord]:
        """The open trials, the newest and the best, in order."""
        mine = trials.c.sweep == sweep.key
        best = select(trials.c.number).where(mine).order_by(*best_first(sweep.settings.mode))
        wanted = (
            trials.c.state.is_(None)
            | (trials.c.number >= sweep.submitted - REMEMBERED_NEWEST)
            | trials.c.number.in_(best.limit(REMEMBERED_BEST))
        )
        with self._database.read() as connection:
            return [TrialRecord(*row) for row in connection.execute(_RECORDS.where(mine, wanted))]

    def judged(self, sweep_id: str) -> list[TrialRecord]:
        """The trials that have ended, but for those that were cancelled."""
        with self._database.read() as connection:
            mine = trials.c.sweep == sweep_row(connection, sweep_id).key
            query = _RECORDS.where(mine, trials.c.state != TrialState.CANCELLED)
            return [TrialRecord(*row) for row in connection.execute(query)]

    def refuse(self, trial: NewTrial, reason: str) -> None:
        """Record a trial for which no job could be made."""
        with self._database.write() as connection:
            add_trial(connection, trial, state=TrialState.FAILED, reason=reason)

    def note(self, sweep: Standing, number: int, stop_reason: str | None, **values: Any) -> None:
        """Set an open trial's `values`, and with a `stop_reason` ask its job to stop."""
        with self._database.write() as connection:
            job = _held_job(connection, sweep, number) if stop_reason else None
            if job and stop_reason and job.state not in ENDED:
                change(connection, job.key, stop_reason=stop_reason)
                record(connection, job.key, job.attempt, "change", stop_reason)
            connection.execute(update(trials).where(_trial(sweep, number)), values)

    def settle(
        self, sweep: Standing, number: int, state: TrialState, reason: str, value: float | None
    ) -> None:
        """Take in a trial's ending, and drop the checkpoints of those no longer among the best."""
        with self._database.write() as connection:
            sweep_row(connection, sweep.id, hold=True)
            job = _held_job(connection, sweep, number)
            if job and job.state not in ENDED:
                raise Conflict(f"job {job.id} has been resumed")
            has_model = exists().where(checkpoints.c.job == trials.c.job)
            values = {"state": state, "reason": reason, "value": value, "has_model": has_model}
            connection.execute(update(trials).where(_trial(sweep, number)).values(values))
            _keep_the_best(connection, sweep)

    def move(self, seen: Standing, state: State, reason: str) -> None:
        """Unless a request has changed the sweep since it was `seen`."""
        with self._database.write() as connection:
            row = sweep_row(connection, seen.id, hold=True)
            if (row.state, row.pausing, row.trials) == (seen.state, seen.pausing, seen.trials):
                move_sweep(connection, row.key, state, reason)


def _trial(sweep: Standing, number: int) -> ColumnElement[bool]:
    return (trials.c.sweep == sweep.key) & (trials.c.number == number)


def _held_job(connection: Connection, sweep: Standing, number: int) -> Row[Any] | None:
    key = select(trials.c.job).where(_trial(sweep, number)).scalar_subquery()
    query = select(*jobs.c["key", "id", "state", "attempt"]).where(jobs.c.key == key)
    return connection.execute(query.with_for_update()).first()


def _keep_the_best(connection: Connection, sweep: Standing) -> None:
    keeping = select(trials.c.number).where(
        trials.c.sweep == sweep.key, trials.c.has_model, trials.c.job.is_not(None)
    )
    keep = sweep.settings.keep
    ranked = keeping.order_by(*best_first(sweep.settings.mode))
    for number in connection.scalars(ranked.offset(keep)).all():
        job = _held_job(connection, sweep, number)
        if job and job.state in ENDED:
            drop_checkpoints(connection, job.key, job.id)
            reason = f"its checkpoints were removed: its sweep keeps those of the best {keep}"
            record(connection, job.key, job.attempt, "change", reason)
            connection.execute(update(trials).where(_trial(sweep, number)), {"has_model": False})


def _open_trial(row: Row[Any]) -> OpenTrial:
    return OpenTrial(
        number=row.number,
        value=row.value,
        reports=row.reports,
        steps=row.steps,
        next_iteration=row.next_iteration,
        job_id=row.id,
        job_state=State(row.state or State.CANCELLED),
        reason=row.reason if row.id else "its job was deleted",
        stop_reason=row.stop_reason,
        result=row.result and Result.model_validate(row.result),
        run_seconds=(row.run_milliseconds or 0) / 1000,
    )
