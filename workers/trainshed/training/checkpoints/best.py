"""Which checkpoint is the best one."""

import math
from collections.abc import Callable

from trainshed.components.evaluators import higher_is_better
from trainshed.training.state import TrainState
from trainshed_core.at import Operation
from trainshed_core.config import JobConfig
from trainshed_core.config.listeners import EarlyStoppingConfig
from trainshed_core.errors import JobError, did_you_mean


class Best:
    """Follows `checkpoints.best`, else early stopping's metric, else the validation loss."""

    def __init__(
        self, config: JobConfig, state: TrainState, latest: Callable[[str, Operation], float | None]
    ) -> None:
        """`latest` gives the whole job's newest value of a series."""
        self._state, self._latest = state, latest
        stoppers = [each for each in config.listeners if isinstance(each, EarlyStoppingConfig)]
        self._rule = rule = config.checkpoints.best or next(iter(stoppers), None)
        self._metric = rule.metric if rule else "loss"
        self._operation = Operation(getattr(rule, "operation", Operation.TRAINING_VALIDATION))
        if (self._metric, self._operation) == ("loss", Operation.TRAINING):
            self._metric = "epoch_loss"
        mode = rule.mode if rule else "min"
        rising = mode == "max" if mode else higher_is_better(config, self._metric)
        self._sign = -1 if rising else 1

    def improved(self, operation: Operation) -> bool:
        """Whether `operation` has just given the best value so far. Every rank must call it."""
        if operation is not self._operation:
            return False
        state = self._state
        value = self._latest(self._metric, operation)
        if value is None and self._rule is None:  # A step's validation need not give a loss.
            return False
        if value is None:
            raise JobError(
                f'checkpoints.best.metric: the job\'s validation logs no "{self._metric}", only '
                f"{', '.join(state.metrics)}{did_you_mean(self._metric, state.metrics)}"
            )
        return self._beats_best(value)

    @property
    def chooses_model(self) -> bool:
        """Whether the best checkpoint is the job's model."""
        return self._rule is not None

    def improved_by_rescoring(self) -> bool:
        """Whether the train state's metrics, which no series has, are the best so far."""
        if self._operation is not Operation.TRAINING_VALIDATION:
            return False
        return self._beats_best(self._state.metrics.get(self._metric, math.nan))

    def _beats_best(self, value: float) -> bool:
        state = self._state
        if math.isnan(value):
            return False
        if state.best is not None and self._sign * value >= self._sign * state.best:
            return False
        state.best = value
        return True
