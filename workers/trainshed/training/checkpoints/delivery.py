"""Which weights a checkpoint delivers as the job's model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from trainshed.training.checkpoints.files import Weights, weights_of
from trainshed.training.checkpoints.staging import Staged, Stager
from trainshed.training.ema import Ema
from trainshed.training.replicas import Fingerprint, Replicas
from trainshed.training.tensors import sharded_like


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A copy of this rank's share of the model's `state_dict`."""

    tensors: Staged
    extras: dict[str, Any]


class Delivery:
    """A checkpoint's scores must be those of the weights that it delivers.

    So it delivers what validation saw: the moving average, or weights that a listener swapped in.
    Where those differ from the weights that train, the checkpoint keeps both.
    Every rank must call each method at the same point.
    """

    def __init__(
        self,
        model: nn.Module,
        ema: Ema,
        replicas: Replicas,
        stager: Stager,
        fitted: dict[str, Any],
        *,
        may_be_edited: bool,
        restored: Callable[[], Weights],
    ) -> None:
        """`may_be_edited`: job code runs between a validation and the checkpoint that follows.

        `restored` gives the delivered weights of the checkpoint that the job resumes from.
        """
        self._model, self._ema, self._replicas = model, ema, replicas
        self._stager, self._fitted = stager, fitted
        self._may_be_edited, self._restored = may_be_edited, restored
        self._before_validation: Fingerprint | None = None
        self._validated: Snapshot | None = None
        """The weights that were scored, until the next update."""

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
            self._validated = self._copy(weights_of(self._model))

    def forget(self) -> None:
        self._validated = self._before_validation = None

    def snapshot(self) -> tuple[Snapshot, Snapshot]:
        """The weights to deliver, and those that train. They share the files that are equal."""
        delivered = self._validated
        if delivered is None:
            with self._ema.applied():
                delivered = self._copy(weights_of(self._model))
            if not self._ema.enabled:
                return delivered, delivered
        return delivered, self._copy(weights_of(self._model), like=delivered.tensors)

    def _copy(
        self, weights: Weights, like: Staged | None = None, kinds: Weights | None = None
    ) -> Snapshot:
        """`kinds` has the tensors that tell what is frozen, if `weights` does not."""
        frozen = {
            name: "frozen" if isinstance(tensor, nn.Parameter) else "buffers"
            for name, tensor in (kinds or weights).tensors.items()
            if not tensor.requires_grad
        }
        metadata = weights.metadata(self._fitted)
        staged = self._stager.stage(weights.tensors, metadata, frozen=frozen, like=like)
        return Snapshot(staged, weights.extras)

    def state_dict(self) -> dict[str, Any]:
        return {"before_validation": self._before_validation, "kept": self._validated is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._before_validation = state["before_validation"]
        if state["kept"]:
            own, stored = weights_of(self._model), self._restored()
            tensors = {
                name: sharded_like(own.tensors.get(name), stored.tensors[name])
                for name in own.tensors | stored.tensors  # In the model's order.
                if name in stored.tensors
            }
            self._validated = self._copy(replace(stored, tensors=tensors), kinds=own)
