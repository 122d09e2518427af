"""The built-in losses of an output against a target. Each gives a sum and its denominator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainshed.components import targets
from trainshed.components.base import Scalar, Term
from trainshed.components.outputs import is_causal, predictions_of
from trainshed.data.base import Batch
from trainshed_core.config import losses
from trainshed_core.errors import JobError


def scalar(value: Tensor) -> Scalar:
    """A plain number where reading it costs no wait."""
    return value.item() if value.is_cpu else value


def counted_labels(labels: Tensor, masked: int, class_weights: Tensor | None) -> Scalar:
    """What torch's losses for classes divide by."""
    counted = labels != masked
    if class_weights is None:
        return scalar(counted.sum())
    return scalar((class_weights[labels * counted] * counted).sum())


class Criterion:
    """A loss that is not composite. Its denominator is the rows, unless it says otherwise."""

    def __init__(self, field: str) -> None:
        self.field = field
        self.module: nn.Module | None = None
        self._fresh = True

    def terms(self, output: Any, batch: Batch) -> dict[str, Term]:
        raise NotImplementedError

    def weights_ahead(self, batch: Batch) -> list[Scalar] | None:
        return None

    def weight(self, batch: Batch) -> Scalar:
        """The denominator, from the batch alone."""
        return batch.rows

    def _may_read(self, target: Tensor) -> bool:
        """Whether to check a target's values. On a GPU that waits, so it is done only once."""
        fresh, self._fresh = self._fresh, False
        return fresh or target.is_cpu


class CrossEntropy(Criterion):
    def __init__(
        self,
        config: losses.CrossEntropy,
        field: str,
        classes: int,
        device: torch.device,
        causal: bool,
    ) -> None:
        super().__init__(field)
        self._masked = config.ignore_index
        self._smoothing = config.label_smoothing
        self._causal = causal
        self._classes = classes
        weights = config.class_weights
        self._weights = None if weights is None else torch.tensor(weights, device=device)

    def terms(self, output: Any, batch: Batch) -> dict[str, Term]:
        labels = targets.labels_of(batch, self.field, is_causal(output), self._masked)
        logits = targets.widened(predictions_of(output))
        logits, labels = targets.class_rows(logits, labels, self.field)
        if self._fresh:
            self._check(logits, labels)
        try:
            total = functional.cross_entropy(
                logits,
                labels,
                self._weights,
                ignore_index=self._masked if labels.ndim == 1 else targets.MASKED,
                reduction="sum",
                label_smoothing=self._smoothing,
            )
        except IndexError:
            self._check(logits, labels)
            raise
        # With soft labels torch divides by their count, whatever the class weights.
        return {"loss": Term(total, self._count(labels) if labels.ndim == 1 else len(labels))}

    def weight(self, batch: Batch) -> Scalar:
        labels = targets.labels_of(batch, self.field, self._causal, self._masked)
        if labels.is_floating_point() and labels.ndim > 1 and labels.shape[-1] > 1:
            return labels.shape[:-1].numel()
        labels = labels.long()
        if self._weights is not None and self._may_read(labels):
            targets.check_labels(labels, len(self._weights), self._masked, self.field)
        return self._count(labels)

    def _count(self, labels: Tensor) -> Scalar:
        return counted_labels(labels, self._masked, self._weights)

    def _check(self, logits: Tensor, labels: Tensor) -> None:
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
            targets.check_labels(labels, width, self._masked, self.field)
            # The data's last class may first turn up in a much later batch.
            last = torch.tensor([max(self._classes - 1, 0)])
            targets.check_labels(last, width, self._masked, self.field)
        self._fresh = False


class Elementwise(Criterion):
    """The mean of a function of each output and its own target."""

    def __init__(self, field: str, summed: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(field)
        self._summed = summed

    def terms(self, output: Any, batch: Batch) -> dict[str, Term]:
        predictions = targets.widened(predictions_of(output))
        total, count = self._sum(predictions, targets.target_of(batch, self.field))
        rows = batch.rows
        return {"loss": Term(total if count in (0, rows) else total * (rows / count), rows)}

    def _sum(self, predictions: Tensor, target: Tensor) -> tuple[Tensor, int]:
        """The sum, and over how many numbers."""
        target = targets.shaped_like(predictions, target, self.field)
        self._check(target)
        return self._summed(predictions, target), target.numel()

    def _check(self, target: Tensor) -> None:
        """Refuse values that the loss is not defined for."""


class BceWithLogits(Elementwise):
    def __init__(self, config: losses.BceWithLogits, field: str, device: torch.device) -> None:
        given = config.pos_weight
        weight = None if given is None else torch.tensor(given, device=device).reshape(-1)
        self._weights = 1 if weight is None else len(weight)
        entropy = functional.binary_cross_entropy_with_logits
        super().__init__(field, partial(entropy, pos_weight=weight, reduction="sum"))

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
        super().__init__(field, self._two_sided)
        self._margin = config.margin

    def _sum(self, predictions: Tensor, target: Tensor) -> tuple[Tensor, int]:
        if targets.fits(predictions, target):
            return super()._sum(predictions, target)
        scores, labels = targets.class_rows(predictions, target, self.field)
        if self._may_read(labels):
            targets.check_labels(labels, scores.shape[1], None, self.field)
        total = functional.multi_margin_loss(scores, labels, margin=self._margin, reduction="sum")
        return total, len(labels)

    def _two_sided(self, scores: Tensor, target: Tensor) -> Tensor:
        return (self._margin - torch.where(target > 0, scores, -scores)).relu().sum()

    def _check(self, target: Tensor) -> None:
        if self._may_read(target) and (wrong := target[target != target.sign()]).numel():
            raise JobError(
                f"{self.field}: the label {wrong[0].item():g} is out of range for `hinge` with "
                "one output, which takes -1 (or 0) and 1; give the model an output for each class"
            )


class Quantile(Elementwise):
    def __init__(self, config: losses.Quantile, field: str, device: torch.device) -> None:
        super().__init__(field, self._pinball)
        self._levels = torch.tensor(config.quantile, device=device).reshape(-1)

    def _sum(self, predictions: Tensor, target: Tensor) -> tuple[Tensor, int]:
        levels = len(self._levels)
        if levels == 1:
            return super()._sum(predictions, target)
        predictions, target = targets.quantile_rows(predictions, target, levels, self.field)
        return self._pinball(predictions, target), predictions.numel()

    def _pinball(self, predictions: Tensor, target: Tensor) -> Tensor:
        error = target - predictions
        return torch.maximum(self._levels * error, (self._levels - 1) * error).sum()
