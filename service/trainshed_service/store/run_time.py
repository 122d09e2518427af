"""How long each job has held devices.

The time is added up as it passes, so a crash loses only the last seconds. `counted_at` says up to
when it has been added, and is null while the job's clock stands still.
"""

from sqlalchemy import BigInteger, Connection, bindparam, case, select, update

from trainshed_core.schemas.jobs import ACTIVE
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.tables.jobs import jobs
from trainshed_service.store.usage import charge

_NOW = bindparam("now", type_=BigInteger)
_PASSED = case((jobs.c.counted_at < _NOW, _NOW - jobs.c.counted_at), else_=0)
_COUNT = update(jobs).values(
    run_milliseconds=jobs.c.run_milliseconds + _PASSED,
    uncharged_milliseconds=jobs.c.uncharged_milliseconds + _PASSED * jobs.c.devices,
)
_COUNT_ONE = _COUNT.where(jobs.c.key == bindparam("of"))
_TICKING = select(jobs.c.key).where(jobs.c.state.in_(ACTIVE), jobs.c.counted_at.is_not(None))
_COUNT_ALL = _COUNT.where(jobs.c.key.in_(_TICKING.with_for_update(skip_locked=True))).returning(
    jobs.c.key
)


def count_run_time(connection: Connection, key: int, *, goes_on: bool) -> None:
    """Add the time since it was last counted to the job, and leave its clock on or off."""
    now = clock.now()
    connection.execute(_COUNT_ONE, {"of": key, "now": now, "counted_at": now if goes_on else None})


class RunTimeStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def stop_clocks(self) -> None:
        """For the service's start: jobs that a crash left `running` have held nothing since."""
        with self._database.write() as connection:
            connection.execute(update(jobs).where(jobs.c.state.in_(ACTIVE)), {"counted_at": None})

    def count(self) -> None:
        """Bring every running job up to date, also those that report no progress."""
        with self._database.write() as connection:
            now = clock.now()
            if keys := connection.scalars(_COUNT_ALL, {"now": now, "counted_at": now}).all():
                charge(connection, keys)
