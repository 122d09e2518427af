"""Problem documents, and the answers that are about the service rather than a job."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from trainshed_core.schemas.base import Schema

Access = Literal["write", "read"]


class Role(StrEnum):
    """Each may do all that those before it may."""

    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"


class FieldError(Schema):
    field: str
    """A dotted path such as `listeners.0.patience`, or a parameter; empty for the whole body."""
    message: str
    line: int | None = None
    """The line of the body, from 1, where it is known."""


class ProblemDocument(Schema):
    """An error, as RFC 9457 has it."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    """What was wrong and what to do. It repeats `errors` in one line."""
    errors: list[FieldError] = Field(default_factory=list)


class Health(Schema):
    status: Literal["alive", "ready"]


class Identity(Schema):
    access: Access
    name: str
    role: Role


class Columns(Schema):
    columns: list[str]


class Ticket(Schema):
    url: str
    """The path with a `ticket` parameter, which stands in for the token once, within a minute."""
