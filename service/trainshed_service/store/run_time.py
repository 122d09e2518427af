"""How long each job has held devices.

The time is added up as it passes, so a crash loses only the last seconds. `counted_at` says up to
when it has been added, and is null while the job's clock stands still.
"""

from sqlalchemy import ColumnElement, Connection, case, select, update

from trainshed_core.schemas.jobs import ACTIVE
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.tables.jobs import jobs


def count_run_time(connection: Connection, which: ColumnElement[bool], *, goes_on: bool) -> None:
    """Add the time since it was last counted to these jobs, and leave their clocks on or off."""
    now = clock.now()
    passed = case((jobs.c.counted_at < now, now - jobs.c.counted_at), else_=0)
    total = jobs.c.run_milliseconds + passed
    counted_at = now if goes_on else None
    connection.execute(
        update(jobs).where(which).values(run_milliseconds=total, counted_at=counted_at)
    )


class RunTimeStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def stop_clocks(self) -> None:
        """For the service's start: jobs that a crash left `running` have held nothing since."""
        with self._database.write() as connection:
            connection.execute(update(jobs).where(jobs.c.state.in_(ACTIVE)), {"counted_at": None})

    def count(self) -> None:
        """Bring every running job up to date, also those that report no progress."""
        running = select(jobs.c.key).where(jobs.c.state.in_(ACTIVE), jobs.c.counted_at.is_not(None))
        with self._database.write() as connection:
            which = jobs.c.key.in_(running.with_for_update(skip_locked=True))
            count_run_time(connection, which, goes_on=True)
