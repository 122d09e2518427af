"""Infers each part of the task from the config, the data and the model's first output.

For each part the order is the same: what the config sets, what this batch proves, what the model
was stored with, and what convention suggests. With none of those it stays None.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainshed.components import targets
from trainshed.components.outputs import (
    find_losses,
    find_predictions,
    has_trailing_loss,
    with_row_axis,
)
from trainshed.data.base import Batch
from trainshed.data.request import CLASS_LOSSES, NUMBER_LOSSES
from trainshed.task import OF_CLASSES, Task, tokens
from trainshed.task.origins import Origin
from trainshed_core.config.task import DEFAULT_LOSSES, Kind, Outputs, TaskConfig

_TORCH_LOSSES: dict[type, tuple[str, Outputs]] = {
    nn.CrossEntropyLoss: ("cross_entropy", "logits"),
    nn.NLLLoss: ("cross_entropy", "log_probabilities"),
    nn.BCEWithLogitsLoss: ("bce_with_logits", "logits"),
    nn.MultiLabelSoftMarginLoss: ("bce_with_logits", "logits"),
    nn.BCELoss: ("bce_with_logits", "probabilities"),
    **dict.fromkeys((nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss), ("mse", "numbers")),
}
"""The built-in loss that takes the same targets as each of torch's, and what it takes as input."""


@dataclass(frozen=True)
class Evidence:
    settings: TaskConfig
    stored: Task | None
    predates_tasks: bool
    """Whether the model was stored without a task. It is then read as it was in training."""
    is_training: bool
    classes: tuple[str, ...] | None
    loss: str | None
    """The type of the configured loss."""
    loss_function: Any
    """What a `python` loss's factory made."""
    ignore_index: int
    scored_as: frozenset[str]
    """The kinds of task that the evaluators are for; `classes` where any with classes will do."""
    expects_probabilities: bool
    """Whether an evaluator has `from_logits: false`."""
    model: nn.Module
    output: Any
    origin: Origin
    batch: Batch

    def task(self) -> Task:
        kind = self._kind()
        shift, prefix = self._alignment
        outputs = self._outputs(kind)
        loss = self.loss
        if loss is None and self._has_own_loss is not None:
            default = "mse" if self._loss_family == "mse" else DEFAULT_LOSSES.get(kind, "mse")
            loss = "model" if self._has_own_loss else default
        return Task(
            kind,
            outputs,
            loss,
            class_names(kind, self.classes),
            class_axis=self._class_axis(kind),
            label_shift=shift,
            prefix_tokens=prefix,
            ignore_index=self.ignore_index,
        )

    @cached_property
    def _predictions(self) -> Tensor | None:
        predictions = find_predictions(self.output)
        if predictions is None or (predictions.ndim == 0 and not self._may_be_squeezed):
            return None
        return with_row_axis(predictions, self.batch)

    @cached_property
    def _may_be_squeezed(self) -> bool:
        """Whether the output is one number that may be the prediction for a batch of one row."""
        is_number = isinstance(self.output, Tensor) and self.output.ndim == 0
        target = self.batch.target
        has_one_target = isinstance(target, Tensor) and self.batch.rows == target.numel() == 1
        earlier = self.stored.loss if self.stored else "model" if self.predates_tasks else None
        is_loss = (self.loss or earlier) in ("model", "step")
        return is_number and has_one_target and not self.batch.kwargs and not is_loss

    @cached_property
    def _target(self) -> Tensor | None:
        if not isinstance(self.batch.target, Tensor):
            return None
        shift, prefix = self._alignment
        return Task("other", label_shift=shift or 0, prefix_tokens=prefix).labels(self.batch, "")

    @cached_property
    def _alignment(self) -> tuple[int | None, int]:
        """The label shift and the prefix tokens."""
        given, stored = self.settings.label_shift, self.stored
        has_tokens = tokens.has_token_labels(self.output, self.batch)
        proven = has_tokens and tokens.proven_shift(self.output, self.batch, self.ignore_index)
        if proven and given in (None, proven[0]):
            return proven
        if given is not None:
            return given, 0
        if stored and stored.label_shift is not None:
            return stored.label_shift, stored.prefix_tokens
        if not has_tokens:
            return 0, 0
        shift = tokens.likely_shift(self.model, self.output, self.batch, self.ignore_index)
        return 0 if shift is None and self.predates_tasks else shift, 0

    @cached_property
    def _has_own_loss(self) -> bool | None:
        """Whether the default loss is one that the model returns. None where it may be."""
        returned = find_losses(self.output)
        if self.batch.target is None or self._predictions is None:
            return bool(returned)
        if self._may_be_squeezed:
            return False if self.stored else None
        if not has_trailing_loss(self.output):
            return "loss" in returned
        # `(logits, number)`: the number may as well be a penalty that knows nothing of the labels.
        if "labels" not in self.batch.kwargs or self.predates_tasks:
            return False
        shift, prefix = self._alignment
        reading = Task(
            "multiclass",
            label_shift=shift or 0,
            prefix_tokens=prefix,
            ignore_index=self.ignore_index,
        )
        is_proven = self._target is not None and tokens.is_own_loss(
            self.output, self.batch, reading
        )
        return True if is_proven or (self.stored and self.stored.loss == "model") else None

    @cached_property
    def _loss_family(self) -> str | None:
        """The built-in loss that takes the same targets as the job's. None where it is unknown."""
        if self.loss in CLASS_LOSSES:
            return self.loss
        if self.loss is not None:
            known = _TORCH_LOSSES.get(type(self.loss_function))
            return "mse" if self.loss in NUMBER_LOSSES else known and known[0]
        predictions, target = self._predictions, self._target
        if self._has_own_loss is not False or predictions is None or target is None:
            return None
        if self.settings.kind is not None:
            return DEFAULT_LOSSES.get(self.settings.kind)
        if self.stored and self.stored.loss in (*CLASS_LOSSES, *NUMBER_LOSSES):
            return DEFAULT_LOSSES.get(self.stored.kind) if self.stored.loss != "mse" else "mse"
        are_numbers = target.is_floating_point() or targets.fits(predictions, target)
        return "mse" if are_numbers and self.classes is None else None

    def _kind(self) -> Kind:
        if self.settings.kind is not None:
            return self.settings.kind
        if stored := self.stored:
            has_new_loss = self.is_training and self.loss not in (None, stored.loss)
            if not has_new_loss and (stored.kind in OF_CLASSES or not self.scored_as):
                return stored.kind
        predictions, target, family = self._predictions, self._target, self._loss_family
        if family == "cross_entropy":
            return "multiclass"
        if predictions is None:
            return "other" if target is None or target.is_floating_point() else "multiclass"
        if family == "mse" and not (self.classes or self.scored_as):
            return "regression"
        is_single = targets.has_one_output(predictions)
        one_for_one = is_single if target is None else targets.fits(predictions, target)
        if family == "bce_with_logits" or (family == "hinge" and one_for_one):
            return "binary" if is_single else "multilabel"
        if family == "hinge":
            return "multiclass"
        if target is None:
            return self._kind_by_classes(predictions)
        if not one_for_one:
            are_indices = self.classes or self.scored_as or not target.is_floating_point()
            if are_indices and (self._fitting_axes or not (self.loss or self._has_own_loss)):
                return "multiclass"
            return "regression" if target.is_floating_point() else "other"
        if not is_single:
            return self._kind_of_many_targets(target)
        if self.classes is not None:
            return "binary" if len(self.classes) == 2 or self.loss is None else "regression"
        return "binary" if self.scored_as or target.dtype == torch.bool else "regression"

    def _kind_by_classes(self, predictions: Tensor) -> Kind:
        if self.classes is None:
            is_wide = not targets.has_one_output(predictions)
            return "multiclass" if is_wide and "multiclass" in self.scored_as else "other"
        if targets.has_one_output(predictions):
            return "binary" if len(self.classes) == 2 else "regression"
        enough = predictions.is_floating_point() and predictions.shape[1] >= len(self.classes)
        return "multiclass" if enough or predictions.ndim > 2 else "other"

    def _kind_of_many_targets(self, target: Tensor) -> Kind:
        """For a target with the output's shape: soft labels, yes-or-no labels or numbers."""
        assert self._predictions is not None
        if "multilabel" in self.scored_as:
            return "multilabel"
        if "multiclass" in self.scored_as:
            return "multiclass"
        is_classified = bool(self.classes or self.scored_as)
        # The data calls a table of whole numbers "two classes" only if it is not one-hot.
        is_multi_hot = self.classes == ("0", "1") and target.shape[-1] != 2
        has_sigmoid = self.origin.outputs == "probabilities" and not _sums_to_one(self._predictions)
        if _sums_to_one(target) and not (is_multi_hot or has_sigmoid):
            return "multiclass" if is_classified else "regression"
        in_range = is_classified and _in_unit_range(target)
        return "multilabel" if in_range or _are_yes_or_no(target) else "regression"

    @cached_property
    def _fitting_axes(self) -> list[int]:
        """Of the second axis and the last, those that the target allows the classes to be on."""
        predictions, target = self._predictions, self._target
        if target is None:
            return []
        if predictions is None or predictions.shape == target.shape:
            return _sums_to_one(target)
        return [axis for axis in (1, -1) if targets.fits_without(predictions, axis, target)]

    def _class_axis(self, kind: Kind) -> int | None:
        predictions = self._predictions
        if self.settings.class_axis is not None:
            return self.settings.class_axis
        if kind not in ("multiclass", "multilabel") or (
            predictions is not None and predictions.ndim <= 2
        ):
            return -1
        fitting = self._fitting_axes if kind == "multiclass" else []
        if len(fitting) == 1:
            return fitting[0]
        if type(self.loss_function) in (nn.CrossEntropyLoss, nn.NLLLoss):
            return 1
        if self.stored and self.stored.class_axis is not None:
            return self.stored.class_axis
        if predictions is None or self.predates_tasks or (kind == "multiclass" and not fitting):
            return -1
        if len(normalised := _sums_to_one(predictions)) == 1:
            return normalised[0]
        if self.origin.feature_axis == 1:
            return 1
        # A last linear layer may also run along time, unless the input shows where the tokens are.
        has_tokens = tokens.input_tokens(self.batch) is not None or is_hugging_face(self.model)
        ends_in_features = self.origin.feature_axis == predictions.ndim - 1
        if ends_in_features and (has_tokens or kind == "multilabel"):
            return -1
        return (-1 if predictions.ndim == 3 else 1) if is_hugging_face(self.model) else None

    def _outputs(self, kind: Kind) -> Outputs | None:
        predictions, stored = self._predictions, self.stored and self.stored.outputs
        if self.settings.outputs is not None:
            return self.settings.outputs
        if kind not in OF_CLASSES:
            return "numbers"
        if predictions is None:
            return stored or "logits"
        in_range = _in_unit_range(predictions)
        is_normalised = kind == "multiclass" and _sums_to_one(predictions)
        if in_range and (self.origin.outputs == "probabilities" or is_normalised):
            if self.loss not in CLASS_LOSSES or stored == "probabilities":
                return "probabilities"
            if self.predates_tasks:
                return "logits" if self.is_training else "probabilities"
            return None
        if self.origin.outputs == "log_probabilities":
            return "log_probabilities"
        if stored and self.stored and self.stored.kind == kind:
            is_relearnt = self.is_training and self.loss not in (None, self.stored.loss)
            if not is_relearnt and (stored != "probabilities" or in_range):
                return stored
        if self._loss_family == "mse":
            is_bounded = in_range and (self.origin.outputs is None or self.expects_probabilities)
            return "probabilities" if is_bounded else "numbers"
        if known := _TORCH_LOSSES.get(type(self.loss_function)):
            return known[1]
        if self.loss in CLASS_LOSSES or not in_range:
            return "logits"
        if self.expects_probabilities:
            return "probabilities"
        is_unsure = self.origin.outputs is None and not (self.predates_tasks and self.is_training)
        return None if is_unsure else "logits"


def class_names(kind: Kind, classes: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """The data's classes, where they name the outputs. In a table of labels, 0 and 1 do not."""
    is_multi_hot = kind == "multilabel" and classes == ("0", "1")
    return classes if kind in OF_CLASSES and not is_multi_hot else None


def is_hugging_face(model: nn.Module) -> bool:
    """Whether the model is one of `transformers` or `peft` itself, and not a wrapper of one."""
    return type(model).__module__.partition(".")[0] in ("transformers", "peft")


def _in_unit_range(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_yes_or_no(target: Tensor) -> bool:
    return target.dtype == torch.bool or target.unique().tolist() == [0, 1]


def _sums_to_one(values: Tensor) -> list[int]:
    """Of the second axis and the last, those along which `values` are a distribution."""
    if values.ndim < 2 or not _in_unit_range(values):
        return []
    tolerance = 1e-4 if values.element_size() > 2 else 2e-2
    return [
        axis
        for axis in (1, -1)
        if values.shape[axis] > 1 and ((values.sum(axis).float() - 1).abs() < tolerance).all()
    ]
