"""Trackers: values that depend on the parameter and on `n`, the iteration."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from trainshed_core.config.base import Amount, Count, Glob, Index, Python, Real, Section


class Fixed(Section):
    """A constant. A bare number means the same."""

    type: Literal["fixed"]
    value: Amount
    """The value at every iteration."""


class FixedPerVar(Section):
    """A value of its own for some parameters."""

    type: Literal["fixed_per_var"]
    default: TrackerConfig
    """For the parameters that no entry matches."""
    values: Annotated[dict[Glob, TrackerConfig], Field(max_length=5000)]
    """By parameter name or glob. An exact name wins, then the longest glob."""


class Factor(Section):
    """base · factor^⌊n / every_iterations⌋, not below `min`."""

    type: Literal["factor"]
    base: Amount
    """The first value."""
    factor: Amount
    """What each step multiplies the value by."""
    every_iterations: Count = 1
    """The length of a step."""
    min: Amount = 0
    """The lowest value."""


class MultiFactor(Section):
    """base · factor^(how many milestones are ≤ n)."""

    type: Literal["multi_factor"]
    base: Amount
    """The value before the first milestone."""
    factor: Amount
    """What each milestone multiplies the value by."""
    milestones: Annotated[list[Index], Field(max_length=10_000)]
    """The iterations at which the value changes."""


class Linear(Section):
    """base + slope · n, kept between `min` and `max`."""

    type: Literal["linear"]
    base: Amount
    """The first value."""
    slope: Real
    """What each iteration adds."""
    min: Amount = 0
    """The lowest value."""
    max: Amount | None = None
    """The highest value. Default: none."""

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class Decay(Section):
    """What the curves from `base` to `final` share."""

    base: Amount
    """The first value."""
    final: Amount = 0
    """The value from `iterations` on."""
    iterations: Count | None = None
    """The length of the curve. Default: the job's length less any warm-up."""


class Cosine(Decay):
    """final + (base - final) · (1 + cos(π n / iterations)) / 2, then `final`."""

    type: Literal["cosine"]


class Polynomial(Decay):
    """final + (base - final) · (1 - n / iterations)^power, then `final`."""

    type: Literal["polynomial"]
    power: Annotated[float, Field(gt=0, le=1000)] = 1
    """1 gives a straight line."""


class Cyclical(Section):
    """A triangle wave from `base` up to `max` and back."""

    type: Literal["cyclical"]
    base: Amount
    """The value at the start of each cycle."""
    max: Amount
    """The value at the first peak."""
    up_iterations: Count
    """The length of the rise."""
    down_iterations: Count | None = None
    """The length of the fall. Default: `up_iterations`."""
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular"
    """`triangular2` halves the wave's height each cycle; `exp_range` scales it by gamma^n."""
    gamma: Annotated[float, Field(gt=0, le=1)] = 1
    """For `exp_range`."""

    @model_validator(mode="after")
    def _is_a_wave(self) -> Self:
        if self.base > self.max:
            raise ValueError(f"base ({self.base}) is above max ({self.max})")
        if self.gamma != 1 and self.mode != "exp_range":
            raise ValueError("gamma has no effect unless mode is `exp_range`")
        return self


class WarmUp(Section):
    """From `begin` to main(0), then main(n - iterations)."""

    type: Literal["warm_up"]
    iterations: Index
    """The length of the warm-up."""
    begin: Amount = 0
    """The first value."""
    mode: Literal["linear", "constant"] = "linear"
    """`constant` stays at `begin` until the warm-up is over."""
    main: TrackerConfig
    """What follows the warm-up."""


def _shape_of(value: Any) -> str:
    return "tracker" if isinstance(value, dict | Section) else "number"


TrackerConfig = Annotated[
    Annotated[Amount, Tag("number")]
    | Annotated[
        Fixed
        | FixedPerVar
        | Factor
        | MultiFactor
        | Linear
        | Cosine
        | Polynomial
        | Cyclical
        | WarmUp
        | Python,
        Field(discriminator="type"),
        Tag("tracker"),
    ],
    Discriminator(_shape_of),
]

FixedPerVar.model_rebuild()
WarmUp.model_rebuild()
