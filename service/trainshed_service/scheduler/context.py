"""What the scheduler's parts share."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from trainshed_core.storage import Storage
from trainshed_service.errors import Unavailable
from trainshed_service.store.store import Store

logger = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class SchedulerContext:
    store: Store
    storage: Storage
    changed: Callable[[str], None]
    """Tells the API's long polls that something of this job was stored."""
    watched: dict[str, float] = field(default_factory=dict)
    """Until when, by the monotonic clock, somebody is reading each of these jobs."""

    setbacks: Counter[str] = field(default_factory=Counter)
    """How often each open job has failed since its last checkpoint."""

    def is_watched(self, job_id: str) -> bool:
        return self.watched.get(job_id, 0) > time.monotonic()


async def retry_db(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Make a blocking call to the store, again and again while the database is away."""
    warned = False
    while True:
        try:
            return await asyncio.to_thread(call, *args, **kwargs)
        except Unavailable as error:
            if not warned:
                logger.warning("%s; waiting for it", error)
            warned = True
            await asyncio.sleep(0.5)


async def together(*calls: Awaitable[T]) -> list[T]:
    """Like `gather`, but the first error cancels the others."""
    futures = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*futures)
    finally:
        for future in futures:
            future.cancel()
