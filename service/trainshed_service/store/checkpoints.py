"""The checkpoints that count: whole, and with all the events before them stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import convert, to_builtins
from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from trainshed_core.at import At, Operation
from trainshed_core.protocol import FileInfo
from trainshed_core.schemas.jobs import Checkpoint
from trainshed_core.tensor_files import is_shard, stored_size
from trainshed_service.errors import NotFound
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.files import (
    discard,
    drop_checkpoint_artifacts,
    put_checkpoint_artifacts,
)
from trainshed_service.store.leftovers import note_ended_job
from trainshed_service.store.ownership import hold_attempt, job_key, job_row
from trainshed_service.store.results import model_among, refresh_result
from trainshed_service.store.tables.jobs import checkpoints
from trainshed_service.store.timeline import record

Choice = Literal["latest", "best"] | int | None


@dataclass(frozen=True)
class StoredCheckpoint:
    iteration: int
    epoch: int
    attempt: int
    folder: str
    files: list[FileInfo]
    events: list[int]
    """How many events each rank had logged before it, in its attempt."""
    best: bool
    metrics: dict[str, float]
    time: int
    media: list[int] = field(default_factory=list)
    """As `events`, for images and texts."""

    @property
    def at(self) -> At:
        return At(self.epoch, self.iteration, operation=Operation.TRAINING)

    def describe(self) -> Checkpoint:
        return Checkpoint(
            iteration=self.iteration,
            epoch=self.epoch,
            attempt=self.attempt,
            best=self.best,
            size=stored_size(self.files),
            metrics=self.metrics,
            time=clock.to_datetime(self.time),
        )


class CheckpointStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of(self, job_id: str) -> list[StoredCheckpoint]:
        """Oldest first."""
        with self._database.read() as connection:
            return _kept(connection, job_key(connection, job_id))

    def find(self, job_id: str, choice: Choice) -> StoredCheckpoint:
        """With no choice: the job's model."""
        with self._database.read() as connection:
            job = job_row(connection, job_id)
            kept = _kept(connection, job.key)
        if not kept:
            why = "; a sweep keeps only those of its best trials" if job.sweep else ""
            raise NotFound(f"job {job_id} is {job.state} and has no checkpoint{why}")
        best = next((checkpoint for checkpoint in kept if checkpoint.best), None)
        by_name: dict[Choice, StoredCheckpoint | None] = {
            None: model_among(kept, job.config),
            "latest": kept[-1],
            "best": best,
        }
        if found := (by_name | {c.iteration: c for c in kept}).get(choice):
            return found
        why = " (that takes validation data)" if choice == "best" else ""
        iterations = ", ".join(str(checkpoint.iteration) for checkpoint in kept[-20:])
        raise NotFound(f"job {job_id} has no checkpoint {choice}{why}; it keeps {iterations}")

    def add(
        self,
        job_id: str,
        new: StoredCheckpoint,
        keep_last: int,
        keep_every: int | None,
        artifacts: Sequence[FileInfo] = (),
        note: str | None = None,
        interim: bool = False,
        replaces: str | None = None,
    ) -> None:
        """Record `new` with its artifacts, and put those in the trash that it makes needless.

        An `interim` one is kept beside the last `keep_last`, and is not on the timeline.
        `replaces` is the folder of the interim one before it.
        """
        with self._database.write() as connection:
            key = hold_attempt(connection, job_id, new.attempt)
            mine = checkpoints.c.job == key
            same = mine & (checkpoints.c.iteration == new.iteration)
            twin = connection.execute(select(checkpoints).where(same)).first()
            if twin and twin.folder == new.folder:
                return  # A retry of a commit whose answer was lost.
            if new.best:
                connection.execute(update(checkpoints).where(mine), {"best": False})
            # Metrics are text because PostgreSQL's JSON has no NaN.
            row = to_builtins(new) | {"metrics": {k: repr(v) for k, v in new.metrics.items()}}
            if twin:  # The same weights, at a later point between two updates.
                row |= {"best": new.best or twin.best, "metrics": twin.metrics | row["metrics"]}
                _drop(connection, same)
            connection.execute(insert(checkpoints), row | {"job": key})
            put_checkpoint_artifacts(connection, key, new.iteration, artifacts)
            reason = "checkpoint, the best so far" if new.best else "checkpoint"
            reason += f"; {note}" if note else ""
            if not interim:
                record(connection, key, new.attempt, "checkpoint", reason, at=new.at)

            newest = select(checkpoints.c.iteration).where(mine, checkpoints.c.folder != replaces)
            newest = newest.order_by(checkpoints.c.iteration.desc()).limit(keep_last + interim)
            needless = mine & ~checkpoints.c.best & checkpoints.c.iteration.not_in(newest)
            if keep_every:
                needless &= (checkpoints.c.iteration + 1) % keep_every != 0
            _drop(connection, needless)
            refresh_result(connection, key)

    def drop_damaged(self, job_id: str, attempt: int, damaged: StoredCheckpoint, why: str) -> None:
        with self._database.write() as connection:
            key = hold_attempt(connection, job_id, attempt)
            _drop(connection, (checkpoints.c.job == key) & (checkpoints.c.folder == damaged.folder))
            reason = f"the checkpoint of iteration {damaged.iteration} is damaged: {why}"
            record(connection, key, attempt, "failure", reason, at=damaged.at)
            refresh_result(connection, key)


def drop_checkpoints(connection: Connection, key: int, job_id: str) -> None:
    """Put all of an ended job's checkpoints in the trash. Its result stays."""
    if any(is_shard(file.name) for kept in _kept(connection, key) for file in kept.files):
        note_ended_job(connection, job_id)  # Shards lie outside the checkpoints' folders.
    _drop(connection, checkpoints.c.job == key)


def _kept(connection: Connection, key: int) -> list[StoredCheckpoint]:
    rows = connection.execute(
        select(checkpoints).where(checkpoints.c.job == key).order_by(checkpoints.c.iteration)
    )
    return [convert(row, StoredCheckpoint, strict=False, from_attributes=True) for row in rows]


def _drop(connection: Connection, which: ColumnElement[bool]) -> None:
    statement = delete(checkpoints).where(which)
    dropped = connection.execute(statement.returning(*checkpoints.c["job", "iteration", "folder"]))
    folders = []
    for key, iteration, folder in dropped.all():
        drop_checkpoint_artifacts(connection, key, iteration)
        folders.append(folder)
    discard(connection, folders)
