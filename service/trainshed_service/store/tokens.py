"""Tokens, of which only hashes are stored, and who holds each."""

import hashlib
import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, insert, select

from trainshed_core.schemas.service import Role
from trainshed_core.schemas.users import NewToken, Token
from trainshed_service.errors import Conflict, NotFound
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.tables.users import tokens, users
from trainshed_service.store.usage import UserRow
from trainshed_service.store.values import storable

TOKEN_PREFIX = "tsh_"
MAX_TOKENS = 100
"""The most tokens that one user has."""

_WITH_USERS = select(tokens, users.c.name.label("user"), users.c.role).join(users)


class Holder(NamedTuple):
    name: str
    role: Role
    expires_at: int | None


def token_hash(token: bytes) -> str:
    """A token is 256 random bits, so there is no list of likely ones for a slow hash to resist."""
    return hashlib.sha256(token).hexdigest()


def user_row(connection: Connection, name: str) -> UserRow:
    query = select(users).where(users.c.name == storable(name), users.c.role.is_not(None))
    if (row := connection.execute(query).first()) is None:
        raise NotFound(f"there is no user {name[:100]!r}")
    return row


def add_token(connection: Connection, user: UserRow, name: str, expires_at: int | None) -> NewToken:
    theirs = tokens.c.holder == user.key
    connection.execute(delete(tokens).where(theirs, tokens.c.expires_at <= clock.now()))
    if connection.execute(select(func.count()).where(theirs)).scalar_one() >= MAX_TOKENS:
        raise Conflict(f"{user.name} has {MAX_TOKENS} tokens, which is the most; revoke one first")
    token = TOKEN_PREFIX + secrets.token_hex(32)
    row = {
        "id": "t" + secrets.token_hex(6)[1:],
        "holder": user.key,
        "name": name,
        "sha256": token_hash(token.encode()),
        "created_at": clock.now(),
        "expires_at": expires_at,
    }
    connection.execute(insert(tokens), row)
    return NewToken.model_validate(_with_times(row) | {"user": user.name, "token": token})


class TokenStore:
    """Only the API's process changes users and tokens, so it can keep every holder in memory."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self.known_holders: Mapping[str, Holder] | None = None
        """What `holders` would give, unless that must read the database. It never blocks."""

    def holders(self) -> Mapping[str, Holder]:
        """By the hash of the token."""
        with self._lock:
            if self.known_holders is None:
                with self._database.read() as connection:
                    rows = connection.execute(_WITH_USERS.where(users.c.role.is_not(None)))
                    self.known_holders = {
                        row.sha256: Holder(row.user, Role(row.role), row.expires_at) for row in rows
                    }
            return self.known_holders

    @contextmanager
    def changing(self) -> Iterator[Connection]:
        """A transaction for any change to users or tokens. The very next request sees it."""
        try:
            with self._database.write() as connection:
                yield connection
        finally:
            with self._lock:
                self.known_holders = None

    def create(self, user: str, name: str, expires_at: int | None) -> NewToken:
        with self.changing() as connection:
            return add_token(connection, user_row(connection, user), name, expires_at)

    def of(self, user: str) -> list[Token]:
        with self._database.read() as connection:
            query = _WITH_USERS.where(tokens.c.holder == user_row(connection, user).key)
            rows = connection.execute(query.order_by(tokens.c.created_at, tokens.c.id))
            return [Token.model_validate(_with_times(row._asdict())) for row in rows]

    def holder_of(self, token_id: str) -> str:
        query = select(users.c.name).join(tokens).where(tokens.c.id == storable(token_id))
        with self._database.read() as connection:
            if (name := connection.scalar(query)) is None:
                raise NotFound(f"there is no token {token_id[:12]!r}; give its id, not its text")
            return str(name)

    def revoke(self, token_id: str) -> None:
        with self.changing() as connection:
            connection.execute(delete(tokens).where(tokens.c.id == token_id))


def _with_times(row: dict[str, Any]) -> dict[str, Any]:
    names = ("created_at", "expires_at")
    return row | {name: row[name] and clock.to_datetime(row[name]) for name in names}
