"""Users, their tokens, and how much they have used."""

from trainshed_core.schemas.base import Schema, Time
from trainshed_core.schemas.service import Role

SERVICE_USER = "service"
"""The admin whose token is the service's own. With no users added, it owns every job."""
READ_TOKEN_USER = "read-token"
"""The viewer whose token is TRAINSHED_READ_TOKEN."""


class UserUsage(Schema):
    name: str
    max_devices: int | None
    """The most devices that their jobs hold at once; null for no limit."""
    max_priority: int | None
    """The highest priority that they may give a job; null for no limit."""
    devices: int
    """How many devices their jobs hold now. Here, one of many cores counts as several."""
    device_hours: float
    """All that their jobs have used, deleted jobs too."""
    recent_device_hours: float
    """What fair share compares: the same, but use counts half for each hour since."""


class Usage(Schema):
    users: list[UserUsage]
    """By name, with the service's own user and removed ones."""


class User(UserUsage):
    role: Role
    created_at: Time


class NewUser(User):
    token: str
    """Their first token. It is shown only now."""


class Users(Schema):
    users: list[User]
    """By name."""


class Token(Schema):
    id: str
    name: str
    user: str
    created_at: Time
    expires_at: Time | None


class NewToken(Token):
    token: str
    """It is shown only now."""


class Tokens(Schema):
    tokens: list[Token]
    """Oldest first."""
