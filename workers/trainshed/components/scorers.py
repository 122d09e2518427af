"""The built-in evaluators. Each keeps sums that add up over batches and ranks.

They need no torchmetrics, whose import loads `transformers` wherever that is installed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainshed.components import targets
from trainshed.components.readings import SKIPPED, class_rows, of_positive_class, yes_or_no_rows
from trainshed.data.base import Batch
from trainshed.task import Task
from trainshed_core.config import evaluators, losses


class Scorer:
    """By default, its figure is the mean of the values that `measure` gives."""

    keeps_rows = False
    """Whether the batches' tallies are joined along their first axis rather than added up."""
    scores: str | None = None
    """What it takes the task for: `classes` of any kind, or one such kind."""

    def __init__(self, config: Any, loss: losses.TermLoss | None, field: str) -> None:
        self.config, self.field = config, field

    def tally(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        """What one batch adds to the figure."""
        values = self.measure(predictions, batch, task).double()
        return torch.stack([values.sum(), values.new_full((), values.numel())])

    def measure(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        raise NotImplementedError

    def value(self, tally: Tensor) -> Tensor:
        return tally[0] / tally[1]


class _OfClasses(Scorer):
    scores = "classes"

    def __init__(self, config: evaluators.OfClasses, loss: losses.TermLoss | None, field: str):
        super().__init__(config, loss, field)
        self._threshold = getattr(config, "threshold", 0.5)
        self._overrides: dict[str, Any] = {}
        if config.ignore_index is not None:
            self._overrides["ignore_index"] = config.ignore_index
        if not config.from_logits:
            self._overrides["outputs"] = "probabilities"

    def tally(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        own = replace(task, **self._overrides) if self._overrides else task
        return self._tally(targets.widened(predictions), batch, own)

    def _tally(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        return super().tally(predictions, batch, task)

    def _hits(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        """For each yes or no, whether the threshold decides it rightly."""
        if self._threshold == 0.5:
            task = task.with_any_positive()
        if task.kind == "multilabel":  # Every label counts alike, on whichever axis.
            task = replace(task, class_axis=-1)
        chances, truth = of_positive_class(predictions, batch, task, self.field)
        return ((chances > self._threshold) == truth)[truth != SKIPPED]


class _Accuracy(_OfClasses):
    def measure(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        if task.kind != "multiclass":
            return self._hits(predictions, batch, task)
        scores, labels = class_rows(predictions, batch, task, self.field)
        return scores.argmax(1) == labels


class _BinaryAccuracy(_OfClasses):
    scores = "multilabel"

    def measure(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        return self._hits(predictions, batch, task)


class _TopKAccuracy(_OfClasses):
    scores = "multiclass"

    def measure(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        scores, labels = class_rows(predictions, batch, task, self.field)
        best = scores.topk(min(self.config.k, scores.shape[1]), dim=1).indices
        return (best == labels[:, None]).any(1)


class _Perplexity(_OfClasses):
    scores = "multiclass"

    def measure(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        scores, labels = class_rows(predictions, batch, task, self.field)
        logits = task.class_logits(scores, self.field)
        return functional.cross_entropy(logits, labels, reduction="none")

    def value(self, tally: Tensor) -> Tensor:
        return super().value(tally).exp()


class _F1(_OfClasses):
    """A class that is neither in the labels nor ever predicted has no F1, and is left out."""

    def _tally(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        """For each class, how often it is rightly predicted, predicted, and the label."""
        is_binary = self.config.average == "binary"
        if task.kind == "multiclass" and not is_binary:
            scores, labels = class_rows(predictions, batch, task, self.field)
            chosen = scores.argmax(1)
            counted = labels[chosen == labels], chosen, labels
            return torch.stack([each.bincount(minlength=scores.shape[1]) for each in counted])
        chances, truth = of_positive_class(predictions, batch, task, self.field)
        chosen, actual = (chances > self._threshold) & (truth != SKIPPED), truth == 1
        counts = torch.stack([chosen & actual, chosen, actual]).sum(1)
        return counts.sum(1, keepdim=True) if is_binary else counts

    def value(self, tally: Tensor) -> Tensor:
        if self.config.average == "micro":
            tally = tally.sum(1, keepdim=True)
        right, chosen, actual = tally[:, tally.sum(0) > 0].double()
        weights = actual if self.config.average == "weighted" else torch.ones_like(actual)
        scores: Tensor = 2 * right / (chosen + actual)
        return (scores * weights).sum() / weights.sum().clamp(min=1)


class _Auroc(_OfClasses):
    """A class that no row has, or that every row has, has no curve, and is left out."""

    keeps_rows = True

    def _tally(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        """As (n, classes, 2): what ranks the rows for each class, and whether they have it."""
        # In fp32, confident predictions would round to ties.
        predictions = predictions.double()
        if task.kind != "multiclass":  # A sigmoid would not change the order.
            return torch.stack(yes_or_no_rows(predictions, batch, task, self.field), dim=2)
        scores, labels = class_rows(predictions, batch, task, self.field)
        if task.scale(self.field) == "logits":
            scores = scores.log_softmax(1)
        return torch.stack([scores, functional.one_hot(labels, scores.shape[1])], dim=2)

    def value(self, tally: Tensor) -> Tensor:
        areas, weights = [], []
        for scores, truth in tally.permute(1, 2, 0):
            yes, no = scores[truth == 1], scores[truth == 0].sort().values
            if len(yes) and len(no):
                # The share of pairs in which the yes ranks above the no. A tie counts half.
                below = torch.searchsorted(no, yes) + torch.searchsorted(no, yes, right=True)
                area = below.sum().item() / (2 * len(yes) * len(no))
                areas.append(math.nan if scores.isnan().any() else area)
                weights.append(len(yes) if self.config.average == "weighted" else 1)
        total = tally.new_tensor(areas) @ tally.new_tensor(weights)
        return total / sum(weights)


class _OfNumbers(Scorer):
    def __init__(self, config: evaluators.Named, loss: losses.TermLoss | None, field: str):
        super().__init__(config, loss, field)
        levels = loss.quantile if isinstance(loss, losses.Quantile) else None
        self._levels = levels if isinstance(levels, list) and len(levels) > 1 else None

    def _pair(self, predictions: Tensor, batch: Batch, task: Task) -> Sequence[Tensor]:
        """Both as (n, outputs). Of several quantiles, the one nearest the median counts."""
        predictions = predictions.double()
        target = task.output_targets(task.labels(batch, self.field))
        if levels := self._levels:
            quantiles, _ = targets.quantile_rows(predictions, target, len(levels), self.field)
            middle = levels.index(min(levels, key=lambda level: abs(level - 0.5)))
            predictions = quantiles[:, middle].reshape(target.shape)
        target = targets.shaped_like(predictions, target, self.field)
        width = target.shape[-1] if target.ndim == 2 else 1
        return predictions.reshape(-1, width), target.reshape(-1, width)


class _Mae(_OfNumbers):
    def measure(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        predictions, target = self._pair(predictions, batch, task)
        return (predictions - target).abs()


class _Rmse(_Mae):
    def measure(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        return super().measure(predictions, batch, task).square()

    def value(self, tally: Tensor) -> Tensor:
        return super().value(tally).sqrt()


class _R2(_OfNumbers):
    keeps_rows = True

    def tally(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        """One row for the batch. Sums of squares about 0 would cancel for large targets."""
        predictions, target = self._pair(predictions, batch, task)
        variance, mean = torch.var_mean(target, 0, correction=0)
        error = (predictions - target).square().mean(0)
        return torch.stack([torch.full_like(mean, len(target)), mean, variance, error])[None]

    def value(self, tally: Tensor) -> Tensor:
        rows, means, variances, errors = tally.unbind(1)
        if rows[:, 0].sum() < 2:
            return torch.tensor(math.nan)
        offsets = means - means[0]
        offsets -= (rows * offsets).sum(0) / rows.sum(0)
        spread, error = (rows * (variances + offsets.square())).sum(0), (rows * errors).sum(0)
        # As in scikit-learn, a constant target scores 1 if it is met exactly, and otherwise 0.
        return torch.where(spread == 0, (error == 0).double(), 1 - error / spread).mean()


class _Coverage(_OfNumbers):
    def measure(self, predictions: Tensor, batch: Batch, task: Task) -> Tensor:
        if not (levels := self._levels):
            predictions, target = self._pair(predictions, batch, task)
            return target < predictions
        quantiles, target = targets.quantile_rows(
            predictions.double(), task.labels(batch, self.field), len(levels), self.field
        )
        low, high = (quantiles[:, levels.index(pick(levels)), None] for pick in (min, max))
        return (low <= target) & (target <= high)


SCORERS: dict[str, type[Scorer]] = {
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
