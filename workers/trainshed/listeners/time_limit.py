"""Ends a job cleanly when its time is up."""

import time
from typing import Any

from trainshed.listener import Listener, Run
from trainshed_core.at import At
from trainshed_core.config.listeners import TimeLimitConfig


class TimeLimit(Listener):
    """Counts from the first update. Time that a failure made the job repeat is counted once."""

    def __init__(self, config: TimeLimitConfig) -> None:
        self._limit = config.seconds
        self._earlier = 0.0
        self._since: float | None = None

    def on_batch_start(self, run: Run, at: At) -> None:
        if self._since is None:
            self._since = time.monotonic()

    def on_batch_end(self, run: Run, at: At) -> None:
        if self._spent() >= self._limit:
            run.stop(f"time limit: {self._limit:g} seconds are up")

    def _spent(self) -> float:
        return self._earlier + (0 if self._since is None else time.monotonic() - self._since)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._spent()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier, self._since = state["seconds"], None
