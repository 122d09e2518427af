"""Users, their tokens, and how much each has used."""

from functools import partial
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from pydantic import AwareDatetime, Field

from trainshed_core.config.base import Section
from trainshed_core.config.job import Name, Priority
from trainshed_core.schemas.service import Role
from trainshed_core.schemas.users import (
    READ_TOKEN_USER,
    NewToken,
    NewUser,
    Tokens,
    Usage,
    User,
    Users,
)
from trainshed_service.api import examples
from trainshed_service.api.bodies import Document
from trainshed_service.api.dependencies import Api, ForAdmins, ForViewers, Permission
from trainshed_service.api.openapi import also
from trainshed_service.errors import Forbidden, Invalid
from trainshed_service.fencing import expect_fence
from trainshed_service.store import clock

_MAX_BODY_BYTES = 8192
_MAX_TOKEN_YEARS = 100

router = APIRouter(prefix="/v1", tags=["users"])
UserName = Annotated[str, Field(max_length=64, pattern=r"^[A-Za-z0-9][A-Za-z0-9._@-]*$")]
NameInPath = Annotated[str, Path(description="The user's `name`.", examples=["intern"])]
MaxDevices = Annotated[int, Field(ge=0, le=1_000_000)]


class _AnyUser(Permission):
    """Any role, but not the read token, which is nobody's."""

    async def __call__(self, request: Request) -> Api:
        if request.user.name == READ_TOKEN_USER:
            raise Forbidden("the read token is shared, and has no tokens; ask an admin for a user")
        return await super().__call__(request)


ForUsers = Annotated[Api, Depends(_AnyUser(Role.VIEWER))]


class UserChange(Section):
    """A key that is left out stays as it is. Null lifts a limit."""

    role: Role = Role.MEMBER
    max_devices: MaxDevices | None = None
    """The most devices that their jobs hold at once."""
    max_priority: Priority | None = None
    """The highest priority that they may give a job. A member's is 0 unless it is given."""


class UserRequest(UserChange):
    """A new user."""

    name: UserName
    """Letters, digits and `._@-`."""


class TokenRequest(Section):
    name: Name = ""
    """What it is for, such as `laptop`."""
    expires_at: AwareDatetime | None = None
    """Default: when the token that asks for it does, if ever."""
    user: UserName | None = None
    """An admin may make a token for another user."""


@router.post("/users", status_code=201, responses=also(409))
async def add_user(
    api: ForAdmins,
    asked: Annotated[UserRequest, Depends(Document(UserRequest, examples.USERS, _MAX_BODY_BYTES))],
) -> NewUser:
    """Add a user, and make their first token."""
    if asked.role == Role.MEMBER:
        expect_fence(api.backend.settings, api.backend.scheduler.cluster)
    limits = asked.model_dump(exclude={"name", "role"}, exclude_unset=True)
    create = partial(api.store.users.create, asked.name, asked.role, **limits)
    user = await to_thread.run_sync(create)
    api.backend.scheduler.wake()  # A removed user of that name has been renamed.
    return user


@router.get("/users", responses=also(304))
async def list_users(api: ForAdmins) -> Users:
    """The users that have been added, with their roles, limits and device-hours."""
    return Users(users=await api.read(api.store.users.added))


@router.patch("/users/{name}", responses=also(409))
async def update_user(
    api: ForAdmins,
    name: NameInPath,
    change: Annotated[
        UserChange, Depends(Document(UserChange, examples.USER_CHANGES, _MAX_BODY_BYTES))
    ],
) -> User:
    """Change a user's role or limits. Their jobs above a new `max_priority` are lowered to it."""
    changes = change.model_dump(exclude_unset=True)
    if changes.get("role") == Role.MEMBER:
        expect_fence(api.backend.settings, api.backend.scheduler.cluster)
    user = await to_thread.run_sync(api.store.users.update, name, changes, api.caller.name)
    api.backend.scheduler.wake()
    return user


@router.delete("/users/{name}", status_code=204, response_class=Response, responses=also(409))
async def remove_user(api: ForAdmins, name: NameInPath) -> None:
    """Remove a user and revoke their tokens. Their jobs stay; their sweeps start no more trials."""
    await to_thread.run_sync(api.store.users.remove, name)


@router.get("/usage", responses=also(304))
async def get_usage(api: ForViewers) -> Usage:
    """Each user's device-hours, which decide whose job is next."""
    return Usage(users=await api.read(api.store.users.usage))


@router.post("/tokens", status_code=201, responses=also(403, 404, 409))
async def create_token(
    api: ForUsers,
    asked: Annotated[
        TokenRequest, Depends(Document(TokenRequest, examples.TOKENS, _MAX_BODY_BYTES))
    ],
) -> NewToken:
    """Make another token for yourself."""
    user, expires_at = _whose_tokens(api, asked.user), _expiry(api, asked)
    return await to_thread.run_sync(api.store.tokens.create, user, asked.name, expires_at)


@router.get("/tokens", responses=also(304, 403, 404))
async def list_tokens(
    api: ForViewers,
    user: Annotated[
        str | None, Query(max_length=64, description="An admin may list another user's.")
    ] = None,
) -> Tokens:
    """Your tokens, without their text."""
    if user is None and api.caller.name == READ_TOKEN_USER:
        return Tokens(tokens=[])
    whose = _whose_tokens(api, user)
    return Tokens(tokens=await api.read(lambda: api.store.tokens.of(whose)))


@router.delete("/tokens/{token_id}", status_code=204, response_class=Response, responses=also(403))
async def revoke_token(
    api: ForUsers, token_id: Annotated[str, Path(description="The token's `id`.")]
) -> None:
    """Revoke one of your tokens, or as an admin anybody's. Its next request fails."""
    api.caller.require(Role.VIEWER, await api.read(lambda: api.store.tokens.holder_of(token_id)))
    await to_thread.run_sync(api.store.tokens.revoke, token_id)


def _whose_tokens(api: Api, user: str | None) -> str:
    """`user`, by default the caller, if the caller may manage their tokens."""
    api.caller.require(Role.VIEWER, user)
    return user or api.caller.name


def _expiry(api: Api, asked: TokenRequest) -> int | None:
    """No token makes one that outlives it, or its expiry would bind nobody."""
    own = api.caller.expires_at
    if asked.expires_at is None:
        return own
    expires_at, now = round(asked.expires_at.timestamp() * 1000), clock.now()
    if not now < expires_at < now + _MAX_TOKEN_YEARS * 365 * 86_400_000:
        raise Invalid({"expires_at": f"should be in the next {_MAX_TOKEN_YEARS} years"})
    if own is not None and expires_at > own:
        limit = f"{clock.to_datetime(own):%Y-%m-%d %H:%M} UTC"
        raise Invalid({"expires_at": f"should be at most {limit}, when your token expires"})
    return expires_at
