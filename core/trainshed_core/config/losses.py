"""Losses. Their arguments and defaults are those of `torch.nn.functional`."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from trainshed_core.config.base import (
    ONE_LINE,
    Amount,
    Fraction,
    Glob,
    Positive,
    Python,
    Real,
    Section,
)

SeriesName = Annotated[str, Field(min_length=1, max_length=100, pattern=ONE_LINE)]
IgnoreIndex = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Weights = Annotated[list[Amount], Field(min_length=1, max_length=1_000_000)]
Level = Annotated[float, Field(gt=0, lt=1)]
Part = Annotated[int, Field(ge=0, le=10_000)] | SeriesName


class CrossEntropy(Section):
    """Logits against class indices or soft labels."""

    type: Literal["cross_entropy"]
    class_weights: Weights | None = Field(
        None, validation_alias=AliasChoices("class_weights", "weight")
    )
    """One weight for each class."""
    label_smoothing: Fraction = 0
    """The share of each label that is spread over all classes."""
    ignore_index: IgnoreIndex = -100
    """Labels with this value do not count."""

    @model_validator(mode="after")
    def _some_class_counts(self) -> Self:
        if self.class_weights is not None and not any(self.class_weights):
            raise ValueError("class_weights are all 0, so nothing would be learnt")
        return self


class BceWithLogits(Section):
    """Binary cross-entropy of each logit against a target from 0 to 1."""

    type: Literal["bce_with_logits"]
    pos_weight: Amount | Weights | None = None
    """The weight of the positive class, or of a yes: one number, or one for each output."""


class Mse(Section):
    """The mean squared error."""

    type: Literal["mse"]


class L1(Section):
    """The mean absolute error."""

    type: Literal["l1"]


class Huber(Section):
    """Half the squared error up to `delta`, and linear beyond."""

    type: Literal["huber"]
    delta: Positive = 1
    """The error at which the loss turns linear."""


class Hinge(Section):
    """max(0, margin - y · output) for labels -1 (or 0) and 1; `multi_margin_loss` for classes."""

    type: Literal["hinge"]
    margin: Amount = 1
    """How far on the right side an output must be to cost nothing."""


class Quantile(Section):
    """The pinball loss, which makes the output a quantile of the target."""

    type: Literal["quantile"]
    quantile: Level | Annotated[list[Level], Field(min_length=1, max_length=1000)] = Field(
        0.5, validation_alias=AliasChoices("quantile", "quantiles")
    )
    """One level, or one for each output of a model that predicts several for one target."""


class ModelLoss(Section):
    """The model returns its loss or named losses, and may return `loss_weight`."""

    type: Literal["model"]


class Penalty(Section):
    """The sum of the weights' absolute values (`l1_penalty`) or squares (`l2_penalty`)."""

    type: Literal["l1_penalty", "l2_penalty"]
    match: Glob | None = None
    """A parameter name or glob. Default: all weight matrices that are trained."""


SingleLoss = CrossEntropy | BceWithLogits | Mse | L1 | Huber | Hinge | Quantile | ModelLoss | Python
TermLoss = Annotated[SingleLoss | Penalty, Field(discriminator="type")]


class CompositeTerm(Section):
    """One term of a composite loss."""

    name: SeriesName
    """The series that the term's own value is logged as, before `weight`."""
    weight: Real = 1
    """What the term is multiplied by in the total."""
    loss: TermLoss
    """Any loss but `composite`, or a penalty."""
    output: Part | None = None
    """The index or key of the part of the model's output to use. Default: all of it."""
    target: Part | None = None
    """The index or key of the part of the target to use, or a key of a mapping batch."""


class Composite(Section):
    """A weighted sum of named terms. Each is a series of its own, and `loss` is the total."""

    type: Literal["composite"]
    terms: Annotated[list[CompositeTerm], Field(min_length=1, max_length=100)]
    """At least one that is not a penalty."""

    @model_validator(mode="after")
    def _terms_make_a_loss(self) -> Self:
        names = [term.name for term in self.terms]
        for name in names:
            if name in ("loss", "epoch_loss", "learning_rate"):
                raise ValueError(f'every job logs "{name}"; give the term another name')
            if names.count(name) > 1:
                raise ValueError(f'two terms are named "{name}"; rename one of them')
        if all(isinstance(term.loss, Penalty) for term in self.terms):
            raise ValueError("all terms are penalties; add one that looks at the data")
        return self


LossConfig = Annotated[SingleLoss | Composite, Field(discriminator="type")]


def main_loss(loss: LossConfig | None) -> TermLoss | None:
    """The loss that says what the targets are: itself, or its first term that is no penalty."""
    if isinstance(loss, Composite):
        return next(term.loss for term in loss.terms if not isinstance(term.loss, Penalty))
    return loss
