"""Endings that wait to be posted. Each is stored in the transaction that ends its job or sweep."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from html import escape
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Row, delete, insert, select, update

from trainshed_core.schemas.jobs import Result, State
from trainshed_service.errors import NotFound
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.ownership import job_row
from trainshed_service.store.tables.users import webhooks
from trainshed_service.store.timeline import record

_MAX_REASON = 1000
_MAX_SCORES = 5


class Webhook(NamedTuple):
    id: str
    subject: str
    """The id of its job or sweep."""
    url: str
    secret: str | None
    body: str
    tries: int


def announce_job(connection: Connection, job_id: str) -> None:
    row = job_row(connection, job_id)
    result = row.result and Result.model_validate(row.result)
    details = {"result": result and json.loads(result.model_dump_json())}
    announce(connection, "job", row, details, result.metrics if result else {})


def announce(
    connection: Connection,
    kind: Literal["job", "sweep"],
    row: Row[*tuple[Any, ...]],
    details: Mapping[str, Any],
    scores: Mapping[str, float],
) -> None:
    """Queue the webhook of a job or sweep that has just ended, if it asks for this ending."""
    if row.state not in row.notify["on"]:
        return
    webhook_id, reason = "w" + secrets.token_hex(12), row.reason[:_MAX_REASON]
    subject = {name: getattr(row, name) for name in ("id", "name", "owner", "labels", "state")}
    body = {
        "text": _sentence(kind, row, reason, scores),
        "mrkdwn": False,
        "id": webhook_id,
        "type": f"{kind}.{row.state}",
        "time": clock.to_datetime(row.ended_at).isoformat(timespec="milliseconds"),
        kind: {**subject, "reason": reason, **details},
    }
    values = {"id": webhook_id, "subject": row.id, "body": json.dumps(body), "tries": 0}
    target = {"url": row.notify["url"], "secret": row.notify["secret"]}
    connection.execute(insert(webhooks), values | target | {"due_at": 0})


def _sentence(
    kind: str, row: Row[*tuple[Any, ...]], reason: str, scores: Mapping[str, float]
) -> str:
    title = f"{row.name} ({row.id})" if row.name else row.id
    ended = "was cancelled" if row.state == State.CANCELLED else row.state
    if scores and row.state == State.SUCCEEDED:
        shown = list(scores.items())[:_MAX_SCORES]
        reason += f" ({', '.join(f'{name} {value:.4g}' for name, value in shown)})"
    # Slack would take `<!channel>` or `<https://...|text>` in a name for a mention or a link.
    return escape(f"{kind.capitalize()} {title} {ended}: {reason}", quote=False)


def with_notify(row: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a job's or sweep's row as its owner sees it."""
    return {**row["config"], "notify": row["notify"]} if row["notify"] else row["config"]


class WebhookStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def due(self, limit: int) -> list[Webhook]:
        """Those that have never been tried come first."""
        query = select(*webhooks.c[Webhook._fields]).where(webhooks.c.due_at <= clock.now())
        with self._database.read() as connection:
            rows = connection.execute(query.order_by(webhooks.c.due_at).limit(limit))
            return [Webhook(*row) for row in rows]

    def postpone(self, webhook: Webhook, seconds: float, note: str | None) -> None:
        """Count a try that failed. A `note` goes to its job's timeline."""
        values = {"tries": webhook.tries + 1, "due_at": clock.now() + int(seconds * 1000)}
        with self._database.write() as connection:
            connection.execute(update(webhooks).where(webhooks.c.id == webhook.id), values)
            if note:
                _note(connection, webhook, note)

    def finish(self, webhook: Webhook, note: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(webhooks).where(webhooks.c.id == webhook.id))
            _note(connection, webhook, note)


def _note(connection: Connection, webhook: Webhook, note: str) -> None:
    with suppress(NotFound):  # It is a sweep's, or the job was deleted.
        job = job_row(connection, webhook.subject, hold=True)
        record(connection, job.key, job.attempt, "webhook", note)
