"""A job's model, and its result: the validation of that model.

The result is stored with the job, so that lists sort by it and it outlives the checkpoints.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from trainshed_core.at import Operation
from trainshed_core.results import best_rules
from trainshed_core.schemas.jobs import ACTIVE, Result
from trainshed_service.store.events.history import latest_values
from trainshed_service.store.tables.events import tracks
from trainshed_service.store.tables.jobs import checkpoints, job_results, jobs

_JOB = select(*jobs.c["state", "config", "result"]).where(jobs.c.key == bindparam("of"))
_SET_RESULT = update(jobs).where(jobs.c.key == bindparam("of"))
_CLEAR_METRICS = delete(job_results).where(job_results.c.job == bindparam("of"))
_CHECKPOINTS = (
    select(*checkpoints.c["iteration", "best", "metrics"])
    .where(checkpoints.c.job == bindparam("of"))
    .order_by(checkpoints.c.iteration)
)


class _Candidate(Protocol):
    @property
    def best(self) -> bool: ...


Kept = TypeVar("Kept", bound=_Candidate)


def model_among(kept: Sequence[Kept], config: dict[str, Any]) -> Kept | None:
    """The job's model, of its checkpoints in order: the best if it asks for that, else the last."""
    best = [checkpoint for checkpoint in kept if checkpoint.best] if best_rules(config) else []
    return (best or kept)[-1] if kept else None


def refresh_result(connection: Connection, key: int) -> None:
    """Call it, holding the job's row, when its checkpoints have changed or it has stopped."""
    job = connection.execute(_JOB, {"of": key}).one()
    result = _find_result(connection, key, job.config)
    if result is None and job.state in ACTIVE:
        return  # A checkpoint between two validations should not blank a running job's scores.
    # Numbers are stored as text because PostgreSQL's JSON has no NaN.
    stored = result and {
        "iteration": result.iteration,
        "metrics": {name: repr(value) for name, value in result.metrics.items()},
    }
    if stored == job.result:
        return
    connection.execute(_SET_RESULT, {"of": key, "result": stored})
    connection.execute(_CLEAR_METRICS, {"of": key})
    metrics = result.metrics if result else {}
    rows = [{"job": key, "name": n, "value": v} for n, v in metrics.items() if math.isfinite(v)]
    if rows:
        connection.execute(insert(job_results), rows)


def _find_result(connection: Connection, key: int, config: dict[str, Any]) -> Result | None:
    if config.get("operation") == "evaluation":
        result = _last_logged(connection, key, Operation.EVALUATION)
        scored = (config["init_from"] or {}).get("checkpoint") or 0
        return result and Result(iteration=scored, metrics=result.metrics)
    model = model_among(connection.execute(_CHECKPOINTS, {"of": key}).all(), config)
    if config.get("script") and not (model and model.best and best_rules(config)):
        # A script saves its final model as it likes, and may take no checkpoint at its end.
        return _last_logged(connection, key, Operation.TRAINING_VALIDATION)
    if model and model.metrics:
        return Result(iteration=model.iteration, metrics=model.metrics)
    return None


def _last_logged(connection: Connection, key: int, operation: Operation) -> Result | None:
    last = select(func.max(tracks.c.last_iteration)).where(
        tracks.c.job == key, tracks.c.operation == operation, tracks.c.events > 0
    )
    if (iteration := connection.scalar(last)) is None:
        return None
    return Result(iteration=iteration, metrics=latest_values(connection, [key])[key][operation])
