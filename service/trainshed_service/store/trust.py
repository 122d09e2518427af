"""Which jobs run unfenced."""

from sqlalchemy import Connection, select

from trainshed_core.schemas.service import Role
from trainshed_core.schemas.users import SERVICE_USER
from trainshed_service.store.ownership import JobRow
from trainshed_service.store.tables.jobs import jobs
from trainshed_service.store.tables.users import users


def is_trusted(connection: Connection, job: JobRow) -> bool:
    if job.from_fenced:
        return False
    role = select(users.c.role).where(users.c.name == job.owner)
    return bool(job.owner == SERVICE_USER or connection.scalar(role) == Role.ADMIN)


def fence_of(connection: Connection, job: JobRow) -> str | None:
    """Whose cache and home the job has on a node; None if it runs unfenced.

    It goes by the user's key, since a removed user's name may be given to another.
    """
    if is_trusted(connection, job):
        return None
    return f"user-{connection.scalar(select(users.c.key).where(users.c.name == job.owner))}"


def is_fenced_source(connection: Connection, job_id: str) -> bool:
    """For `init_from`: a job brings its code along, and its checkpoint may hold more.

    Of a job that is deleted, the forks that keep a copy of its checkpoint remember it.
    """
    source = connection.execute(select(jobs).where(jobs.c.id == job_id)).first()
    if source is not None:
        return not is_trusted(connection, source)
    is_fork = jobs.c.config[("init_from", "job")].as_string() == job_id
    remembered = set(connection.scalars(select(jobs.c.from_fenced).where(is_fork)))
    return remembered != {False}
