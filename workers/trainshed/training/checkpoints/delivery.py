"""Which weights a checkpoint delivers as the job's model."""

from typing import Any

import torch
from torch import nn

from trainshed.training.checkpoints.files import Weights, snapshot_weights
from trainshed.training.ema import Ema
from trainshed.training.replicas import Fingerprint, Replicas


class Delivery:
    """A checkpoint's scores must be those of the weights that it delivers.

    So it delivers what validation saw: the moving average, or weights that a listener swapped in.
    Where those differ from the weights that train, the checkpoint keeps both.
    Every rank must call each method at the same point.
    """

    def __init__(
        self, model: nn.Module, ema: Ema, replicas: Replicas, rank: int, *, may_be_edited: bool
    ) -> None:
        """`may_be_edited`: job code runs between a validation and the checkpoint that follows."""
        self._model, self._ema, self._replicas, self._rank = model, ema, replicas, rank
        self._may_be_edited = may_be_edited
        self._before_validation: Fingerprint | None = None
        self.validated: Weights | None = None
        """A copy of the weights that were scored, until the next update."""

    def before_validation(self) -> None:
        if self._may_be_edited:
            self._before_validation = self._replicas.fingerprint()

    def has_been_edited(self) -> bool:
        """Whether the weights are other than those that the last validation started from."""
        before = self._before_validation
        return before is not None and self._replicas.fingerprint() != before

    def keep_validated(self) -> None:
        """Call while the model has the weights that were scored."""
        if self._may_be_edited:
            self.validated = snapshot_weights(self._model, self._rank)

    def forget(self) -> None:
        self.validated = self._before_validation = None

    def snapshot(self) -> tuple[Weights, dict[str, Any]]:
        """The weights to deliver, and by name those of the training weights that differ."""
        training = snapshot_weights(self._model, self._rank)
        delivered = self.validated
        if delivered is None and self._ema.enabled:
            with self._ema.applied():
                delivered = snapshot_weights(self._model, self._rank)
        if delivered is None or self._rank != 0:
            return training, {}
        stored = delivered.by_every_name()
        return delivered, {
            name: value.clone() if name in training.tied else value
            for name, value in training.by_every_name().items()
            if name in training.extras or not _same(value, stored.get(name))
        }

    def state_dict(self) -> dict[str, Any]:
        return {"before_validation": self._before_validation, "kept": self.validated is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`validated` must have been set to the checkpoint's weights before."""
        self._before_validation = state["before_validation"]
        if not state["kept"]:
            self.validated = None


def _same(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and tensor.dtype == other.dtype and torch.equal(tensor, other)
