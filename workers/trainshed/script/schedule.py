"""The answer to `trainshed.checkpoint_due()`."""

import math
import sys
from time import monotonic

from trainshed.pacing import Pacing, goes_by_default
from trainshed.script.channel import Channel
from trainshed.script.peers import Peers
from trainshed_core.config.job import Checkpoints

GUESSED_SECONDS = 0.2
"""What a script's checkpoint is taken to cost, until one has been timed."""
DECISION_SECONDS = 0.05
MAX_SKIPPED_CALLS = 15
"""Rank 0 decides for all. It tells them how many calls to skip until its next decision, so that a
fast loop pays for a message only every `DECISION_SECONDS`."""


class Schedule:
    def __init__(
        self, config: Checkpoints, channel: Channel, peers: Peers, done: int, epoch: int
    ) -> None:
        """`done` counts the updates that the restored checkpoint holds."""
        self._config, self._channel, self._peers = config, channel, peers
        self._pacing = Pacing(GUESSED_SECONDS) if goes_by_default(config) else None
        self._only_by_clock = False
        self._counts = [count for count in (config.every_iterations, config.keep_every) if count]
        self.suspending = False
        """Whether the job ends after the next checkpoint."""
        self.validated = False
        """Whether the series of `checkpoints.best` has a value that no checkpoint has."""
        self._skip = 0
        self._calls = 0
        self._decided_at = -math.inf
        self._last_done, self._last_epoch, self._last_time = done, epoch, monotonic()

    def begin(self) -> bool:
        """Note a checkpoint. Returns, on rank 0, whether it is an interim one."""
        wanted, self._only_by_clock = self.suspending or not self._only_by_clock, False
        return self._pacing is not None and self._pacing.begin(wanted=wanted)

    def taken(self, done: int, epoch: int, seconds: float) -> None:
        """Note that it holds `done` updates and took `seconds`."""
        self._last_done, self._last_time = done, monotonic()
        if not (self._pacing and self._pacing.after_interim):
            self._last_epoch = epoch
        if self._pacing:
            self._pacing.pay(seconds)
        self.validated = False

    def due(self, done: int, epoch: int) -> bool:
        self._calls, self._only_by_clock = self._calls + 1, False
        if self._skip:
            self._skip -= 1
            return False
        mine = self._channel.suspending, self._on_schedule(done, epoch), self._calls_to_skip(done)
        if not (decision := self._peers.broadcast(bytes(mine))):
            self._skip = sys.maxsize  # Rank 0 had fewer batches, and has finished.
            return False
        suspending, on_schedule, self._skip = decision
        self.suspending = bool(suspending)
        if suspending or on_schedule:
            self._skip = 0
            return True
        return False

    def _on_schedule(self, done: int, epoch: int) -> bool:
        config, waited = self._config, monotonic() - self._last_time
        if self.validated or any(done // n > self._last_done // n for n in self._counts):
            return True
        if pacing := self._pacing:
            if epoch > self._last_epoch and pacing.allows_regular():
                return True
            self._only_by_clock = pacing.is_time()
            return self._only_by_clock
        if (every := config.every_epochs) and epoch // every > self._last_epoch // every:
            return True
        return waited >= (config.every_seconds or math.inf)

    def _calls_to_skip(self, done: int) -> int:
        """None that might be due by a count, or follow a validation or an epoch that counts."""
        now = monotonic()
        calls_in_time = int(DECISION_SECONDS * self._calls / (now - self._decided_at + 1e-9))
        self._calls, self._decided_at = 0, now
        if self._config.best or self._config.every_epochs:
            return 0
        return min(calls_in_time, MAX_SKIPPED_CALLS, *(n - done % n - 1 for n in self._counts))
