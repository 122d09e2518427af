"""Which checkpoint is the best one."""

import math

from trainshed.components.evaluators import higher_is_better
from trainshed.listeners.early_stopping import EarlyStopping
from trainshed.training.run import RankRun
from trainshed_core.at import Operation
from trainshed_core.errors import JobError, did_you_mean


class Best:
    """Follows `checkpoints.best`, else early stopping's metric, else the validation loss."""

    def __init__(self, run: RankRun) -> None:
        self._run = run
        self._stoppers = [x for x in run.listeners if isinstance(x, EarlyStopping)]
        self._metric, self.operation = "loss", Operation.TRAINING_VALIDATION
        mode: str | None = None
        if best := run.config.checkpoints.best:
            self._metric, mode = best.metric, best.mode
        elif self._stoppers:
            first = self._stoppers[0]
            self._metric, self.operation, mode = first.metric, first.operation, first.mode
        rising = mode == "max" if mode else higher_is_better(run.config, self._metric)
        self._sign = -1 if rising else 1

    def improved(self) -> bool:
        """Whether the metric's newest value is its best so far. Every rank must call it."""
        position = self._run.position
        value = self._run.latest(self._metric, self.operation)
        if value is None:
            raise JobError(
                f'checkpoints.best.metric: the job\'s validation logs no "{self._metric}", only '
                f"{', '.join(position.metrics)}{did_you_mean(self._metric, position.metrics)}"
            )
        if math.isnan(value) or (
            position.best is not None and self._sign * value >= self._sign * position.best
        ):
            return False
        position.best = value
        return True

    def stopped_early(self) -> bool:
        return any(stopper.stopped for stopper in self._stoppers)
