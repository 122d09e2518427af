"""Losses that the job's own code computes: the model's, or a callable's."""

from typing import Any

import torch
from torch import Tensor, nn

from trainshed.components import targets
from trainshed.components.base import Scalar, Term
from trainshed.components.criteria import Criterion, counted_labels
from trainshed.components.outputs import (
    describe,
    fields_of,
    find_losses,
    find_predictions,
    predictions_of,
)
from trainshed.data.base import Batch
from trainshed.task import Task
from trainshed.usercode import call_factory
from trainshed_core.config.base import Python
from trainshed_core.errors import JobError

_BROADCASTING = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
_OF_YES_OR_NO = (nn.BCELoss, nn.BCEWithLogitsLoss)
_OF_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)


class Returned(Criterion):
    """Turns means into sums, by the `loss_weight` that came with them or a default."""

    def __init__(self, field: str) -> None:
        super().__init__(field)
        self._names: list[str] | None = None

    def _terms(self, means: dict[str, Tensor], weight: Scalar, output: Any) -> dict[str, Term]:
        names = list(means)
        if self._names is None:
            self._names = names
        elif names != self._names:
            raise JobError(
                f"{self.field}: one batch gave the losses {self._names} and another {names}; "
                "return the same names for every batch"
            )
        # On a GPU this waits, but a mean over nothing must stay out of the backward pass.
        weight = float(weight)
        if weight == 0:
            means = dict.fromkeys(means, _zero(output, means[names[0]]))
        if "loss" not in means:
            return {name: Term(_sum(mean, weight), weight) for name, mean in means.items()}
        # `loss` is the total already, so the others are only logged.
        terms = {"loss": Term(_sum(means.pop("loss"), weight), weight)}
        for name, mean in means.items():
            terms[name] = Term(_sum(mean.detach(), weight), weight, coefficient=0.0)
        return terms

    def _given_weight(self, result: Any) -> float | None:
        given = fields_of(result).get("loss_weight")
        if given is None:
            return None
        if isinstance(given, Tensor) and given.numel() == 1:
            given = given.item()
        if not hasattr(given, "__float__") or isinstance(given, Tensor):
            raise JobError(f"{self.field}: `loss_weight` is {describe(given)}; return one number")
        if not 0 <= given < float("inf"):
            raise JobError(
                f"{self.field}: `loss_weight` is {given}; it is what the loss is a mean over, "
                "such as a count of tokens, so it must be finite and not negative"
            )
        return float(given)


class ModelLoss(Returned):
    def terms(self, output: Any, batch: Batch, task: Task) -> dict[str, Term]:
        means = find_losses(output)
        if not means:
            raise JobError(
                f"{self.field}: `model` needs a model that returns its loss, and it returned "
                f"{describe(output)}; return one number, a tuple with one, or a mapping with "
                "`loss` or named losses"
            )
        weight = self._given_weight(output)
        return self._terms(means, self.weight(batch, task) if weight is None else weight, output)

    def weight(self, batch: Batch, task: Task) -> Scalar:
        """What Hugging Face models average over: unmasked class labels if any, else rows."""
        labels = batch.kwargs.get("labels")
        are_indices = isinstance(labels, Tensor) and not labels.is_floating_point()
        if not are_indices or task.kind not in ("binary", "multiclass"):
            return batch.rows
        return counted_labels(task.labels(batch, self.field), task.ignore_index, None)


class PythonLoss(Returned):
    def __init__(self, config: Python, field: str, device: torch.device) -> None:
        super().__init__(field)
        self.function = call_factory(config, field)
        if not callable(self.function):
            raise JobError(
                f"{field}: {config.factory} returned {describe(self.function)}; it must return "
                "a callable (output, target) -> loss"
            )
        if isinstance(self.function, nn.Module):
            self.module = self.function.to(device)
        self._is_torchs = type(self.function).__module__ == nn.MSELoss.__module__
        if self._is_torchs and getattr(self.function, "reduction", None) == "sum":
            raise JobError(
                f"{field}: a loss with `reduction: sum` would change with the number of devices "
                "and micro-batches; use the mean, which a composite loss's `weight` can scale"
            )

    def terms(self, output: Any, batch: Batch, task: Task) -> dict[str, Term]:
        target = self._target(batch, task)
        if self._is_torchs:
            output = predictions_of(output, batch)
            if isinstance(self.function, _BROADCASTING + _OF_YES_OR_NO):
                output = targets.widened(output)
                target = targets.shaped_like(output, target, self.field)
        result = self.function(output, target)
        means = {"loss": result} if isinstance(result, Tensor) else find_losses(fields_of(result))
        if not means:
            raise JobError(
                f"{self.field}: the loss returned {describe(result)}; return a tensor, or a "
                "mapping of named tensors that may have `loss_weight`"
            )
        weight = self._given_weight(result)
        return self._terms(means, self.weight(batch, task) if weight is None else weight, output)

    def weight(self, batch: Batch, task: Task) -> Scalar:
        """Torch's losses for classes cannot return a `loss_weight`, but theirs is known."""
        loss = self.function
        if not (self._is_torchs and isinstance(loss, _OF_CLASSES) and loss.reduction == "mean"):
            return batch.rows
        labels = self._target(batch, task)
        if labels.is_floating_point():
            return batch.rows
        return counted_labels(labels.long(), loss.ignore_index, loss.weight)

    def _target(self, batch: Batch, task: Task) -> Any:
        """The job's own loss shifts its labels itself. Torch's cannot."""
        loss, target = self.function, batch.target
        if self._is_torchs and isinstance(loss, _BROADCASTING + _OF_YES_OR_NO + _OF_CLASSES):
            if getattr(loss, "pos_weight", None) is not None:
                task.positive(self.field)
            target = task.labels(batch, self.field)
        return task.output_targets(target) if isinstance(target, Tensor) else target


def _sum(mean: Tensor, weight: float) -> Tensor:
    mean = targets.widened(mean)
    if mean.ndim:
        mean = mean.mean()
    return mean * weight


def _zero(output: Any, mean: Tensor) -> Tensor:
    """What stands for a mean over nothing, whose NaN would poison the other rows' gradients.

    It hangs on the predictions where there are some, as sharded ranks must all go backward.
    """
    predictions = find_predictions(output)
    if predictions is None or predictions.ndim == 0:
        return mean.new_zeros(())
    return predictions[:0].sum()
