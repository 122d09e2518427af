"""Evaluators: figures computed over all the validation data."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field

from trainshed_core.config.base import Fraction, Python, Section
from trainshed_core.config.losses import IgnoreIndex, SeriesName


class Named(Section):
    """What every evaluator takes."""

    higher_is_better: ClassVar[bool] = True

    type: str
    name: SeriesName | None = None
    """The series that it is logged as. Default: its `type`; for `python`, the callable's name."""

    @property
    def series(self) -> str:
        return self.name or self.type


class OfClasses(Named):
    """What evaluators of class labels share."""

    ignore_index: IgnoreIndex | None = None
    """Labels with this value do not count. Default: the task's."""
    from_logits: bool = True
    """False takes the model's outputs as probabilities, whatever the task says."""


class Accuracy(OfClasses):
    """The share of labels that have the highest logit."""

    type: Literal["accuracy"]


class TopKAccuracy(OfClasses):
    """The share of labels that are among the `k` highest logits."""

    type: Literal["top_k_accuracy"]
    k: Annotated[int, Field(ge=1, le=1_000_000)] = Field(
        5, validation_alias=AliasChoices("k", "top_k")
    )
    """How many logits count."""


class BinaryAccuracy(OfClasses):
    """The share of yes-or-no targets that the logits get right."""

    type: Literal["binary_accuracy"]
    threshold: Fraction = 0.5
    """The probability above which a logit means yes."""


class F1(OfClasses):
    """The harmonic mean of precision and recall."""

    type: Literal["f1"]
    average: Literal["macro", "micro", "weighted", "binary"] = "macro"
    """How classes are averaged. `binary`, and a model with one output, score the positive class."""
    threshold: Fraction = 0.5
    """For yes-or-no targets, the probability above which a logit means yes."""


class Auroc(OfClasses):
    """The area under the ROC curve; with many classes, of each against the rest."""

    type: Literal["auroc"]
    average: Literal["macro", "weighted"] = "macro"
    """How classes are averaged."""


class Perplexity(OfClasses):
    """e to the mean cross-entropy of the labels."""

    higher_is_better: ClassVar[bool] = False

    type: Literal["perplexity"]


class Mae(Named):
    """The mean absolute error."""

    higher_is_better: ClassVar[bool] = False

    type: Literal["mae"]


class Rmse(Named):
    """The root of the mean squared error."""

    higher_is_better: ClassVar[bool] = False

    type: Literal["rmse"]


class R2(Named):
    """The share of the targets' variance that the outputs explain, averaged over outputs."""

    type: Literal["r2"]


class Coverage(Named):
    """The share of targets below the output; with several quantiles, between the outer two."""

    type: Literal["coverage"]


class PythonEvaluator(Python, Named):
    """A torchmetrics `Metric` from your own code."""

    @property
    def series(self) -> str:
        return self.name or self.factory.replace(":", ".").rpartition(".")[2]


EvaluatorConfig = Annotated[
    Accuracy
    | TopKAccuracy
    | BinaryAccuracy
    | F1
    | Auroc
    | Mae
    | Rmse
    | R2
    | Coverage
    | Perplexity
    | PythonEvaluator,
    Field(discriminator="type"),
]
