"""What each built-in evaluator takes from a batch, and the metric that it feeds."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainshed.components import targets
from trainshed.components.metrics import Metric, torchmetrics
from trainshed.components.outputs import is_causal, predictions_of
from trainshed.data.base import Batch
from trainshed_core.config import evaluators, losses
from trainshed_core.errors import JobError

_SKIPPED = -1
"""The label that the classification metrics are told to leave out."""


class Task(IntEnum):
    BINARY = 0
    MULTICLASS = 1
    MULTILABEL = 2
    NUMBERS = 3


class Problem(NamedTuple):
    """What sizes a metric. It travels with the state, since a rank with no rows cannot tell."""

    task: Task
    size: int


Reading = tuple[Problem, tuple[Any, ...]]
"""The kind of problem, and the arguments of the metric's `update`."""


class Scorer:
    """By default, its figure is the mean of the values that `read` gives."""

    def __init__(self, field: str) -> None:
        self.field = field

    def read(self, output: Any, batch: Batch) -> Reading:
        raise NotImplementedError

    def metric(self, problem: Problem) -> Metric:
        # A NaN must show rather than be skipped, and fp32 stops counting at 16 million.
        return torchmetrics.MeanMetric(nan_strategy="disable").set_dtype(torch.float64)

    def value(self, metric: Metric) -> Any:
        return metric.compute()


class _OfClasses(Scorer):
    def __init__(self, config: evaluators.OfClasses, loss: losses.TermLoss | None, field: str):
        super().__init__(field)
        of_loss = loss.ignore_index if isinstance(loss, losses.CrossEntropy) else targets.MASKED
        self._masked = of_loss if config.ignore_index is None else config.ignore_index
        self._many_labels = isinstance(loss, losses.BceWithLogits | losses.Hinge)
        self._from_logits = config.from_logits
        self._threshold = getattr(config, "threshold", 0.5)

    def _rows(self, output: Any, batch: Batch) -> tuple[Problem, Tensor, Tensor]:
        """Logits and class indices of what counts; in a multilabel problem, with some skipped."""
        logits = targets.widened(predictions_of(output))
        labels = targets.labels_of(batch, self.field, is_causal(output), self._masked)
        width = logits.shape[-1] if logits.ndim > 1 else 1
        if width == 1 or (self._many_labels and targets.fits(logits, labels)):
            labels = targets.shaped_like(logits, labels, self.field).reshape(-1, width)
            counted = labels != self._masked
            if (wrong := labels[counted & (labels != -1) & ((labels < 0) | (labels > 1))]).numel():
                raise JobError(
                    f"{self.field}: the target {wrong[0].item():g} is not a yes or a no; give the "
                    "model an output for each class, or for numbers use `mae`, `rmse` or `r2`"
                )
            yes = torch.where(counted, (labels > 0.5).long(), _SKIPPED)
            task = Task.BINARY if width == 1 else Task.MULTILABEL
            return Problem(task, width), logits.reshape(-1, width), yes

        logits, labels = targets.class_rows(logits, labels, self.field)
        if labels.ndim > 1:
            labels = labels.argmax(1)
        elif not (counted := labels != self._masked).all():
            logits, labels = logits[counted], labels[counted]
        targets.check_labels(labels, logits.shape[1], None, self.field)
        return Problem(Task.MULTICLASS, logits.shape[1]), logits, labels

    def _probabilities(self, problem: Problem, logits: Tensor) -> Tensor:
        # Left to itself, torchmetrics guesses for each batch whether it was given logits.
        if not self._from_logits:
            return logits.clamp(0, 1)
        return logits.softmax(1) if problem.task is Task.MULTICLASS else logits.sigmoid()

    def _decisions(self, problem: Problem, logits: Tensor) -> Tensor:
        """The decisions at the threshold, in the shape of the labels."""
        chances = self._probabilities(problem, logits)
        if problem.task is Task.MULTICLASS:
            if problem.size != 2:
                raise JobError(
                    f"{self.field}: it scores yes-or-no targets, and the model has "
                    f"{problem.size} classes; use `accuracy`, or `f1` with `average: macro`"
                )
            chances = chances[:, 1]
        return (chances > self._threshold).long()

    def _hits(self, problem: Problem, logits: Tensor, labels: Tensor) -> Tensor:
        return (self._decisions(problem, logits) == labels)[labels != _SKIPPED].double()

    def _options(self, problem: Problem) -> dict[str, Any]:
        return {
            "task": problem.task.name.lower(),
            "num_classes": problem.size,
            "num_labels": problem.size,
            "ignore_index": None if problem.task is Task.MULTICLASS else _SKIPPED,
            "validate_args": False,
        }


class _Accuracy(_OfClasses):
    def read(self, output: Any, batch: Batch) -> Reading:
        problem, logits, labels = self._rows(output, batch)
        if problem.task is Task.MULTICLASS:
            return problem, ((logits.argmax(1) == labels).double(),)
        return problem, (self._hits(problem, logits, labels),)


class _BinaryAccuracy(_OfClasses):
    def __init__(self, config: evaluators.BinaryAccuracy, loss: losses.TermLoss | None, field: str):
        super().__init__(config, loss, field)
        self._many_labels = not isinstance(loss, losses.CrossEntropy)

    def read(self, output: Any, batch: Batch) -> Reading:
        problem, logits, labels = self._rows(output, batch)
        return problem, (self._hits(problem, logits, labels),)


class _OfManyClasses(_OfClasses):
    def _rows(self, output: Any, batch: Batch) -> tuple[Problem, Tensor, Tensor]:
        problem, logits, labels = super()._rows(output, batch)
        if problem.task is not Task.MULTICLASS:
            raise JobError(
                f"{self.field}: it needs a logit for each class and one class for each label; "
                "for yes-or-no targets use `binary_accuracy`"
            )
        return problem, logits, labels


class _TopKAccuracy(_OfManyClasses):
    def __init__(self, config: evaluators.TopKAccuracy, loss: losses.TermLoss | None, field: str):
        super().__init__(config, loss, field)
        self._k = config.k

    def read(self, output: Any, batch: Batch) -> Reading:
        problem, logits, labels = self._rows(output, batch)
        best = logits.topk(min(self._k, problem.size), dim=1).indices
        return problem, ((best == labels[:, None]).any(1).double(),)


class _Perplexity(_OfManyClasses):
    """Not torchmetrics' own, whose softmax underflows to an infinite result on one bad token."""

    def read(self, output: Any, batch: Batch) -> Reading:
        problem, logits, labels = self._rows(output, batch)
        logits = logits if self._from_logits else logits.log()
        return problem, (functional.cross_entropy(logits, labels, reduction="none").double(),)

    def value(self, metric: Metric) -> Any:
        return metric.compute().exp()


class _F1(_OfClasses):
    def __init__(self, config: evaluators.F1, loss: losses.TermLoss | None, field: str):
        super().__init__(config, loss, field)
        self._binary = config.average == "binary"
        self._average = config.average

    def read(self, output: Any, batch: Batch) -> Reading:
        problem, logits, labels = self._rows(output, batch)
        if problem.task is Task.MULTICLASS and not self._binary:
            return problem, (logits.argmax(1), labels)
        pair = self._decisions(problem, logits), labels
        return Problem(Task.BINARY, 1) if self._binary else problem, pair

    def metric(self, problem: Problem) -> Metric:
        average = None if self._average == "binary" else self._average
        return torchmetrics.F1Score(average=average, **self._options(problem))


class _Auroc(_OfClasses):
    def __init__(self, config: evaluators.Auroc, loss: losses.TermLoss | None, field: str):
        super().__init__(config, loss, field)
        self._average = config.average

    def read(self, output: Any, batch: Batch) -> Reading:
        problem, logits, labels = self._rows(output, batch)
        # In fp32, confident predictions would round to ties.
        return problem, (self._probabilities(problem, logits.double()), labels)

    def metric(self, problem: Problem) -> Metric:
        return torchmetrics.AUROC(average=self._average, **self._options(problem))


class _OfNumbers(Scorer):
    def __init__(self, config: evaluators.Named, loss: losses.TermLoss | None, field: str):
        super().__init__(field)
        levels = loss.quantile if isinstance(loss, losses.Quantile) else None
        self._levels = levels if isinstance(levels, list) and len(levels) > 1 else None

    def read(self, output: Any, batch: Batch) -> Reading:
        """Both as (n, outputs). Of several quantiles, the one nearest the median counts."""
        predictions = predictions_of(output).double()
        target = targets.target_of(batch, self.field)
        if levels := self._levels:
            quantiles, _ = targets.quantile_rows(predictions, target, len(levels), self.field)
            middle = levels.index(min(levels, key=lambda level: abs(level - 0.5)))
            predictions = quantiles[:, middle].reshape(target.shape)
        target = targets.shaped_like(predictions, target, self.field)
        width = target.shape[-1] if target.ndim == 2 else 1
        pair = tuple(each.reshape(-1, width).contiguous() for each in (predictions, target))
        return Problem(Task.NUMBERS, width), pair


class _Mae(_OfNumbers):
    def metric(self, problem: Problem) -> Metric:
        return torchmetrics.MeanAbsoluteError().set_dtype(torch.float64)


class _Rmse(_OfNumbers):
    def metric(self, problem: Problem) -> Metric:
        return torchmetrics.MeanSquaredError(squared=False).set_dtype(torch.float64)


class _R2(_OfNumbers):
    def metric(self, problem: Problem) -> Metric:
        return torchmetrics.R2Score().set_dtype(torch.float64)

    def value(self, metric: Metric) -> Any:
        rows: Any = metric.total
        return metric.compute() if rows > 1 else math.nan


class _Coverage(_OfNumbers):
    def read(self, output: Any, batch: Batch) -> Reading:
        if not (levels := self._levels):
            problem, (predictions, target) = super().read(output, batch)
            return problem, ((target < predictions).double(),)
        quantiles, target = targets.quantile_rows(
            predictions_of(output).double(),
            targets.target_of(batch, self.field),
            len(levels),
            self.field,
        )
        low, high = (quantiles[:, levels.index(pick(levels)), None] for pick in (min, max))
        return Problem(Task.NUMBERS, 1), (((low <= target) & (target <= high)).double(),)


_SCORERS: dict[str, Any] = {
    "accuracy": _Accuracy,
    "top_k_accuracy": _TopKAccuracy,
    "binary_accuracy": _BinaryAccuracy,
    "f1": _F1,
    "auroc": _Auroc,
    "perplexity": _Perplexity,
    "mae": _Mae,
    "rmse": _Rmse,
    "r2": _R2,
    "coverage": _Coverage,
}


def build_scorer(config: evaluators.Named, loss: losses.LossConfig | None, field: str) -> Scorer:
    """The loss says what the outputs mean, and which labels are ignored."""
    scorer: Scorer = _SCORERS[config.type](config, losses.main_loss(loss), field)
    return scorer
