"""Who is calling, and what they may do. Each is decided here and nowhere else."""

import hmac
from dataclasses import dataclass, field

from anyio import to_thread

from trainshed_core.schemas.service import Role
from trainshed_core.schemas.users import READ_TOKEN_USER, SERVICE_USER
from trainshed_service.backend import Backend
from trainshed_service.errors import Forbidden
from trainshed_service.store import clock
from trainshed_service.store.tokens import TOKEN_PREFIX, token_hash

_RANKS = {role: rank for rank, role in enumerate(Role)}


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role | None
    """None for a caller without a valid token."""
    token: bytes = field(default=b"", repr=False)
    expires_at: int | None = None

    def may(self, role: Role, owner: str | None = None) -> bool:
        """Whether the caller may do what takes `role`; with `owner`, to something of theirs."""
        if self.role is None or _RANKS[self.role] < _RANKS[role]:
            return False
        return owner in (None, self.name) or self.role == Role.ADMIN

    def acts_for(self, owner: str) -> bool:
        """Whether the caller may see what is private to `owner`."""
        return self.may(Role.VIEWER, owner)

    def may_use_upload(self, senders: set[str] | None) -> bool:
        """`senders` is None unless the upload is still private to them."""
        is_shared = self.name == READ_TOKEN_USER and SERVICE_USER in (senders or ())
        return senders is None or is_shared or any(map(self.acts_for, senders))

    def require(self, role: Role, owner: str | None = None) -> None:
        """Raise `Forbidden`, with the reason, unless the caller `may`."""
        if not self.may(role):
            raise Forbidden(
                f"this call needs the role {role}, and the token is a {self.role}'s; "
                "use another token, or ask an admin for that role"
            )
        if not self.may(role, owner):
            raise Forbidden(f"this belongs to {owner}, so only they or an admin may do that")


STRANGER = Caller("", None)


async def identify(backend: Backend, token: bytes) -> Caller:
    """The holder of `token`, or `STRANGER`. It reads the database only after users have changed."""
    for known, name, role in (
        (backend.token, SERVICE_USER, Role.ADMIN),
        (backend.settings.read_token, READ_TOKEN_USER, Role.VIEWER),
    ):
        if known and hmac.compare_digest(token, known.encode()):
            return Caller(name, role, token)
    if not token.startswith(TOKEN_PREFIX.encode()):
        return STRANGER
    tokens = backend.store.tokens
    if (holders := tokens.known_holders) is None:
        holders = await to_thread.run_sync(tokens.holders)
    holder = holders.get(token_hash(token))
    if holder is None or (holder.expires_at is not None and holder.expires_at <= clock.now()):
        return STRANGER
    return Caller(holder.name, holder.role, token, holder.expires_at)
