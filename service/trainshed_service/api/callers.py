"""Who is calling: the one place where a token becomes a name and a role."""

import hmac
from dataclasses import dataclass

from trainshed_core.schemas.service import Role
from trainshed_service.backend import Backend


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role | None
    """None for a caller without a valid token."""

    def has(self, role: Role) -> bool:
        """Whether the caller may do all that `role` may."""
        order = list(Role)
        return self.role is not None and order.index(self.role) >= order.index(role)


STRANGER = Caller("", None)


async def identify(backend: Backend, token: bytes) -> Caller:
    """The holder of `token`, or `STRANGER`. The guard calls it for each request to the API."""
    for known, caller in (
        (backend.token, Caller("admin", Role.ADMIN)),
        (backend.settings.read_token, Caller("viewer", Role.VIEWER)),
    ):
        if known and hmac.compare_digest(token, known.encode()):
            return caller
    return STRANGER
