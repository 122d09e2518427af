"""Rows that a map-style dataset makes one at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from trainshed.data.base import Batch, BatchingSpec, BatchSource, LocalBatch
from trainshed.data.collation import Collator
from trainshed.data.loaders import made_by
from trainshed.data.randomness import SeededCalls
from trainshed.data.splitting import batch_spans, derive_seed, epoch_order
from trainshed.data.transfer import on_device


@dataclass
class DatasetSource(BatchSource):
    """A row's random draws depend on the seed, the epoch and its index, and on nothing else."""

    dataset: Any
    collator: Collator
    workers: int = 0
    subset: torch.Tensor | None = None
    """The indices of the rows that belong to this source. Default: all."""
    _calls: SeededCalls = field(default_factory=SeededCalls, init=False, repr=False)

    @property
    def rows(self) -> int:
        return len(self.dataset if self.subset is None else self.subset)

    def select(self, rows: torch.Tensor) -> Self:
        return replace(self, subset=rows if self.subset is None else self.subset[rows])

    def local_batches(
        self, spec: BatchingSpec, epoch: int, skip_rows: int = 0
    ) -> Iterator[LocalBatch]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        order = epoch_order(self.rows if self.subset is None else self.subset, spec, epoch)
        seed = derive_seed("rows", spec.seed, epoch)

        def make(worker: int, workers: int) -> Iterator[LocalBatch]:
            mine = itertools.islice(batch_spans(len(order), spec, skip_rows), worker, None, workers)
            for spans, global_rows, last in mine:
                batches = [self.batch(order[start:stop].tolist(), seed) for start, stop in spans]
                yield LocalBatch(batches, global_rows, last)

        return on_device(made_by(self.workers, make), spec.device)

    def batch(self, indices: list[int], seed: int = 0) -> Batch:
        many = getattr(self.dataset, "__getitems__", None)
        rows = self._calls.map(self.dataset.__getitem__, indices, seed, many)
        return self.collator(rows, seed, indices[0])
