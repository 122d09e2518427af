"""What a job was made from."""

from trainshed_core.schemas.base import Schema

GIT_HEADER = "Trainshed-Git"


class Git(Schema):
    commit: str
    dirty: bool
    """Whether a tracked file differed from the commit, or the code had an untracked module."""


class JobInput(Schema):
    field: str
    """The key of the config that names it."""
    name: str
    """An upload's file name, or the path or URL."""
    uploaded: bool
    """Whether the service has it."""
    size: int
    sha256: str | None
    """Null for a path or URL until the job has hashed it."""


class Provenance(Schema):
    inputs: list[JobInput]
    git: Git | None
    """Of the folder that it was submitted from. Null where that lay in no repository."""
    packages: dict[str, str]
    """The versions on rank 0's node in the latest attempt, with `python` among them."""
