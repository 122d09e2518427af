"""Users, with their roles and limits."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, delete, func, select, update

from trainshed_core.schemas.jobs import State
from trainshed_core.schemas.service import Role
from trainshed_core.schemas.users import (
    READ_TOKEN_USER,
    SERVICE_USER,
    NewUser,
    User,
    UserUsage,
)
from trainshed_service.errors import Conflict
from trainshed_service.scheduler.fair_share import NEW_ACCOUNT, Account
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.states import set_priority
from trainshed_service.store.tables.jobs import jobs
from trainshed_service.store.tables.sweeps import sweeps
from trainshed_service.store.tables.users import tokens, upload_senders, users
from trainshed_service.store.tokens import TokenStore, add_token, user_row
from trainshed_service.store.usage import UserRow, devices_held, recent_seconds

MAX_USERS = 10_000
MEMBER_PRIORITY = 0
"""A new member's `max_priority`. It is a job's default too, so they preempt no ordinary job."""

_BY_NAME = select(users).order_by(func.lower(users.c.name))


class UserStore:
    def __init__(self, database: Database, token_store: TokenStore) -> None:
        self._database = database
        self._changing = token_store.changing

    def create(self, name: str, role: Role, **limits: int | None) -> NewUser:
        """`limits` are any of `max_devices` and `max_priority`, where None is no limit."""
        if name.lower() in (SERVICE_USER, READ_TOKEN_USER):
            raise Conflict(f"the name {name} stands for one of the service's tokens; pick another")
        values = {"name": name, "role": role, "created_at": clock.now()}
        if role == Role.MEMBER:
            limits.setdefault("max_priority", MEMBER_PRIORITY)
        unused = {"device_seconds": 0, "recent_seconds": 0, "charged_at": 0}
        statement = self._database.insert(users).on_conflict_do_nothing().returning(users)
        with self._changing() as connection:
            count = select(func.count()).where(users.c.role.is_not(None))
            if connection.execute(count).scalar_one() > MAX_USERS:
                raise Conflict(f"there are {MAX_USERS:,} users, which is the most; remove one")
            namesake = select(users).where(func.lower(users.c.name) == name.lower())
            if (other := connection.execute(namesake).first()) and other.role is None:
                _free_name(connection, other)
                other = None
            row = None if other else connection.execute(statement, values | limits | unused).first()
            if row is None:
                raise Conflict(f"there is a user {name} already; pick another name")
            token = add_token(connection, row, "first", None).token
            return NewUser.model_validate(_described(row, {}) | {"token": token})

    def added(self) -> list[User]:
        query = _BY_NAME.where(users.c.role.is_not(None), users.c.name != SERVICE_USER)
        with self._database.read() as connection:
            held = devices_held(connection)
            return [User.model_validate(_described(row, held)) for row in connection.execute(query)]

    def usage(self) -> list[UserUsage]:
        query = _BY_NAME.where(users.c.role.is_not(None) | (users.c.device_seconds > 0))
        with self._database.read() as connection:
            held, rows = devices_held(connection), connection.execute(query)
            return [UserUsage.model_validate(_described(row, held)) for row in rows]

    def account(self, name: str) -> Account:
        return NEW_ACCOUNT if name == SERVICE_USER else self.accounts({name})[name]

    def accounts(self, names: set[str]) -> dict[str, Account]:
        """What the scheduler needs to know of these users, removed or not."""
        now = clock.now()
        with self._database.read() as connection:
            return {
                row.name: Account(
                    recent_seconds(row, now), row.charged_at, row.max_devices, row.max_priority
                )
                for row in connection.execute(select(users).where(users.c.name.in_(names)))
            }

    def update(self, name: str, changes: Mapping[str, Any], by: str) -> User:
        """Set any of `role`, `max_devices` and `max_priority`, which lowers their jobs to it."""
        with self._changing() as connection:
            user = _added_row(connection, name)
            becomes_member = changes.get("role") == Role.MEMBER and user.role != Role.MEMBER
            if becomes_member and user.max_priority is None:
                changes = {"max_priority": MEMBER_PRIORITY, **changes}
            if (highest := changes.get("max_priority")) is not None:
                may_run = jobs.c.state.not_in([State.SUCCEEDED, State.CANCELLED])
                above = select(jobs).where(jobs.c.owner == name, may_run, jobs.c.priority > highest)
                for job in connection.execute(above.order_by(jobs.c.key).with_for_update()).all():
                    set_priority(connection, job, highest, by)
            if changes:
                connection.execute(update(users).where(users.c.key == user.key), dict(changes))
            changed = user_row(connection, name)
            return User.model_validate(_described(changed, devices_held(connection)))

    def remove(self, name: str) -> None:
        """Their tokens go. Their jobs go on under the same limits, and their sweeps add none."""
        with self._changing() as connection:
            user = _added_row(connection, name)
            connection.execute(update(users).where(users.c.key == user.key), {"role": None})
            connection.execute(delete(tokens).where(tokens.c.holder == user.key))


def _added_row(connection: Connection, name: str) -> UserRow:
    if name == SERVICE_USER:
        raise Conflict(f"{name} stands for the service's own token, and cannot be changed")
    return user_row(connection, name)


def _free_name(connection: Connection, removed: UserRow) -> None:
    """Rename a removed user, so that a new one of that name gets none of their jobs."""
    former = f"{removed.name}~{removed.key}"
    for table in (sweeps, jobs):
        theirs = update(table).where(table.c.owner == removed.name)
        connection.execute(theirs, {"owner": former, "idempotency_key": None})
    sent = update(upload_senders).where(upload_senders.c.owner == removed.name)
    connection.execute(sent, {"owner": former})
    connection.execute(update(users).where(users.c.key == removed.key), {"name": former})


def _described(row: UserRow, held: Mapping[str, int]) -> dict[str, Any]:
    return row._asdict() | {
        "created_at": clock.to_datetime(row.created_at),
        "devices": held.get(row.name, 0),
        "device_hours": row.device_seconds / 3600,
        "recent_device_hours": recent_seconds(row, clock.now()) / 3600,
    }
