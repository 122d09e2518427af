"""Jobs as their users see and steer them."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, func, insert, select

from trainshed_core.protocol import FileInfo
from trainshed_core.schemas.jobs import ENDED, Job, JobPage, State
from trainshed_core.schemas.provenance import Git
from trainshed_core.schemas.users import SERVICE_USER
from trainshed_service import layout
from trainshed_service.errors import Conflict, Invalid
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.events.history import latest_values
from trainshed_service.store.files import discard, put_files
from trainshed_service.store.job_list import JobFilter, best_jobs, fold, metric_modes, sorted_jobs
from trainshed_service.store.ownership import JobRow, job_row
from trainshed_service.store.paging import read_page
from trainshed_service.store.provenance import inherited_git
from trainshed_service.store.states import change, move, set_priority
from trainshed_service.store.tables.jobs import checkpoints, job_labels, jobs, scale_changes
from trainshed_service.store.timeline import by_request, record
from trainshed_service.store.trials import NewTrial, add_trial, expect_other_keeper, reopen_trial
from trainshed_service.store.trust import is_fenced_source
from trainshed_service.store.uploads import use_uploads
from trainshed_service.store.usage import within_max_priority
from trainshed_service.store.webhooks import with_notify

WAITING = "waiting for devices"


def new_job_id() -> str:
    # A leading letter keeps YAML and spreadsheets from reading an id as a number.
    return "j" + secrets.token_hex(6)[1:]


@dataclass(frozen=True)
class Idempotency:
    key: str
    request_hash: str
    """Tells a repeated request from another one that uses the key again."""

    @staticmethod
    def of(user: str, key: str, config: dict[str, Any]) -> "Idempotency":
        """Each user has keys of their own. No header holds a line break, so none is another's."""
        scoped = key if user == SERVICE_USER else f"{user}\n{key}"
        return Idempotency(
            scoped, hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
        )

    def expect_repeat(self, holder: str, its_hash: str) -> None:
        if its_hash != self.request_hash:
            raise Invalid({"Idempotency-Key": f"{holder} has this key and another config"})


class JobStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        job_id: str,
        config: dict[str, Any],
        idempotency: Idempotency | None = None,
        init_files: Sequence[FileInfo] = (),
        learning_rate_scale: float = 1.0,
        trial: NewTrial | None = None,
        owner: str = SERVICE_USER,
        git: Git | None = None,
    ) -> Job:
        """Queue a job. If the key is taken, give the job that has it, whose id is another."""
        sweep = trial.sweep_id if trial else None
        values = _new_row(job_id, config, owner) | {"sweep": sweep}
        if idempotency:
            values |= {"idempotency_key": idempotency.key, "request_hash": idempotency.request_hash}
        statement = (
            self._database.insert(jobs)
            .on_conflict_do_nothing(index_elements=[jobs.c.idempotency_key])
            .returning(jobs)
        )
        with self._database.write() as connection:
            values["priority"] = within_max_priority(connection, owner, config["priority"])
            values["git"] = dict(git) if git else inherited_git(connection, config, sweep)
            if start := config.get("init_from"):
                values["from_fenced"] = is_fenced_source(connection, start["job"])
            row = connection.execute(statement, values).first()
            if row is None:
                assert idempotency is not None
                earlier = _repeated(connection, idempotency)
                assert earlier is not None
                return earlier
            sweep_key = add_trial(connection, trial, job=row.key) if trial else None
            use_uploads(connection, row.key, config, owner, sweep_key)
            _put_labels(connection, row.key, config["labels"])
            put_files(connection, row.key, "init", init_files)
            record(connection, row.key, 0, "state", "submitted", state=State.QUEUED, by=owner)
            if learning_rate_scale != 1:
                _ask_for_scale(connection, row, learning_rate_scale)
            return _job(
                row._asdict() | {"learning_rate_scale": learning_rate_scale}, {}, for_owner=True
            )

    def preview(self, config: dict[str, Any], owner: str) -> Job:
        """The job that `create` would make, with an empty id."""
        unset = dict.fromkeys(jobs.c.keys())
        row = unset | _new_row("", config, owner) | {"reason": "a dry run: nothing was queued"}
        return _job(row, {}, for_owner=True)

    def repeated(self, idempotency: Idempotency) -> Job | None:
        """The job that an earlier request with this key made."""
        with self._database.read() as connection:
            return _repeated(connection, idempotency)

    def get(self, job_id: str, acts_for: Callable[[str], bool] = lambda owner: False) -> Job:
        """Its config has `notify` only for a reader who `acts_for` its owner."""
        with self._database.read() as connection:
            row = job_row(connection, job_id)
            return _jobs(connection, [row], acts_for(row.owner))[0]

    def owner(self, job_id: str) -> str:
        with self._database.read() as connection:
            return str(job_row(connection, job_id).owner)

    def scale_after(self, job_id: str, iteration: int) -> float:
        """The `learning_rate_scale` that the job goes on with from its checkpoint there."""
        with self._database.read() as connection:
            row = job_row(connection, job_id)
            newest = select(func.max(checkpoints.c.iteration)).where(checkpoints.c.job == row.key)
            # A fork that has not run yet is still at the checkpoint that it starts from.
            if connection.scalar(newest) == iteration or row.started_at is None:
                return float(row.learning_rate_scale)
            changes = select(scale_changes).where(scale_changes.c.job == row.key)
            scale = 1.0
            for taken in connection.execute(changes.order_by(scale_changes.c.number)):
                if taken.at and taken.at["iteration"] <= iteration + 1:
                    scale = taken.scale
            return scale

    def state(self, job_id: str) -> State:
        with self._database.read() as connection:
            return State(job_row(connection, job_id).state)

    def page(
        self,
        which: JobFilter | None = None,
        *,
        sort: str = "-created_at",
        after: str | None = None,
        before: str | None = None,
        limit: int = 100,
    ) -> JobPage:
        which = which or JobFilter()
        with self._database.read() as connection:
            page = read_page(connection, *sorted_jobs(which, sort), after, before, limit)
            found = connection.execute(select(jobs).where(jobs.c.key.in_(page.keys)))
            rows = {row.key: row for row in found}
            shown = _jobs(connection, [rows[key] for key in page.keys])
            modes = metric_modes(shown)
            best = best_jobs(connection, which, modes)
            return JobPage(jobs=shown, best=best, modes=modes, **page.place)

    def counts(self) -> dict[State, int]:
        with self._database.read() as connection:
            rows = connection.execute(select(jobs.c.state, func.count()).group_by(jobs.c.state))
            return dict.fromkeys(State, 0) | {State(state): count for state, count in rows}

    def cancel(self, job_id: str, by: str = SERVICE_USER) -> Job:
        with self._holding(job_id) as (connection, row):
            move(connection, row, State.CANCELLED, f"cancelled {by_request(by)}", by)
        return self.get(job_id)

    def pause(self, job_id: str, by: str = SERVICE_USER) -> Job:
        with self._holding(job_id) as (connection, row):
            pause_job(connection, row, by)
        return self.get(job_id)

    def resume(self, job_id: str, by: str = SERVICE_USER) -> Job:
        with self._holding(job_id) as (connection, row):
            resume_job(connection, row, by)
        return self.get(job_id)

    def update(
        self,
        job_id: str,
        by: str = SERVICE_USER,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
        learning_rate_scale: float | None = None,
    ) -> Job:
        """Change what is not None. `labels` replace all the job's labels."""
        with self._holding(job_id) as (connection, row):
            if name is not None and name != row.name:
                change(connection, row.key, name=name, folded_name=fold(name))
                _note_request(connection, row, f'renamed to "{name}"', by)
            if labels is not None and labels != row.labels:
                _note_request(connection, row, "its labels were changed", by)
                change(connection, row.key, labels=labels)
                connection.execute(delete(job_labels).where(job_labels.c.job == row.key))
                _put_labels(connection, row.key, labels)
            if priority is not None and priority != row.priority:
                set_priority(connection, row, priority, by)
            if learning_rate_scale is not None and learning_rate_scale != row.learning_rate_scale:
                _ask_for_scale(connection, row, learning_rate_scale)
                asked = f"asked for a learning_rate_scale of {learning_rate_scale:g}"
                _note_request(connection, row, asked, by)
        return self.get(job_id)

    def delete(self, job_id: str) -> None:
        """Remove an ended job's rows, and put its files in the trash."""
        with self._holding(job_id) as (connection, row):
            if row.state not in ENDED:
                raise Conflict(f"job {job_id} is {row.state}; cancel it before you delete it")
            if row.sweep:
                expect_other_keeper(connection, row)
            delete_jobs(connection, [row])

    @contextmanager
    def _holding(self, job_id: str) -> Iterator[tuple[Connection, JobRow]]:
        with self._database.write() as connection:
            yield connection, job_row(connection, job_id, hold=True)


def pause_job(connection: Connection, row: JobRow, by: str | None) -> None:
    """A running job goes on until it has its checkpoint; any other pauses at once."""
    if row.state == State.RUNNING and not row.pausable:
        raise Conflict(
            f"job {row.id} is a script that has not called trainshed.checkpoint_due() yet, "
            "so a pause would lose its work; wait until it has, or cancel it"
        )
    if row.state == State.RUNNING:
        change(connection, row.key, pausing=True, reason="taking a checkpoint to pause")
        _note_request(connection, row, "asked to pause", by)
    else:
        move(connection, row, State.PAUSED, f"paused {by_request(by)}", by)


def resume_job(connection: Connection, row: JobRow, by: str) -> None:
    if row.pausing:
        change(connection, row.key, pausing=False, reason="resumed before it had paused")
        _note_request(connection, row, "called off the pause", by)
    elif row.state not in (State.PAUSED, State.FAILED):
        fork = ". To train on from its checkpoint, fork it" if row.state in ENDED else ""
        raise Conflict(f"job {row.id} is {row.state}; only a paused or failed job resumes{fork}")
    else:
        fresh = {"restarts": 0, "error": None} if row.state == State.FAILED else {}
        move(connection, row, State.QUEUED, f"resumed {by_request(by)}", by, not_before=0, **fresh)
        reopen_trial(connection, row.key)


def _note_request(connection: Connection, row: JobRow, what: str, by: str | None) -> None:
    record(connection, row.key, row.attempt, "request", what, by=by)


def delete_jobs(connection: Connection, rows: Sequence[JobRow]) -> None:
    connection.execute(delete(jobs).where(jobs.c.key.in_([row.key for row in rows])))
    discard(connection, [layout.job(row.id) for row in rows])


def _new_row(job_id: str, config: dict[str, Any], owner: str) -> dict[str, Any]:
    return {
        "id": job_id,
        "name": config["name"],
        "folded_name": fold(config["name"]),
        "labels": config["labels"],
        "owner": owner,
        "config": config | {"notify": None},
        "notify": config.get("notify"),
        "state": State.QUEUED,
        "reason": WAITING,
        "attempt": 0,
        "restarts": 0,
        "priority": config["priority"],
        "learning_rate_scale": 1.0,
        "pausing": False,
        "pausable": not config.get("script"),
        "run_milliseconds": 0,
        "uncharged_milliseconds": 0,
        "devices": 0,
        "not_before": 0,
        "created_at": clock.now(),
    }


def _repeated(connection: Connection, idempotency: Idempotency) -> Job | None:
    row = connection.execute(select(jobs).where(jobs.c.idempotency_key == idempotency.key)).first()
    if row is None:
        return None
    idempotency.expect_repeat(f"job {row.id}", row.request_hash)
    return _jobs(connection, [row], for_owner=True)[0]


def _put_labels(connection: Connection, key: int, labels: Mapping[str, str]) -> None:
    if labels:
        rows = [{"job": key, "name": name, "value": value} for name, value in labels.items()]
        connection.execute(insert(job_labels), rows)


def _ask_for_scale(connection: Connection, row: JobRow, scale: float) -> None:
    if row.config.get("script"):
        raise Conflict(f"job {row.id} is a script, which sets its own learning rate")
    if row.state in (State.SUCCEEDED, State.CANCELLED):
        raise Conflict(f"job {row.id} is {row.state}, so its learning rate cannot change")
    count = connection.scalar(select(func.count()).where(scale_changes.c.job == row.key))
    connection.execute(insert(scale_changes), {"job": row.key, "number": count, "scale": scale})
    change(connection, row.key, learning_rate_scale=scale)


def _jobs(connection: Connection, rows: Sequence[JobRow], for_owner: bool = False) -> list[Job]:
    latest = latest_values(connection, [row.key for row in rows])
    return [_job(row._asdict(), latest.get(row.key, {}), for_owner) for row in rows]


def _job(row: dict[str, Any], latest: Mapping[Any, Any], for_owner: bool) -> Job:
    times = {
        name: row[name] and clock.to_datetime(row[name])
        for name in ("created_at", "started_at", "ended_at")
    }
    error = row["error"] if row["state"] == State.FAILED else None
    derived = {"latest": latest, "error": error, "run_seconds": row["run_milliseconds"] / 1000}
    if for_owner:
        derived["config"] = with_notify(row)
    return Job.model_validate(row | times | derived)
