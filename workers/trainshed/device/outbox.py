"""A rank's messages, kept until the service has stored them."""

import asyncio
import time
from contextlib import suppress

from trainshed_core.events import EventBatch, LogBatch, Media
from trainshed_core.protocol import Message, Progress, Used

MAX_BYTES = 256 * 2**20
"""Past this, some five million events, the rank waits for the service."""
MAX_DELIVERY_BYTES = 8 * 2**20


class Outbox:
    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._sizes: list[int] = []
        self._bytes = 0
        self._acknowledged = 0
        self._urgent_until = 0
        self._had_events = False
        self._delivered_at = float("-inf")
        self._some, self._urgent, self._room = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._limit: float = MAX_BYTES

    def put(self, message: Message, size: int) -> None:
        self._messages.append(message)
        self._sizes.append(size)
        self._bytes += size
        self._some.set()
        first_events = isinstance(message, EventBatch) and not self._had_events
        self._had_events |= first_events
        routine = isinstance(message, EventBatch | Media | LogBatch | Progress | Used)
        if first_events or not routine or self._bytes > MAX_DELIVERY_BYTES:
            self.hurry()

    def hurry(self) -> None:
        """Deliver what is here without waiting for the pace."""
        self._urgent_until = self._acknowledged + len(self._messages)
        self._urgent.set()

    async def room(self) -> None:
        while self._bytes > self._limit:
            self._room.clear()
            await self._room.wait()

    def lift_limit(self) -> None:
        """The rank has ended, so what is left to read is small."""
        self._limit = float("inf")
        self._room.set()

    async def deliver(
        self, acknowledged: int, pace_seconds: float, wait_seconds: float
    ) -> list[Message]:
        """Drop the first `acknowledged` messages ever put, and give those that follow.

        Routine ones leave at most once in `pace_seconds`. With none, it waits `wait_seconds` more.
        """
        done = acknowledged - self._acknowledged
        self._bytes -= sum(self._sizes[:done])
        del self._messages[:done], self._sizes[:done]
        self._acknowledged = acknowledged
        self._room.set()
        if self._urgent_until <= acknowledged:
            self._urgent.clear()
            await _wait(self._urgent, self._delivered_at + pace_seconds - time.monotonic())
        if not self._messages:
            self._some.clear()
            await _wait(self._some, wait_seconds)
        self._delivered_at = time.monotonic()
        count = size = 0
        while count < len(self._sizes) and size < MAX_DELIVERY_BYTES:
            size += self._sizes[count]
            count += 1
        return self._messages[:count]


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
