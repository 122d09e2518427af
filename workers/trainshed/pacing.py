"""How often a job takes checkpoints when its config names no trigger."""

from time import monotonic

from trainshed_core.config.job import Checkpoints

MAX_SHARE_OF_TIME = 0.02
"""Checkpoints that nobody asked for take no more than this share of the job's time."""
INTERIM_SECONDS = 1.5
"""The least time between two that the clock asks for."""
REGULAR_SECONDS = 60.0


def goes_by_default(config: Checkpoints) -> bool:
    return not (config.every_epochs or config.every_iterations or config.every_seconds)


class Pacing:
    """A regular checkpoint comes at an epoch's end or once a minute, and counts in `keep_last`.

    Interim ones fill what is left of the budget. Each is replaced by the next checkpoint.
    """

    def __init__(self, guessed_seconds: float) -> None:
        now = self._last = self._last_regular = monotonic()
        self._paid_at = now + min(guessed_seconds / MAX_SHARE_OF_TIME, REGULAR_SECONDS)
        """When the budget will have covered the checkpoints so far."""
        self._regular_paid_at = now
        """The same without the interim ones, so that they never crowd a regular one out."""
        self._owed = 0.0
        self.after_interim = False

    def is_time(self) -> bool:
        return monotonic() >= max(self._paid_at, self._last + INTERIM_SECONDS)

    def allows_regular(self) -> bool:
        return monotonic() >= self._regular_paid_at

    def begin(self, *, wanted: bool) -> bool:
        """Note a checkpoint, `wanted` by more than the clock. Returns whether it is interim."""
        self._last = monotonic()
        self._owed = max(self._paid_at - self._last, 0)  # A regular one may come before that.
        self.after_interim = not wanted and self._last < self._last_regular + REGULAR_SECONDS
        if not self.after_interim:
            self._last_regular = self._last
        return self.after_interim

    def pay(self, seconds: float) -> None:
        """Note what that checkpoint cost."""
        wait = seconds / MAX_SHARE_OF_TIME
        self._paid_at = self._last + min(self._owed, wait) + wait
        if not self.after_interim:
            self._regular_paid_at = self._last + wait
