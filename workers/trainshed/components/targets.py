"""Lines a target up with a model's output. It is reshaped or refused, and never broadcast."""

import torch
from torch import Tensor

from trainshed.components.outputs import describe
from trainshed.data.base import Batch
from trainshed_core.errors import JobError

MASKED = -100
"""The label that does not count, by torch's and Hugging Face's convention."""


def target_of(batch: Batch, field: str) -> Tensor:
    target = batch.target
    if isinstance(target, Tensor):
        return target
    if target is None:
        raise JobError(
            f"{field}: the batch has no target; rows must be (inputs, target) pairs or mappings "
            "with `labels`, unless the model returns its own loss"
        )
    raise JobError(f"{field}: the target is {describe(target)}; it must be one tensor of numbers")


def widened(output: Tensor) -> Tensor:
    """`output` in at least fp32, as a sum over a batch needs."""
    return output if output.dtype in (torch.float32, torch.float64) else output.float()


def fits(output: Tensor, target: Tensor) -> bool:
    """Whether the shapes differ in nothing but axes of length 1."""
    return output.shape == target.shape or _long_axes(output.shape) == _long_axes(target.shape)


def fits_without(output: Tensor, axis: int, target: Tensor) -> bool:
    """Whether the target has one label for each place of the output, with the classes on `axis`."""
    if output.ndim < 2:
        return False
    return _long_axes(output.movedim(axis, -1).shape[:-1]) == _long_axes(target.shape)


def has_one_output(output: Tensor) -> bool:
    """Whether there is one number for each row, token or pixel."""
    return output.ndim == 1 or output.shape[1] == 1 or (output.ndim == 3 and output.shape[2] == 1)


def shaped_like(output: Tensor, target: Tensor, field: str) -> Tensor:
    """`target` with the shape and type of `output`."""
    if target.shape != output.shape:
        if not fits(output, target):
            hint = "" if target.is_floating_point() else ", or for classes use `cross_entropy`"
            raise JobError(
                f"{field}: {_shapes(output, target)}; make the model give one number for each "
                f"number of the target{hint}"
            )
        target = target.reshape(output.shape)
    return target if target.dtype == output.dtype else target.to(output.dtype)


def class_rows(logits: Tensor, target: Tensor, axis: int, field: str) -> tuple[Tensor, Tensor]:
    """Logits as (n, classes), with n class indices or with (n, classes) soft labels."""
    if logits.ndim == 2 and target.dtype == torch.int64 and target.shape == logits.shape[:1]:
        return logits, target
    if logits.ndim >= 2 and target.shape == logits.shape:
        return as_rows(logits, axis), as_rows(target, axis).to(logits.dtype)
    if fits_without(logits, axis, target):
        return as_rows(logits, axis), as_indices(target.reshape(-1), field)
    if fits_without(logits, -axis, target):
        raise JobError(
            f"{field}: {_shapes(logits, target)}, so the classes are not on axis {axis} as the "
            "task has it; correct `task.class_axis`, or return one layout for every batch"
        )
    raise JobError(
        f"{field}: {_shapes(logits, target)}; the output needs one more axis than the labels, "
        "with a logit for each class"
    )


def as_rows(values: Tensor, axis: int) -> Tensor:
    """`values` as (n, classes), where the classes are on `axis`."""
    return values.movedim(axis, -1).flatten(0, -2)


def quantile_rows(output: Tensor, target: Tensor, levels: int, field: str) -> tuple[Tensor, Tensor]:
    """The output as (n, levels) and the target as (n, 1). Levels are the fastest axis."""
    if output.shape[:1] != target.shape[:1] or output.numel() != target.numel() * levels:
        raise JobError(
            f"{field}: {_shapes(output, target)}; the model must give {levels} numbers, one for "
            "each quantile, for each number of the target"
        )
    return output.reshape(-1, levels), target.reshape(-1, 1).to(output.dtype)


def as_indices(labels: Tensor, field: str) -> Tensor:
    indices = labels.long()
    if labels.is_floating_point() and (odd := labels[indices != labels]).numel():
        raise JobError(
            f"{field}: the label {odd[0].item():g} is not a class index; for numbers, use `mse` "
            "as the loss and `mae`, `rmse` or `r2` as evaluators"
        )
    return indices


def check_labels(labels: Tensor, classes: int, masked: int | None, field: str) -> None:
    """Refuse class indices that have no logit. On a GPU this waits for the device."""
    wrong = (labels < 0) | (labels >= classes)
    if masked is not None:
        wrong &= labels != masked
    if wrong.any():
        raise JobError(
            f"{field}: the label {labels[wrong][0].item()} is out of range for a model with "
            f"{classes} outputs, which takes 0 to {classes - 1}; number the classes from 0, give "
            "the model more outputs, or make it the `ignore_index`"
        )


def _long_axes(shape: torch.Size) -> list[int]:
    return [length for length in shape if length != 1]


def _shapes(output: Tensor, target: Tensor) -> str:
    return (
        f"the model's output has shape {tuple(output.shape)} and the target has shape "
        f"{tuple(target.shape)}"
    )
