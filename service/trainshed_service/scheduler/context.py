"""What the scheduler's parts share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import ParamSpec, TypeVar

from trainshed_core.launch import FencePolicy
from trainshed_core.storage import Storage
from trainshed_service.errors import Unavailable
from trainshed_service.scheduler.entry import JobEntry
from trainshed_service.store.store import Store

logger = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

_STORAGE_THREADS = ThreadPoolExecutor(4096, "storage")
"""A call that hangs keeps its thread for good. Threads start only when none is idle."""


@dataclass(frozen=True)
class SchedulerContext:
    store: Store
    storage: Storage
    changed: Callable[[str], None]
    """Tells the API's long polls that something of this job was stored."""
    jobs: dict[str, JobEntry] = field(default_factory=dict)
    fence_policy: FencePolicy = field(default_factory=FencePolicy)


async def retry_db(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Make a blocking call to the store, again and again while the database is away."""
    return await _retry_in(None, partial(call, *args, **kwargs))


async def on_storage(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """As `retry_db`, for a call that touches the storage. It takes no thread from the store."""
    return await _retry_in(_STORAGE_THREADS, partial(call, *args, **kwargs))


async def _retry_in(threads: ThreadPoolExecutor | None, call: Callable[[], T]) -> T:
    warned = False
    while True:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, call)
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
