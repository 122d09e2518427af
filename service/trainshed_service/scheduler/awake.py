"""Time limits that count only the time in which this process ran.

A machine that sleeps or is paused freezes the other side too. By the clock, everything would seem
to have timed out when it wakes.
"""

import asyncio
import math
from collections.abc import Awaitable
from typing import TypeVar

TICK_SECONDS = 1.0
"""The most that one freeze counts for."""
T = TypeVar("T")


async def within(seconds: float, call: Awaitable[T]) -> T:
    """Like `asyncio.wait_for`, which also raises `TimeoutError` and cancels the call."""
    future = asyncio.ensure_future(call)
    try:
        for _ in range(math.ceil(seconds / TICK_SECONDS)):
            await asyncio.wait([future], timeout=TICK_SECONDS)
            if future.done():
                return future.result()
        raise TimeoutError
    finally:
        future.cancel()
