"""A rank's batches of one source of rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

from trainshed.data.base import Batch, BatchingSpec, BatchSource, LocalBatch
from trainshed.training.collectives import Collectives
from trainshed_core.config import JobConfig


class Batches:
    def __init__(
        self,
        source: BatchSource | None,
        config: JobConfig,
        collectives: Collectives,
        *,
        training: bool,
    ) -> None:
        """With no `source`, as in a job without `data`, there is no end of empty batches."""
        self.source, self._collectives = source, collectives
        self._sharded = config.sharding == "fsdp" and config.operation == "training"
        batch_size = config.batch_size if training else config.validation.batch_size
        self.spec = BatchingSpec(
            batch_size or config.batch_size,
            config.micro_batch_size,
            collectives.rank,
            collectives.size,
            shuffle=training and config.data is not None and config.data.shuffle,
            seed=config.seed,
            device=collectives.device,
        )
        self._first: Batch | None = None

    @property
    def rows(self) -> int | None:
        return self.source.rows if self.source else None

    def of_epoch(self, epoch: int, skip_rows: int = 0) -> Iterator[LocalBatch]:
        if self.source is None:
            return repeat(LocalBatch([], 0, last=False))
        return self.source.local_batches(self.spec, epoch, skip_rows)

    def first(self) -> Batch | None:
        """The batch that rank 0 would get first, on any rank."""
        if self._first is None and self.source is not None:
            local = next(self.source.local_batches(replace(self.spec, rank=0), 0), None)
            self._first = local.batches[0] if local and local.batches else None
        return self._first

    def dummies(self, local: LocalBatch) -> list[Batch]:
        """The batches that this rank must put through the model for nothing, after its own.

        Where weights are sharded, each pass needs every rank to take part.
        """
        if not self._sharded:
            return []
        missing = int(max(self._collectives.gather_number(len(local.batches)))) - len(local.batches)
        return [first] * missing if missing and (first := self.first()) else []
