"""What the loop sees of a job's data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import torch

if TYPE_CHECKING:
    from trainshed.data.predictions import Predictions


@dataclass(slots=True)
class Batch:
    """The rows that a model takes in one call, already on the rank's device."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """The model is called as `model(*args, **kwargs)`. A mapping batch is all `kwargs`."""
    target: Any
    """A pair's second item or a mapping's `labels`; None where there is neither."""
    rows: int
    dummy: bool = False
    """Whether its rows do not count: it only lets this rank take part in the others' pass."""


@dataclass(slots=True)
class LocalBatch:
    """One rank's part of one global batch."""

    batches: list[Batch]
    """Its micro-batches, in order. Empty where the rank gets no rows."""
    global_rows: int
    last: bool
    """Whether the epoch ends with this batch. The same on every rank."""
    places: range | None = None
    """Where its rows stand among the other ranks', unless the ranks' parts follow each other."""


@dataclass(frozen=True, slots=True)
class BatchingSpec:
    """How rows become batches. Ranks take consecutive parts of a global batch, in rank order."""

    batch_size: int
    micro_batch_size: int | None
    rank: int
    world_size: int
    shuffle: bool
    seed: int
    device: torch.device
    drop_last: bool = False
    """Leave out the rows at an epoch's end that make no whole batch."""

    def batch_count(self, rows: int) -> int:
        """How many global batches so many rows make."""
        return rows // self.batch_size if self.drop_last else -(-rows // self.batch_size)


class BatchSource(Protocol):
    """The training rows, the validation rows, or the rows to predict for."""

    @property
    def rows(self) -> int | None:
        """None for a stream."""

    def local_batches(
        self, spec: BatchingSpec, epoch: int, skip_rows: int = 0
    ) -> Iterator[LocalBatch]:
        """This rank's part of each global batch of `epoch`, after its first `skip_rows` rows.

        What it yields depends on its arguments and `load_state_dict` alone, and it leaves the
        global random generators as it found them, so a resumed job sees what an unbroken one does.
        All ranks must read it in step.
        """

    def first_batch(self, spec: BatchingSpec) -> Batch | None:
        """A batch like rank 0's first, to try the model on. It uses up no rows.

        All ranks must call it together, until they have read a batch from `local_batches`.
        """
        local = next(self.local_batches(replace(spec, rank=0), 0), None)
        return local.batches[0] if local and local.batches else None

    def state_dict(self) -> dict[str, Any]:
        """What this rank needs to go on after its last batch, besides the epoch and the rows."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before the first batch of a resumed job. A rank that is new takes rank 0's state."""
        return None


@dataclass(frozen=True, slots=True)
class DataInfo:
    """What built-in models, losses and evaluators size themselves from."""

    input_shape: tuple[int, ...] | None
    """One row's shape, images with channels first. None where the input is not one tensor."""
    outputs: int | None
    """How many classes there are, or how many numbers a target holds. None where unknown."""
    classes: tuple[str, ...] | None
    """The classes' names, where targets are class indices."""
    target_scaling: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """Where targets are standardised, their means and deviations: value * deviation + mean is in
    the data's own units, which evaluators and predictions report."""


@dataclass(frozen=True, slots=True)
class Data:
    train: BatchSource | None
    validation: BatchSource | None
    predict: BatchSource | None
    info: DataInfo
    fitted: dict[str, Any]
    """JSON values learnt from the training rows, such as scaling. They travel with the model."""
    predictions: "Predictions"
    """Makes files of the model's outputs for `predict`."""
