"""Polling a job or a sweep to its end, through restarts of the service."""

import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from trainshed_client.errors import TimedOut, Unreachable
from trainshed_client.transport import Transport
from trainshed_core.schemas.events import EventPage
from trainshed_core.schemas.jobs import ENDED, Job, State
from trainshed_core.schemas.logs import LogPage
from trainshed_core.schemas.sweeps import Sweep

LONG_POLL_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 0.5

Answer = TypeVar("Answer")
Page = TypeVar("Page", EventPage, LogPage)
Steered = TypeVar("Steered", Job, Sweep)


class Poll(Generic[Steered]):
    """One wait for a job or a sweep: its deadline, and its patience with an outage."""

    def __init__(
        self,
        transport: Transport,
        get: Callable[[], Steered],
        timeout: float | None,
        outage_seconds: float,
    ) -> None:
        self._transport = transport
        self._get: Callable[[], Steered] = get
        self._timeout = timeout
        self._deadline = float("inf") if timeout is None else time.monotonic() + timeout
        self._outage_seconds = outage_seconds

    def until(self, states: frozenset[State]) -> Steered:
        pause = 0.02
        while (now := self._patiently(self._get)).state not in states:
            self._rest(pause, f"{type(now).__name__.lower()} {now.id} is still {now.state}")
            pause = min(pause * 1.25, _LONGEST_PAUSE_SECONDS)
        return now

    def pages(
        self, get_page: Callable[[str | None, float], Page], after: str | None
    ) -> Iterator[Page]:
        """Each page that `get_page(after, wait)` gives, until the job has ended and all is read."""
        has_ended = False

        def next_page() -> Page:
            return get_page(after, 0 if has_ended else round(min(LONG_POLL_SECONDS, self._left), 3))

        while True:
            page = self._patiently(next_page)
            yield page
            moved, after = page.cursor != after, page.cursor
            if page.more or (isinstance(page, EventPage) and page.rewind):
                continue
            if has_ended:  # The state was read before this page, so nothing can follow it.
                return
            job = self._patiently(self._get)
            has_ended = job.state in ENDED
            if not has_ended:
                # A long poll of a paused job answers at once.
                pause = 0.05 if moved else _LONGEST_PAUSE_SECONDS
                self._rest(pause, f"job {job.id} is still {job.state}")

    @property
    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _rest(self, seconds: float, situation: str) -> None:
        if not self._left:
            raise TimedOut(f"after {self._timeout:g} s, {situation}")
        time.sleep(min(seconds, self._left))

    def _patiently(self, call: Callable[[], Answer]) -> Answer:
        give_up = None
        while True:
            try:
                return call()
            except Unreachable as error:
                give_up = give_up or time.monotonic() + self._outage_seconds
                if not self._transport.was_answered or time.monotonic() >= give_up:
                    raise
                self._rest(_LONGEST_PAUSE_SECONDS, str(error))
