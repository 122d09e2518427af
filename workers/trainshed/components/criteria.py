"""The built-in losses of an output against a target. Each gives a sum and its denominator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainshed.components import targets
from trainshed.components.base import Scalar, Term
from trainshed.components.outputs import predictions_of
from trainshed.data.base import Batch
from trainshed.task import Task
from trainshed_core.config import losses
from trainshed_core.errors import JobError


def _scalar(value: Tensor) -> Scalar:
    """A plain number where reading it costs no wait."""
    return value.item() if value.is_cpu else value


def counted_labels(labels: Tensor, masked: int, class_weights: Tensor | None) -> Scalar:
    """What torch's losses for classes divide by."""
    counted = labels != masked
    if class_weights is None:
        return _scalar(counted.sum())
    return _scalar((class_weights[labels * counted] * counted).sum())


class Criterion:
    """A loss that is not composite. Its denominator is the rows, unless it says otherwise."""

    def __init__(self, field: str) -> None:
        self.field = field
        self.module: nn.Module | None = None
        self._fresh = True

    def terms(self, output: Any, batch: Batch, task: Task) -> dict[str, Term]:
        raise NotImplementedError

    def weight(self, batch: Batch, task: Task) -> Scalar:
        """The denominator, from the batch alone."""
        return batch.rows

    def _may_read(self, target: Tensor) -> bool:
        """Whether to check a target's values. On a GPU that waits, so it is done only once."""
        fresh, self._fresh = self._fresh, False
        return fresh or target.is_cpu


class CrossEntropy(Criterion):
    def __init__(self, config: losses.CrossEntropy, field: str, device: torch.device) -> None:
        super().__init__(field)
        self._smoothing = config.label_smoothing
        weights = config.class_weights
        self._weights = None if weights is None else torch.tensor(weights, device=device)

    def terms(self, output: Any, batch: Batch, task: Task) -> dict[str, Term]:
        field = self.field
        values = targets.widened(predictions_of(output, batch))
        rows, labels = targets.class_rows(
            values, task.labels(batch, field), task.axis(field), field
        )
        logits = task.class_logits(rows, field)
        if self._fresh:
            self._check(logits, labels, task)
        try:
            total = functional.cross_entropy(
                logits,
                labels,
                self._weights,
                ignore_index=task.ignore_index if labels.ndim == 1 else targets.MASKED,
                reduction="sum",
                label_smoothing=self._smoothing,
            )
        except IndexError:
            self._check(logits, labels, task)
            raise
        if labels.ndim > 1:  # With soft labels torch divides by their count, whatever the weights.
            return {"loss": Term(total, len(labels))}
        return {"loss": Term(total, counted_labels(labels, task.ignore_index, self._weights))}

    def weight(self, batch: Batch, task: Task) -> Scalar:
        labels = task.labels(batch, self.field)
        if labels.is_floating_point() and labels.ndim > 1 and labels.shape[-1] > 1:
            return labels.numel() // labels.shape[task.axis(self.field)]
        labels = labels.long()
        if self._weights is not None and self._may_read(labels):
            targets.check_labels(labels, len(self._weights), task.ignore_index, self.field)
        return counted_labels(labels, task.ignore_index, self._weights)

    def _check(self, logits: Tensor, labels: Tensor, task: Task) -> None:
        width = logits.shape[1]
        if width == 1:
            raise JobError(
                f"{self.field}: the model gives one logit, and `cross_entropy` needs one for each "
                "of two or more classes; for a yes-or-no target use `bce_with_logits`"
            )
        if self._weights is not None:
            if len(self._weights) != width:
                raise JobError(
                    f"{self.field}.class_weights: there are {len(self._weights)} weights and the "
                    f"model has {width} outputs; give one weight for each class"
                )
            self._weights = self._weights.to(logits.dtype)
        if labels.ndim == 1:
            targets.check_labels(labels, width, task.ignore_index, self.field)
            # The data's last class may first turn up in a much later batch.
            last = torch.tensor([max(len(task.classes or ()) - 1, 0)])
            targets.check_labels(last, width, task.ignore_index, self.field)
        self._fresh = False


class Elementwise(Criterion):
    """The mean of a function of each output and its own target."""

    def terms(self, output: Any, batch: Batch, task: Task) -> dict[str, Term]:
        predictions = targets.widened(predictions_of(output, batch))
        total, count = self._sum(predictions, task.labels(batch, self.field), task)
        rows = batch.rows
        return {"loss": Term(total if count in (0, rows) else total * (rows / count), rows)}

    def _sum(self, predictions: Tensor, target: Tensor, task: Task) -> tuple[Tensor, int]:
        """The sum, and over how many numbers."""
        target = targets.shaped_like(predictions, task.output_targets(target), self.field)
        self._check(target)
        return self._summed(predictions, target, task), target.numel()

    def _summed(self, predictions: Tensor, target: Tensor, task: Task) -> Tensor:
        raise NotImplementedError

    def _check(self, target: Tensor) -> None:
        """Refuse values that the loss is not defined for."""


class Distance(Elementwise):
    def __init__(self, field: str, function: Callable[..., Tensor]) -> None:
        super().__init__(field)
        self._function = function

    def _summed(self, predictions: Tensor, target: Tensor, task: Task) -> Tensor:
        return self._function(predictions, target, reduction="sum")


class BceWithLogits(Elementwise):
    def __init__(self, config: losses.BceWithLogits, field: str, device: torch.device) -> None:
        super().__init__(field)
        given = config.pos_weight
        self._pos_weight = None if given is None else torch.tensor(given, device=device).reshape(-1)
        self._weights = 1 if self._pos_weight is None else len(self._pos_weight)

    def _summed(self, predictions: Tensor, target: Tensor, task: Task) -> Tensor:
        weight, field = self._pos_weight, self.field
        # A fork may name another positive class than the one that the output stands for.
        flips = weight is not None and task.positive(f"{field}.pos_weight") != task.output_class
        if flips:
            target = 1 - target
        if task.scale(field) in ("logits", "numbers"):
            return functional.binary_cross_entropy_with_logits(
                -predictions if flips else predictions, target, pos_weight=weight, reduction="sum"
            )
        chances = task.probabilities(predictions, field)
        if flips:
            chances = 1 - chances
        with torch.autocast(chances.device.type, enabled=False):  # CUDA's autocast refuses it.
            if_yes, if_no = (
                functional.binary_cross_entropy(
                    chances, torch.full_like(target, answer), reduction="none"
                )
                for answer in (1, 0)
            )
        return (
            target * (if_yes if weight is None else weight * if_yes) + (1 - target) * if_no
        ).sum()

    def _check(self, target: Tensor) -> None:
        width = target.shape[-1] if target.ndim > 1 else 1
        if self._weights not in (1, width):
            raise JobError(
                f"{self.field}.pos_weight: there are {self._weights} weights and the model has "
                f"{width} outputs; give one weight, or one for each output"
            )
        if self._may_read(target) and (wrong := target[(target < 0) | (target > 1)]).numel():
            raise JobError(
                f"{self.field}: the target {wrong[0].item():g} is out of range for "
                "`bce_with_logits`, which takes 0 to 1; for more classes use `cross_entropy`"
            )


class Hinge(Elementwise):
    def __init__(self, config: losses.Hinge, field: str) -> None:
        super().__init__(field)
        self._margin = config.margin

    def _sum(self, predictions: Tensor, target: Tensor, task: Task) -> tuple[Tensor, int]:
        if targets.fits(predictions, target):
            return super()._sum(predictions, target, task)
        scores, labels = targets.class_rows(predictions, target, task.axis(self.field), self.field)
        if self._may_read(labels):
            targets.check_labels(labels, scores.shape[1], None, self.field)
        total = functional.multi_margin_loss(scores, labels, margin=self._margin, reduction="sum")
        return total, len(labels)

    def _summed(self, predictions: Tensor, target: Tensor, task: Task) -> Tensor:
        return (self._margin - torch.where(target > 0, predictions, -predictions)).relu().sum()

    def _check(self, target: Tensor) -> None:
        if self._may_read(target) and (wrong := target[target != target.sign()]).numel():
            raise JobError(
                f"{self.field}: the label {wrong[0].item():g} is out of range for `hinge` with "
                "one output, which takes -1 (or 0) and 1; give the model an output for each class"
            )


class Quantile(Elementwise):
    def __init__(self, config: losses.Quantile, field: str, device: torch.device) -> None:
        super().__init__(field)
        self._levels = torch.tensor(config.quantile, device=device).reshape(-1)

    def _sum(self, predictions: Tensor, target: Tensor, task: Task) -> tuple[Tensor, int]:
        levels = len(self._levels)
        if levels == 1:
            return super()._sum(predictions, target, task)
        predictions, target = targets.quantile_rows(predictions, target, levels, self.field)
        return self._summed(predictions, target, task), predictions.numel()

    def _summed(self, predictions: Tensor, target: Tensor, task: Task) -> Tensor:
        error = target - predictions
        return torch.maximum(self._levels * error, (self._levels - 1) * error).sum()
