"""What a model's outputs and its targets mean."""

from typing import Literal

from trainshed_core.config.base import Section
from trainshed_core.config.losses import IgnoreIndex

Kind = Literal["binary", "multiclass", "multilabel", "regression", "other"]
Outputs = Literal["logits", "probabilities", "log_probabilities", "numbers"]

DEFAULT_LOSSES: dict[str | None, str] = {
    "binary": "bce_with_logits",
    "multiclass": "cross_entropy",
    "multilabel": "bce_with_logits",
    "regression": "mse",
}
"""By the kind of task."""


class TaskConfig(Section):
    """How to read the model's outputs and the targets. See [task.md](task.md).

    What is left out is inferred from the first batch, printed in the log and stored with the model.
    """

    kind: Kind | None = None
    """`binary` has one output for a yes or a no, and `multilabel` several. `multiclass` has one for
    each class."""
    outputs: Outputs | None = None
    """What the model gives. `numbers` are taken as they are."""
    class_axis: Literal[1, -1] | None = None
    """The axis of the output that has the classes: 1 as in torch's losses, or -1, the last."""
    label_shift: Literal[0, 1] | None = None
    """1 scores each position's output against the next position's label."""
    ignore_index: IgnoreIndex | None = None
    """Labels with this value do not count. Default: the loss's, else -100."""
