"""A batch's predictions and labels as evaluators of classes take them, read by the job's task."""

import torch
from torch import Tensor

from trainshed.components import targets
from trainshed.data.base import Batch
from trainshed.task import YES_OR_NO, Task
from trainshed_core.errors import JobError

SKIPPED = -1
"""Stands for a yes or no that does not count."""


def class_rows(predictions: Tensor, batch: Batch, task: Task, field: str) -> tuple[Tensor, Tensor]:
    """The outputs as (n, classes) and the class indices, of the labels that count."""
    if task.kind != "multiclass":
        raise JobError(
            f"{field}: it needs an output for each class and one class for each label, and the "
            f"task is {task.kind}; for yes-or-no targets use `binary_accuracy`"
        )
    labels = task.labels(batch, field)
    scores, labels = targets.class_rows(predictions, labels, task.axis(field), field)
    if labels.ndim > 1:
        if ((labels.sum(1) - 1).abs() > 0.05).any():
            raise JobError(
                f"{field}: a row's labels do not add up to 1, so they are not one class; if a row "
                "may have several labels or none, set `task.kind: multilabel`"
            )
        labels = labels.argmax(1)
    elif not (counted := labels != task.ignore_index).all():
        scores, labels = scores[counted], labels[counted]
    targets.check_labels(labels, scores.shape[1], None, field)
    return scores, labels


def yes_or_no_rows(
    predictions: Tensor, batch: Batch, task: Task, field: str
) -> tuple[Tensor, Tensor]:
    """The outputs as (n, labels), and for each 1 where it should say yes, 0 or `SKIPPED`."""
    if task.kind not in YES_OR_NO:
        raise JobError(
            f"{field}: it scores classes, and the task is {task.kind}. For numbers use `mae`, "
            "`rmse` or `r2`; for several yes-or-no labels set `task.kind: multilabel`"
        )
    labels = task.output_targets(task.labels(batch, field))
    labels = targets.shaped_like(predictions, labels, field)
    counted = labels != task.ignore_index
    if (wrong := labels[counted & (labels != -1) & ((labels < 0) | (labels > 1))]).numel():
        raise JobError(
            f"{field}: the target {wrong[0].item():g} is not a yes or a no; give the "
            "model an output for each class, or for numbers use `mae`, `rmse` or `r2`"
        )
    truth = torch.where(counted, (labels > 0.5).long(), SKIPPED)
    if task.kind == "binary" or predictions.ndim == 1:
        return predictions.reshape(-1, 1), truth.reshape(-1, 1)
    return targets.as_rows(predictions, task.axis(field)), targets.as_rows(truth, task.axis(field))


def of_positive_class(
    predictions: Tensor, batch: Batch, task: Task, field: str
) -> tuple[Tensor, Tensor]:
    """As `yes_or_no_rows`, with probabilities, and yes for the positive one of two classes."""
    if task.kind == "multiclass":
        scores, labels = class_rows(predictions, batch, task, field)
        if scores.shape[1] != 2:
            raise JobError(
                f"{field}: it scores yes-or-no targets, and the model has "
                f"{scores.shape[1]} classes; use `accuracy`, or `f1` with `average: macro`"
            )
        positive = task.positive(field)
        chances = task.probabilities(scores, field)[:, positive, None]
        return chances, (labels == positive).long()[:, None]
    scores, truth = yes_or_no_rows(predictions, batch, task, field)
    chances = task.probabilities(scores, field)
    if task.positive(field) == task.output_class:
        return chances, truth
    return 1 - chances, torch.where(truth == SKIPPED, SKIPPED, 1 - truth)
