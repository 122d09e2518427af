"""Rows that lie in tensors, in memory or mapped from a file. A batch is one gather from each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from trainshed.data.base import Batch, BatchingSpec, BatchSource, LocalBatch
from trainshed.data.splitting import batch_spans, epoch_order
from trainshed.data.transfer import on_device

RESIDENT_FRACTION = 1 / 16
"""Data that takes no more than this fraction of a GPU's memory is kept there."""


def as_floats(inputs: torch.Tensor) -> torch.Tensor:
    """float32, with bytes scaled to 0-1."""
    return inputs.float().div_(255) if inputs.dtype == torch.uint8 else inputs.float()


@dataclass
class ArraySource(BatchSource):
    inputs: tuple[torch.Tensor, ...]
    target: torch.Tensor | None
    prepare: Callable[..., torch.Tensor] | None = None
    """Makes the model's one input from a batch of `inputs`, which can so be kept compact."""
    subset: torch.Tensor | None = None
    """The numbers of the rows that belong to this source. Default: all."""
    _resident: "ArraySource | None" = field(default=None, init=False, repr=False)

    @property
    def rows(self) -> int:
        return len(self.inputs[0] if self.subset is None else self.subset)

    def select(self, rows: torch.Tensor) -> Self:
        return replace(self, subset=rows if self.subset is None else self.subset[rows])

    def local_batches(
        self, spec: BatchingSpec, epoch: int, skip_rows: int = 0
    ) -> Iterator[LocalBatch]:
        order = epoch_order(self.rows if self.subset is None else self.subset, spec, epoch)
        if spec.device.type == "cpu":
            return self._gather(order, spec, skip_rows, self.prepare)
        if resident := self._resident_on(spec.device):
            return resident._gather(order.to(spec.device), spec, skip_rows, self.prepare)
        # Bytes cross the bus as bytes, and become floats on the other side.
        compact = self._gather(order, spec, skip_rows, None)
        return map(self._prepared, on_device(compact, spec.device))

    def _gather(
        self,
        order: torch.Tensor,
        spec: BatchingSpec,
        skip_rows: int,
        prepare: Callable[..., torch.Tensor] | None,
    ) -> Iterator[LocalBatch]:
        for spans, global_rows, last in batch_spans(self.rows, spec, skip_rows):
            batches = []
            for start, stop in spans:
                index = order[start:stop]
                args = tuple([tensor.index_select(0, index) for tensor in self.inputs])
                target = None if self.target is None else self.target.index_select(0, index)
                batches.append(
                    Batch((prepare(*args),) if prepare else args, {}, target, stop - start)
                )
            yield LocalBatch(batches, global_rows, last)

    def _prepared(self, local: LocalBatch) -> LocalBatch:
        if self.prepare:
            for batch in local.batches:
                batch.args = (self.prepare(*batch.args),)
        return local

    def _resident_on(self, device: torch.device) -> "ArraySource | None":
        size = sum(tensor.nbytes for tensor in (*self.inputs, self.target) if tensor is not None)
        room = RESIDENT_FRACTION * torch.cuda.get_device_properties(device).total_memory
        if self._resident is None and size <= room:
            self._resident = replace(
                self,
                inputs=tuple(tensor.to(device) for tensor in self.inputs),
                target=None if self.target is None else self.target.to(device),
            )
        return self._resident
