"""Listeners: what watches and steers the loop."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from trainshed_core.config.base import (
    ONE_LINE,
    Amount,
    Count,
    Fraction,
    Index,
    Positive,
    Python,
    Section,
)

Metric = Annotated[str, Field(min_length=1, max_length=200, pattern=ONE_LINE)]
Patience = Annotated[int, Field(ge=0, le=100_000)]


class LossMonitorConfig(Section):
    """Logs each update's loss and each epoch's weighted mean. Every job has it."""

    type: Literal["loss_monitor"] = "loss_monitor"
    print_every: Index = 100
    """Print the loss every so many iterations. 0 means never."""


class DivergenceCheckConfig(Section):
    """Fails the job at a loss that is NaN or infinite. On by default."""

    type: Literal["divergence_check"] = "divergence_check"
    enabled: bool = True
    """False turns it off."""


class TimingConfig(Section):
    """Logs samples a second, and each rank's time for data, compute and sync. On by default."""

    type: Literal["timing"] = "timing"
    enabled: bool = True
    """False turns it off."""


class Watching(Section):
    """What the listeners that follow a metric share."""

    metric: Metric = "loss"
    """The series to follow. One that the job never logs is an error."""
    operation: Literal["training_validation", "training"] = "training_validation"
    """The series is read after each validation, or for `training` after each epoch."""


class Improving(Watching):
    """What the listeners that wait for a metric to improve share."""

    mode: Literal["min", "max"] | None = None
    """Which way is better. Default: the evaluator's own direction, or `min` for a loss or error."""


class EarlyStoppingConfig(Improving):
    """Ends the job when a metric has stopped improving on its best value so far."""

    type: Literal["early_stopping"] = "early_stopping"
    patience: Patience = 3
    """Stop at this many validations in a row with no improvement."""
    min_delta: Amount = 0
    """An improvement beats the best value by more than this."""
    min_epochs: Index = 0
    """Never stop before this many epochs are done."""


class ConvergenceConfig(Watching):
    """Ends the job when a metric has stopped changing."""

    type: Literal["convergence"] = "convergence"
    patience: Annotated[int, Field(ge=1, le=100_000)] = 3
    """Compare each value with the one this many validations before it."""
    tolerance: Positive = 1e-3
    """Stop when the change is under this."""
    criterion: Literal["absolute", "relative", "standard_deviations"] = "relative"
    """The change's unit: 1, the earlier value, or the standard deviation from that value on."""

    @model_validator(mode="after")
    def _has_a_spread(self) -> Self:
        if self.criterion == "standard_deviations" and self.patience < 2:
            raise ValueError("standard_deviations needs a patience of 2 or more")
        return self


class ReduceOnPlateauConfig(Improving):
    """Scales the learning rate when a metric stalls, as torch's `ReduceLROnPlateau` does."""

    type: Literal["reduce_on_plateau"] = "reduce_on_plateau"
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """What each reduction multiplies the rate by."""
    patience: Patience = 10
    """Reduce after more than this many validations in a row with no improvement."""
    threshold: Amount = 1e-4
    """An improvement beats the best value by more than this."""
    threshold_mode: Literal["rel", "abs"] = "rel"
    """`rel` takes `threshold` as a share of the best value."""
    cooldown: Patience = 0
    """How many validations after a reduction do not count."""
    min_scale: Fraction = 0
    """The reductions together never scale the rate by less than this."""


class TimeLimitConfig(Section):
    """Ends the job cleanly after a time."""

    type: Literal["time_limit"] = "time_limit"
    seconds: Annotated[float, Field(gt=0, le=1e9)] = Field(
        validation_alias=AliasChoices("seconds", "max_seconds")
    )
    """Running time, over all attempts. Time spent queued or paused does not count."""


class MemoryConfig(Section):
    """Logs each rank's resident and GPU memory."""

    type: Literal["memory"] = "memory"
    every_iterations: Count = 10
    """Log at every so many updates, from the first."""


class GradientStatsConfig(Section):
    """Logs the gradient's norm, and the update's size over the weights' size."""

    type: Literal["gradient_stats"] = "gradient_stats"
    every_iterations: Count = 1
    """Log at every so many updates, from the first. Each time copies the weights."""


ListenerConfig = Annotated[
    LossMonitorConfig
    | DivergenceCheckConfig
    | TimingConfig
    | EarlyStoppingConfig
    | ConvergenceConfig
    | ReduceOnPlateauConfig
    | TimeLimitConfig
    | MemoryConfig
    | GradientStatsConfig
    | Python,
    Field(discriminator="type"),
]
