"""How many device-seconds each user has had, in all and lately.

A job's row runs up device time as it reports. That is charged to its owner only every few seconds
and at the attempt's end, so that a user's jobs do not queue for one row.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select, update

from trainshed_core.schemas.jobs import ACTIVE
from trainshed_service.scheduler.fair_share import counts_as
from trainshed_service.store import clock
from trainshed_service.store.tables.jobs import jobs
from trainshed_service.store.tables.users import users

HALF_LIFE_SECONDS = 3600
"""After so long, use counts half for fair share."""

UserRow = Row[*tuple[Any, ...]]

_OWING = jobs.c.key.in_(bindparam("keys", expanding=True)) & (jobs.c.uncharged_milliseconds > 0)
_WEIGHED = jobs.c["owner", "device_kind", "config"]
_OWED = select(*_WEIGHED, jobs.c.uncharged_milliseconds).where(_OWING)
_HELD = select(*_WEIGHED, jobs.c.devices).where(jobs.c.state.in_(ACTIVE))
_CLEAR = update(jobs).where(_OWING).values(uncharged_milliseconds=0)
_HELD_USERS = (
    select(users)
    .where(users.c.name.in_(bindparam("names", expanding=True)))
    .order_by(users.c.key)
    .with_for_update(key_share=True)
)
_CHANGE_USER = update(users).where(users.c.key == bindparam("of"))
_MAX_PRIORITY = select(users.c.max_priority).where(users.c.name == bindparam("name"))


def charge(connection: Connection, job_keys: Sequence[int]) -> None:
    """Move the device time that these jobs have run up to their owners.

    The caller holds the jobs' rows. Whoever needs both takes jobs' rows before users'.
    """
    milliseconds = _by_owner(connection.execute(_OWED, {"keys": job_keys}))
    if not milliseconds:
        return
    connection.execute(_CLEAR, {"keys": job_keys})
    now = clock.now()
    for user in connection.execute(_HELD_USERS, {"names": list(milliseconds)}).all():
        seconds = milliseconds[user.name] / 1000
        values = {
            "device_seconds": user.device_seconds + seconds,
            "recent_seconds": recent_seconds(user, now) + seconds,
            "charged_at": now,
        }
        connection.execute(_CHANGE_USER, values | {"of": user.key})


def recent_seconds(user: UserRow, now: int) -> float:
    half_lives = max(now - user.charged_at, 0) / 1000 / HALF_LIFE_SECONDS
    return float(user.recent_seconds * 0.5**half_lives)


def devices_held(connection: Connection) -> Counter[str]:
    return _by_owner(connection.execute(_HELD))


def _by_owner(rows: Iterable[Sequence[Any]]) -> Counter[str]:
    """Add up jobs' devices or device time, where a device of many cores counts as several."""
    totals: Counter[str] = Counter()
    for owner, kind, config, amount in rows:
        totals[owner] += amount * counts_as(kind, config["devices"].get("cpus_per_device", 1))
    return totals


def within_max_priority(connection: Connection, owner: str, priority: int) -> int:
    """For a job that names no priority, and a trial of a sweep from before the limit."""
    highest = connection.scalar(_MAX_PRIORITY, {"name": owner})
    return priority if highest is None else min(priority, int(highest))
