"""The `sweep` key, which makes a job's config stand for many jobs."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from trainshed_core.config.base import MAX_COUNT, ONE_LINE, Count, Section
from trainshed_core.config.listeners import Metric
from trainshed_core.config.problems import ConfigError

MAX_TRIALS = 10_000
MAX_PARAMETERS = 50
MAX_CHOICES = 1000
"""The most `values` of all a sweep's parameters together."""

TrialCount = Annotated[int, Field(ge=1, le=MAX_TRIALS)]
Key = Annotated[str, Field(min_length=1, max_length=200, pattern=ONE_LINE)]
Bound = Annotated[float, Field(ge=-MAX_COUNT, le=MAX_COUNT)]


class Parameter(Section):
    """What one key of the config may be: one of `values`, or a number from `min` to `max`."""

    values: Annotated[list[JsonValue], Field(min_length=1, max_length=MAX_CHOICES)] | None = None
    """Anything that the key takes, lists and mappings too."""
    min: Bound | None = None
    """The lowest number."""
    max: Bound | None = None
    """The highest number."""
    log: bool = False
    """Draw each order of magnitude as often as any other."""
    step: Annotated[float, Field(gt=0, le=MAX_COUNT)] | None = None
    """Take only `min`, `min + step` and so on. A grid needs it, unless the numbers are whole."""
    integer: bool | None = None
    """Take only whole numbers. Default: as the key's type says, or in `args` the range's ends."""

    @model_validator(mode="after")
    def _is_a_list_or_a_range(self) -> Self:
        if self.values is not None:
            for key in ("min", "max", "log", "step", "integer"):
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ConfigError.at(key, "belongs to a range; remove it, or remove `values`")
        elif self.min is None or self.max is None:
            raise ValueError("give either `values`, or `min` and `max`")
        elif self.min >= self.max:
            raise ConfigError.at("min", f"is {self.min:g}, which is not below max ({self.max:g})")
        elif self.log and self.min <= 0:
            raise ConfigError.at("min", f"should be above 0 with `log`, not {self.min:g}")
        elif self.log and self.step is not None:
            raise ConfigError.at("step", "cannot go with `log`; list the numbers as `values`")
        elif self.integer and not self.has_whole_numbers:
            raise ConfigError.at("integer", "needs whole numbers for `min`, `max` and `step`")
        return self

    @property
    def range(self) -> tuple[float, float]:
        assert self.min is not None
        assert self.max is not None
        return self.min, self.max

    @property
    def has_whole_numbers(self) -> bool:
        return all(float(number).is_integer() for number in (*self.range, self.step or 1))

    @property
    def size(self) -> int | None:
        """How many values it has; None for a continuous or a logarithmic range."""
        if self.values is not None:
            return len(self.values)
        if self.log or not (self.step or self.integer):
            return None
        low, high = self.range
        # Rounding keeps `max` among the steps where binary fractions fall just short of it.
        return math.floor(round(min((high - low) / (self.step or 1), MAX_COUNT), 9)) + 1

    def nth(self, index: int) -> JsonValue:
        """For a parameter that has a `size`."""
        if self.values is not None:
            return self.values[index]
        return self.number(self.range[0] + index * (self.step or 1))

    def at(self, share: float) -> JsonValue:
        """The value that lies `share` of the way through it, for a share from 0 up to 1."""
        if self.size is not None:
            return self.nth(min(int(share * self.size), self.size - 1))
        low, high = self.range
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return self.number(min(float(value), high))

    def number(self, value: float) -> int | float:
        """A number of the range as a config holds it: 0.3, not 0.30000000000000004."""
        if self.integer:
            return round(value)
        return float(f"{value:.12g}") if self.step else value


class Pruning(Section):
    """What the pruners share. A step is one value of the metric, such as one validation."""

    after: Count | None = None
    """The first step at which a trial may be stopped. Default: 1; for a series of training other
    than `epoch_loss`, 1% of the steps of the first trial that finishes."""


class Asha(Pruning):
    """Asynchronous successive halving (Li et al., 2020), by Optuna's `SuccessiveHalvingPruner`."""

    type: Literal["asha"]
    reduction_factor: Annotated[int, Field(ge=2, le=100)] = 4
    """With 4, the best quarter of the trials goes on at each of the steps 1, 4, 16 and so on."""


class Median(Pruning):
    """Stops a trial whose best value so far is behind the finished trials' median at that step."""

    type: Literal["median"]
    min_trials: TrialCount = 3
    """Stop no trial until so many have finished."""


Pruner = Annotated[Asha | Median, Field(discriminator="type")]


class SweepSettings(Section):
    """Runs the job many times, with other values at some keys. See [sweeps.md](sweeps.md)."""

    parameters: Annotated[dict[Key, Parameter], Field(min_length=1, max_length=MAX_PARAMETERS)]
    """By dotted key, such as `optimizer.learning_rate` or `script.args.lr`."""
    metric: Metric = "loss"
    """The series that trials are judged by."""
    operation: Literal["training_validation", "training", "evaluation"] | None = None
    """Where the series is logged. Default: in validation."""
    mode: Literal["min", "max"] | None = None
    """Which way is better. It is needed where the metric's direction is unknown."""
    trials: TrialCount | None = None
    """How many jobs to run. A grid needs none."""
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    """`tpe` learns from the trials so far; `grid` tries every combination, in order."""
    prune: Pruner | None = None
    """Stops trials that fall behind. `asha` or `median` alone will do. Default: `none`."""
    parallel: TrialCount | None = None
    """The most trials at once. Default: as many as the cluster has room for."""
    keep: TrialCount = 3
    """How many of the best trials keep their checkpoints."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the sampler. The trials keep the job's own `seed`."""

    @field_validator(
        "prune",
        mode="before",
        json_schema_input_type=Pruner | Literal["asha", "median", "none"] | None,
    )
    @classmethod
    def _a_name_will_do(cls, value: Any) -> Any:
        if value == "none":
            return None
        return {"type": value} if isinstance(value, str) else value

    @field_validator("operation", mode="before")
    @classmethod
    def _validation_for_short(cls, value: Any) -> Any:
        return "training_validation" if value == "validation" else value

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if self.trials is None and self.sampler != "grid":
            raise ConfigError.at("trials", "is missing; only a grid knows when it is done")
        if sum(len(each.values or ()) for each in self.parameters.values()) > MAX_CHOICES:
            raise ConfigError.at("parameters", f"may list {MAX_CHOICES:,} values in all")
        return self

    @property
    def grid_size(self) -> int:
        return math.prod(parameter.size or 0 for parameter in self.parameters.values())

    def grid_point(self, number: int) -> dict[str, JsonValue]:
        """The last parameter changes fastest, as in nested loops."""
        point = {}
        for key, parameter in reversed(self.parameters.items()):
            number, index = divmod(number, parameter.size or 1)
            point[key] = parameter.nth(index)
        return dict(reversed(point.items()))
