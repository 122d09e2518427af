"""Each job's result and run time, and its name as it is searched."""

import math
import unicodedata
from collections import defaultdict
from itertools import pairwise
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_JSON = sa.JSON(none_as_null=True)
_RESTARTED = "the service or its Ray was restarted"
_JOBS = sa.table(
    "jobs",
    sa.column("key"),
    sa.column("name"),
    sa.column("config", _JSON),
    sa.column("folded_name"),
    sa.column("result", _JSON),
    sa.column("run_milliseconds"),
)
_CHECKPOINTS = sa.text(
    "SELECT iteration, best, metrics FROM checkpoints WHERE job = :job ORDER BY iteration"
).columns(metrics=_JSON)
_EVALUATION = sa.text(
    "SELECT t.name, e.value, e.weight FROM tracks t JOIN track_events e"
    " ON e.track = t.id AND e.iteration = t.last_iteration AND e.number < t.cut"
    " WHERE t.job = :job AND t.operation = 'evaluation' AND t.events > 0"
)
_TIMELINE = sa.text("SELECT time, state, reason FROM timeline WHERE job = :job ORDER BY number")


def upgrade() -> None:
    op.drop_column("jobs", "prefer_best")
    op.add_column("jobs", sa.Column("folded_name", sa.Text(), nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("result", _JSON))
    op.add_column(
        "jobs", sa.Column("run_milliseconds", sa.BigInteger(), nullable=False, server_default="0")
    )
    op.add_column("jobs", sa.Column("counted_at", sa.BigInteger()))
    results = op.create_table(
        "job_results",
        sa.Column("job", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["job"], ["jobs.key"], name="fk_job_results_job", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("job", "name", name="pk_job_results"),
    )
    op.create_index("ix_job_results_name_value", "job_results", ["name", "value"])

    connection = op.get_bind()
    for key, name, config in connection.execute(sa.select(*_JOBS.c["key", "name", "config"])).all():
        iteration, metrics = _result(connection, key, config)
        texts = {metric: repr(value) for metric, value in metrics.items()}
        values = {
            "folded_name": _fold(name),
            "result": {"iteration": iteration, "metrics": texts} if metrics else None,
            "run_milliseconds": _run_milliseconds(connection, key),
        }
        connection.execute(_JOBS.update().where(_JOBS.c.key == key), values)
        rows = [{"job": key, "name": n, "value": v} for n, v in metrics.items() if math.isfinite(v)]
        if rows:
            connection.execute(results.insert(), rows)


def _fold(text: str) -> str:
    letters = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _result(
    connection: sa.Connection, key: int, config: dict[str, Any]
) -> tuple[int, dict[str, float]]:
    if config["operation"] == "evaluation":
        logged = defaultdict(list)
        for name, value, weight in connection.execute(_EVALUATION, {"job": key}):
            logged[name].append((math.nan if value is None else value, weight))
        scored = (config["init_from"] or {}).get("checkpoint") or 0
        return scored, {name: _mean(pairs) for name, pairs in logged.items()}
    kept = connection.execute(_CHECKPOINTS, {"job": key}).all()
    if not kept:
        return 0, {}
    stops_early = any(listener["type"] == "early_stopping" for listener in config["listeners"])
    best = [row for row in kept if row.best and (stops_early or config["checkpoints"]["best"])]
    model = (best or kept)[-1]
    return model.iteration, {name: float(text) for name, text in model.metrics.items()}


def _mean(pairs: list[tuple[float, float]]) -> float:
    total = sum(weight for _, weight in pairs)
    return sum(value * (weight / total if total else 1 / len(pairs)) for value, weight in pairs)


def _run_milliseconds(connection: sa.Connection, key: int) -> int:
    """The time in `starting` and `running`, less that in which the service was down."""
    total, holds_devices = 0, False
    for entry, following in pairwise(connection.execute(_TIMELINE, {"job": key})):
        if entry.state:
            holds_devices = entry.state in ("starting", "running")
        if holds_devices and following.reason != _RESTARTED:
            total += max(following.time - entry.time, 0)
    return total
