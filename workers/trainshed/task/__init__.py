"""The task: what a job's outputs and targets mean. Losses, evaluators and predictions all read it.

`resolver.TaskResolver` makes it, once. A field is None where two readings are plausible, and
whatever then needs that field fails the job, naming the config key that settles it.
"""

from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from trainshed.components import targets
from trainshed.data.base import Batch
from trainshed_core.config.task import Kind, Outputs
from trainshed_core.errors import JobError

YES_OR_NO = ("binary", "multilabel")
OF_CLASSES = (*YES_OR_NO, "multiclass")

_LISTED_CLASSES = 10


@dataclass(frozen=True, slots=True)
class Task:
    kind: Kind
    outputs: Outputs | None = "logits"
    loss: str | None = None
    """The type of the job's loss, or of the default that was chosen for it."""
    classes: tuple[str, ...] | None = None
    """The names of the classes, or of a multilabel task's labels, where the data gives them."""
    positive_class: int | None = 1
    """Which of two classes `pos_weight`, F1, recall and thresholds are about."""
    output_class: int = 1
    """The class that a binary task's one output stands for. Training fixes it."""
    class_axis: int | None = -1
    label_shift: int | None = 0
    prefix_tokens: int = 0
    """How many positions the model puts before the labels' own, as prompt tuning does."""
    ignore_index: int = targets.MASKED
    logits_in_training: bool = False
    """Whether the model applies its last sigmoid or softmax only in eval mode."""

    def labels(self, batch: Batch, field: str) -> Tensor:
        """The batch's target, with each label at the position of the output that predicts it."""
        labels = targets.target_of(batch, field)
        if self.label_shift is None:
            _refuse(
                field,
                "the labels repeat the input tokens, so the model may be meant to predict each "
                "next token or to copy them. Set `task.label_shift` to 1 for the next, or to 0",
            )
        if not self.label_shift:
            return labels
        if isinstance(shifted := batch.kwargs.get("shift_labels"), Tensor):
            return shifted
        if labels.ndim != 2:
            _refuse(
                "task.label_shift",
                f"it needs labels of shape (rows, positions), and they have {tuple(labels.shape)}",
            )
        return functional.pad(labels, (self.prefix_tokens, 1), value=self.ignore_index)[:, 1:]

    def axis(self, field: str) -> int:
        if self.class_axis is None:
            _refuse(
                field,
                "the classes may be on the second axis of the model's output or on its last. Set "
                "`task.class_axis` to 1 for (rows, classes, ...), or to -1 for "
                "(rows, ..., classes)",
            )
        return self.class_axis

    def scale(self, field: str) -> Outputs:
        """`outputs`, where it is settled."""
        if self.outputs is None:
            _refuse(
                field,
                "the model seems to give probabilities, which a second sigmoid or softmax would "
                "spoil. Set `task.outputs: probabilities` if it does, or `task.outputs: logits` "
                "to have them taken as logits",
            )
        return self.outputs

    def class_logits(self, rows: Tensor, field: str) -> Tensor:
        """A multiclass task's outputs, as what `cross_entropy` takes."""
        if self.scale(field) == "probabilities":
            return rows.clamp(min=torch.finfo(rows.dtype).tiny).log()
        return rows

    def probabilities(self, values: Tensor, field: str, axis: int = 1) -> Tensor:
        """The outputs as probabilities. `axis` has a multiclass task's classes."""
        scale = self.scale(field)
        if scale == "numbers":
            _refuse(
                field,
                "it needs probabilities, and the model is trained to give plain numbers. Use a "
                "loss for classes, such as `bce_with_logits`, or set `task.outputs` to "
                "`probabilities` (0.5 divides no from yes) or `logits` (0 does)",
            )
        if scale == "probabilities":
            return values.clamp(0, 1)
        if self.kind == "multiclass":
            return values.softmax(axis)
        return values.sigmoid() if scale == "logits" else values.exp().clamp(max=1)

    def positive(self, field: str) -> int:
        if self.positive_class is None:
            first, second = self.classes or "01"
            _refuse(
                field,
                "it depends on which class is the positive one. Set `data.positive_class` to "
                f'"{first}" or "{second}"',
            )
        return self.positive_class

    def with_any_positive(self) -> "Task":
        """This task, for a figure that is the same whichever class is the positive one."""
        return replace(self, positive_class=self.output_class)

    def output_targets(self, labels: Tensor) -> Tensor:
        """A binary task's labels, with 1 for the class that the output stands for."""
        if self.output_class == 1:
            return labels
        indices = labels.long() if labels.dtype == torch.bool else labels
        return torch.where(indices == self.ignore_index, indices, 1 - indices.clamp(min=0))

    def summary(self, ndim: int) -> str:
        """One line for the log. `ndim` is how many axes the model's output has."""
        parts: list[str] = [self.kind]
        if self.loss is not None:
            parts.append(f"loss {self.loss}")
        if self.kind not in OF_CLASSES:
            return "; ".join(parts)
        if classes := self.classes:
            more = ", ..." if len(classes) > _LISTED_CLASSES else ""
            noun = "labels" if self.kind == "multilabel" else "classes"
            parts.append(f"{len(classes):,} {noun} ({', '.join(classes[:_LISTED_CLASSES])}{more})")
            if len(classes) == 2 and self.kind != "multilabel":
                if self.positive_class is not None:
                    parts.append(f"positive class {classes[self.positive_class]}")
                if self.kind == "binary":
                    parts.append(f"the output stands for {classes[self.output_class]}")
        parts.append(f"outputs {self.outputs or 'unsettled'}")
        if ndim > 2:
            parts.append(f"class axis {self.class_axis or 'unsettled'}")
            shift = "unsettled" if self.label_shift is None else self.label_shift
            parts.append(f"label shift {shift}")
        parts.append(f"ignored label {self.ignore_index}")
        return "; ".join(parts)


def _refuse(field: str, reason: str) -> NoReturn:
    raise JobError(f"{field}: {reason}")
