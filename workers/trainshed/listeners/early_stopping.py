"""Ends a job whose metric has stopped improving."""

import math

from trainshed.listener import Run
from trainshed.listeners.watcher import Watcher, mode_of
from trainshed_core.at import At, Operation
from trainshed_core.config import JobConfig
from trainshed_core.config.listeners import EarlyStoppingConfig


class EarlyStopping(Watcher):
    remembered = ("best", "stalled", "stopped")

    def __init__(self, config: EarlyStoppingConfig, job: JobConfig, field: str) -> None:
        super().__init__(config, field)
        self._config = config
        self.mode = mode_of(config, job, field)
        self.best = math.inf if self.mode == "min" else -math.inf
        self.stalled = 0
        """How many values in a row have not improved on the best."""
        self.stopped = False

    def observe(self, run: Run, at: At, value: float) -> None:
        config = self._config
        gain = self.best - value if self.mode == "min" else value - self.best
        if gain > config.min_delta:
            self.best, self.stalled = value, 0
        else:
            self.stalled += 1

        mid_epoch = (
            self.operation is Operation.TRAINING_VALIDATION
            and run.config.validation.every_iterations is not None
        )
        epochs_done = at.epoch if mid_epoch else at.epoch + 1
        self.stopped = self.stalled >= max(config.patience, 1) and epochs_done >= config.min_epochs
        if self.stopped:
            run.stop(
                f"early stopping: {self.metric} has not improved on {self.best:.6g} "
                f"in {self.stalled} {self.unit}"
            )
