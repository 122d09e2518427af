"""Initializers. Their arguments and defaults are those of `torch.nn.init`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, Discriminator, Field, Tag, model_validator

from trainshed_core.config.base import Amount, Glob, Positive, Python, Real, Section


class Rule(Section):
    """What every initializer takes."""

    match: Glob | None = Field(None, validation_alias=AliasChoices("match", "pattern"))
    """A parameter name or glob. An exact name wins, then the longest glob.

    Default: all weight matrices that no other rule matches; for `python`, all such parameters.
    """


class Zeros(Rule):
    """All 0."""

    type: Literal["zeros"]


class Ones(Rule):
    """All 1."""

    type: Literal["ones"]


class Constant(Rule):
    """All the same number."""

    type: Literal["constant"]
    value: Real = Field(validation_alias=AliasChoices("value", "val"))
    """The number."""


class Uniform(Rule):
    """Uniform between `a` and `b`."""

    type: Literal["uniform"]
    a: Real = Field(0, validation_alias=AliasChoices("a", "low"))
    """The lower bound."""
    b: Real = Field(1, validation_alias=AliasChoices("b", "high"))
    """The upper bound."""

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.a > self.b:
            raise ValueError(f"a ({self.a}) is above b ({self.b})")
        return self


class Normal(Rule):
    """Normally distributed."""

    type: Literal["normal"]
    mean: Real = 0
    """The mean."""
    std: Amount = 1
    """The standard deviation."""


class TruncatedNormal(Rule):
    """Normally distributed, and between `a` and `b`."""

    type: Literal["truncated_normal"]
    mean: Real = 0
    """The mean before truncation."""
    std: Positive = 1
    """The standard deviation before truncation."""
    a: Real = -2
    """The lower bound, as a value and not in standard deviations."""
    b: Real = 2
    """The upper bound."""

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.a >= self.b:
            raise ValueError(f"a ({self.a}) must be below b ({self.b})")
        return self


class Xavier(Rule):
    """Glorot's: a variance of gain² · 2 / (fan_in + fan_out)."""

    type: Literal["xavier"]
    distribution: Literal["uniform", "normal"] = "uniform"
    """What to draw from."""
    gain: Amount = 1
    """Scales the values."""


class Kaiming(Rule):
    """He's: a variance of gain² / fan, with the gain that suits `nonlinearity`."""

    type: Literal["kaiming"]
    distribution: Literal["uniform", "normal"] = "uniform"
    """What to draw from."""
    a: Real = 0
    """The negative slope of `leaky_relu`."""
    mode: Literal["fan_in", "fan_out"] = "fan_in"
    """`fan_in` keeps the variance of the forward pass, `fan_out` that of the backward pass."""
    nonlinearity: Literal["leaky_relu", "relu", "linear", "sigmoid", "tanh", "selu"] = "leaky_relu"
    """The activation that follows."""


class Orthogonal(Rule):
    """A random orthogonal matrix."""

    type: Literal["orthogonal"]
    gain: Amount = 1
    """Scales the values."""


class PythonInitializer(Python, Rule):
    """Your own code's function `(name, tensor) -> None`, which fills the tensor in place."""


Initializer = Annotated[
    Zeros
    | Ones
    | Constant
    | Uniform
    | Normal
    | TruncatedNormal
    | Xavier
    | Kaiming
    | Orthogonal
    | PythonInitializer,
    Field(discriminator="type"),
]


def _match_differently(rules: list[Initializer]) -> list[Initializer]:
    matches = [rule.match for rule in rules]
    for match in matches:
        if matches.count(match) > 1:
            which = "have no `match`" if match is None else f'match "{match}"'
            raise ValueError(f"two rules {which}; keep one of them")
    return rules


def _shape_of(value: Any) -> str:
    return "rules" if isinstance(value, list) else "single"


InitializerConfig = Annotated[
    Annotated[Initializer, Tag("single")]
    | Annotated[
        list[Initializer], Field(max_length=1000), AfterValidator(_match_differently), Tag("rules")
    ],
    Discriminator(_shape_of),
]
