"""`client.users` and `client.tokens`."""

from datetime import datetime
from typing import Any

from trainshed_client.transport import Model, Transport, path_of
from trainshed_core.schemas import users
from trainshed_core.schemas.service import Identity
from trainshed_core.schemas.users import NewToken, NewUser, Token, User, UserUsage


class Users:
    """All but `me` and `usage` are for admins."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def me(self) -> Identity:
        return self._transport.call(Identity, "GET", "/v1/whoami")

    def usage(self) -> list[UserUsage]:
        """Everybody's device-hours and limits."""
        return self._transport.call(users.Usage, "GET", "/v1/usage").users

    def add(self, name: str, role: str = "member", **limits: int | None) -> NewUser:
        """`limits` are `max_devices` and `max_priority`, which is 0 for a member. None is no limit.

        The result's `token` is shown only this once.
        """
        return _create(self._transport, NewUser, "/v1/users", name=name, role=role, **limits)

    def list(self) -> list[User]:
        return self._transport.call(users.Users, "GET", "/v1/users").users

    def update(self, name: str, **changes: Any) -> User:
        """Set any of `role`, `max_devices` and `max_priority`. None lifts a limit."""
        return self._transport.call(User, "PATCH", path_of("user", name), json=changes)

    def remove(self, name: str) -> None:
        """Revoke their tokens too. Their jobs stay."""
        self._transport.delete(path_of("user", name))


class Tokens:
    """Your own tokens. An admin may name another `user`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def create(
        self, name: str = "", expires_at: datetime | None = None, *, user: str | None = None
    ) -> NewToken:
        """The result's `token` is shown only this once. A time without a zone is local."""
        values = {"name": name, "expires_at": expires_at and expires_at.astimezone(), "user": user}
        return _create(self._transport, NewToken, "/v1/tokens", **values)

    def list(self, user: str | None = None) -> list[Token]:
        return self._transport.call(users.Tokens, "GET", "/v1/tokens", {"user": user}).tokens

    def revoke(self, token: Token | str) -> None:
        """`token` is a `Token` or its id."""
        token_id = token.id if isinstance(token, Token) else token
        self._transport.delete(path_of("token", token_id))


def _create(transport: Transport, model: type[Model], path: str, /, **values: Any) -> Model:
    """It is tried only once, since a second try could not learn the token that the first made."""
    return transport.call(model, "POST", path, json=values, retry=False)
