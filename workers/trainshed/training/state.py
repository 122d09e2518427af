"""Where a job stands, and what follows from that and its config."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from trainshed.components.base import Scalar
from trainshed.data.base import BatchingSpec
from trainshed_core.config import JobConfig


@dataclass(slots=True)
class TrainState:
    """The same on every rank. The loop's next move depends on nothing else."""

    iteration: int = 0
    """How many updates are done: the index of the coming one."""
    epoch: int = 0
    """The epoch that was started last."""
    rows: int = 0
    """How many of its rows are done."""
    epoch_spent: bool = False
    """Whether that is all of them."""
    epoch_total: Scalar = 0.0
    epoch_weight: Scalar = 0.0
    loss: Scalar = math.nan

    started: bool = False
    """Whether `on_train_start` was called."""
    in_epoch: bool = False
    """Between `on_epoch_start` and `on_epoch_end`."""
    in_validation: bool = False
    """Between `on_validation_start` and `on_validation_end`."""
    finished: bool = False

    validated: int = 0
    """`iteration` at the last validation."""
    metrics: dict[str, float] = field(default_factory=dict)
    best: float | None = None
    listener_scale: float = 1.0
    """The product of the listeners' `scale_learning_rate` factors."""
    stop_reason: str | None = None

    def state_dict(self) -> dict[str, Any]:
        """With its numbers read off the device."""
        total, weight = float(self.epoch_total), float(self.epoch_weight)
        return asdict(replace(self, epoch_total=total, epoch_weight=weight, loss=float(self.loss)))

    def forked(self) -> "TrainState":
        """The same place in the data, for a job with listeners and a schedule of its own."""
        return TrainState(
            self.iteration,
            self.epoch,
            self.rows,
            self.epoch_spent,
            self.epoch_total,
            self.epoch_weight,
            validated=self.iteration,
        )

    def next_epoch(self) -> None:
        self.epoch, self.rows, self.epoch_spent = self.epoch + 1, 0, False
        self.epoch_total = self.epoch_weight = 0.0

    def ending(self, config: JobConfig) -> bool:
        """Whether no further update is to come."""
        return (
            self.stop_reason is not None
            or (config.iterations is not None and self.iteration >= config.iterations)
            or (config.epochs is not None and self.epoch + self.epoch_spent >= config.epochs)
        )

    def validation_due(self, config: JobConfig) -> bool:
        if self.validated == self.iteration:
            return False
        every = config.validation.every_iterations
        return self.ending(config) or (self.iteration % every == 0 if every else self.epoch_spent)

    def total_iterations(
        self, config: JobConfig, rows: int | None, spec: BatchingSpec
    ) -> int | None:
        """How many updates will be done at the end, unless the job is stopped."""
        if config.epochs is None or rows is None:
            return config.iterations
        this_epoch = 0 if self.epoch_spent else spec.batch_count(max(rows - self.rows, 0))
        later = (config.epochs - self.epoch - 1) * spec.batch_count(rows)
        return min(self.iteration + this_epoch + later, config.iterations or math.inf)  # type: ignore[return-value]
