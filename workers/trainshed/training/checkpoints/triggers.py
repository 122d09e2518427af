"""When a checkpoint is due."""

import math
from time import monotonic

from trainshed.pacing import Pacing, goes_by_default
from trainshed.training.checkpoints.writer import Writer
from trainshed.training.modules import JobModules
from trainshed.training.signals import Signals
from trainshed.training.state import TrainState
from trainshed.training.tensors import local_shard
from trainshed_core.config.job import Checkpoints

_TRAINED_BYTES_A_SECOND, _FROZEN_BYTES_A_SECOND = 300e6, 5e9
"""A guess at how fast weights are checkpointed, the trained ones with their optimizer's state."""


class Triggers:
    """Those that count go off on all ranks alike. Those that read a clock go off on rank 0, and
    reach the others as a signal.
    """

    def __init__(
        self,
        config: Checkpoints,
        state: TrainState,
        signals: Signals,
        writer: Writer,
        modules: JobModules,
        rank: int,
    ) -> None:
        self._config, self._state, self._signals = config, state, signals
        self._writer, self._rank = writer, rank
        self._pacing = Pacing(_guess_seconds(modules)) if goes_by_default(config) else None
        self._counts = [count for count in (config.every_iterations, config.keep_every) if count]
        self._counted = self._asked = False
        self._last_time = monotonic()
        self._unpaid_seconds: float | None = None
        """How long the last snapshot took, until its writing has been timed too."""
        self.is_best = False
        """Whether the weights are the best so far, and no checkpoint has them yet."""

    @property
    def due(self) -> bool:
        return self._counted or self.is_best or self._signals.checkpoint_asked

    def after_update(self) -> None:
        self._writer.check()
        self._counted |= any(self._state.iteration % count == 0 for count in self._counts)
        if self._rank != 0 or self.due:
            return
        if self._pacing is None:
            if monotonic() - self._last_time >= (self._config.every_seconds or math.inf):
                self._signals.ask_for_checkpoint()
        elif self._settle() and self._pacing.is_time() and not self._writer.behind():
            self._signals.ask_for_checkpoint()

    def before_epoch_end(self) -> None:
        every, pacing = self._config.every_epochs, self._pacing
        if every and (self._state.epoch + 1) % every == 0:
            self._counted = True
        elif pacing and self._rank == 0:
            self._writer.check()
            is_clear = pacing.after_interim or (self._settle() and not self._writer.behind())
            if is_clear and pacing.allows_regular():
                self._asked = True
                self._signals.ask_for_checkpoint()

    def before_snapshot(self) -> bool:
        """Returns, on rank 0, whether it is an interim checkpoint: only the clock wanted it."""
        self._settle()
        ends = self._signals.suspending or self._state.finished
        wanted = self._counted or self.is_best or self._asked or ends
        self._counted = self.is_best = self._asked = False
        self._signals.checkpoint_taken()
        self._last_time = monotonic()
        return self._pacing is not None and self._pacing.begin(wanted=wanted)

    def after_snapshot(self) -> None:
        self._unpaid_seconds = monotonic() - self._last_time

    def _settle(self) -> bool:
        """Tell the pacing what the last checkpoint cost. False while that is being written."""
        if self._writer.is_writing:
            return False
        if self._pacing and self._unpaid_seconds is not None:
            self._pacing.pay(self._unpaid_seconds + self._writer.seconds)
            self._unpaid_seconds = None
        return True


def _guess_seconds(modules: JobModules) -> float:
    return sum(
        local_shard(parameter.detach()).nbytes
        / (_TRAINED_BYTES_A_SECOND if parameter.requires_grad else _FROZEN_BYTES_A_SECOND)
        for parameter in modules.named_parameters().values()
    )
