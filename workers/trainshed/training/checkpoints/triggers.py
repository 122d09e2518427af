"""When a checkpoint is due."""

import math
from time import monotonic

from trainshed.training.checkpoints.writer import Writer
from trainshed.training.signals import Signals
from trainshed.training.state import TrainState
from trainshed_core.config.job import Checkpoints

DEFAULT_SECONDS = 60.0
MAX_SHARE_OF_TIME = 0.02
"""Checkpoints that nobody asked for take no more than this share of the job's time."""


class Triggers:
    """Those that count go off on all ranks alike. Those that read a clock go off on rank 0, and
    reach the others as a signal.
    """

    def __init__(
        self, config: Checkpoints, state: TrainState, signals: Signals, writer: Writer, rank: int
    ) -> None:
        self._config, self._state, self._signals = config, state, signals
        self._writer, self._rank = writer, rank
        self._by_default = not (
            config.every_epochs or config.every_iterations or config.every_seconds
        )
        self._seconds = DEFAULT_SECONDS if self._by_default else config.every_seconds or math.inf
        self._counts = [count for count in (config.every_iterations, config.keep_every) if count]
        self._counted = False
        self._last_time = monotonic()
        self._snapshot_seconds = 0.0
        self.is_best = False
        """Whether the weights are the best so far, and no checkpoint has them yet."""

    @property
    def due(self) -> bool:
        return self._counted or self.is_best or self._signals.checkpoint_asked

    def after_update(self) -> None:
        self._writer.check()
        self._counted |= any(self._state.iteration % count == 0 for count in self._counts)
        if monotonic() - self._last_time >= self._seconds and not self.due:
            self._ask()

    def before_epoch_end(self) -> None:
        every = self._config.every_epochs
        if every and (self._state.epoch + 1) % every == 0:
            self._counted = True
        elif self._by_default:
            self._ask()

    def _ask(self) -> None:
        cost = self._snapshot_seconds + self._writer.seconds
        too_soon = cost > MAX_SHARE_OF_TIME * (monotonic() - self._last_time)
        if self._rank == 0 and not (self._by_default and (too_soon or self._writer.behind())):
            self._signals.ask_for_checkpoint()

    def before_snapshot(self) -> None:
        self._counted = self.is_best = False
        self._signals.checkpoint_taken()
        self._last_time = monotonic()

    def after_snapshot(self) -> None:
        self._snapshot_seconds = monotonic() - self._last_time
