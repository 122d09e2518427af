"""A rank's batches of one source of rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

from trainshed.data.base import Batch, BatchingSpec, BatchSource, LocalBatch
from trainshed.data.ranks import note
from trainshed.training.collectives import Collectives
from trainshed.training.packing import copied
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError


class Batches:
    def __init__(
        self,
        source: BatchSource | None,
        config: JobConfig,
        collectives: Collectives,
        *,
        training: bool,
        in_lockstep: bool = False,
    ) -> None:
        """With no `source`, as in a job without `data`, there is no end of empty batches.

        `in_lockstep`: each pass through the model needs every rank, as where weights are sharded.
        """
        self.source, self._collectives = source, collectives
        self._in_lockstep = in_lockstep
        batch_size = config.batch_size if training else config.validation.batch_size
        self.spec = BatchingSpec(
            batch_size or config.batch_size,
            config.micro_batch_size,
            collectives.rank,
            collectives.size,
            shuffle=training and config.data is not None and config.data.shuffle,
            seed=config.seed,
            device=collectives.device,
            drop_last=training and config.data is not None and config.data.drop_last,
        )
        self._first: Batch | None = None
        self._can_store_bookmark = True

    @property
    def rows(self) -> int | None:
        return self.source.rows if self.source else None

    def of_epoch(self, epoch: int, skip_rows: int = 0) -> Iterator[LocalBatch]:
        if self.source is None:
            return repeat(LocalBatch([], 0, last=False))
        return self.source.local_batches(self.spec, epoch, skip_rows)

    def first(self) -> Batch | None:
        """A batch like rank 0's first. Before any pass, all ranks must call it together."""
        if self._first is None and self.source is not None:
            self._first = self.source.first_batch(self.spec)
        return self._first

    def state_dict(self) -> dict[str, Any]:
        """A stream whose own state cannot be stored goes without it, and is replayed."""
        state = self.source.state_dict() if self.source else {}
        if state and self._can_store_bookmark:
            try:
                copied(state["bookmark"], "data: the stream's state")
            except JobError as error:
                note(f"{error}. Until then, a restart reads past the epoch's rows so far")
                self._can_store_bookmark = False
        return state if self._can_store_bookmark else {**state, "bookmark": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.source:
            self.source.load_state_dict(state)

    def dummies(self, local: LocalBatch) -> list[Batch]:
        """The batches that this rank must put through the model for nothing, after its own."""
        if not self._in_lockstep:
            return []
        missing = int(max(self._collectives.gather_number(len(local.batches)))) - len(local.batches)
        first = self.first() if missing else None
        return [replace(first, dummy=True)] * missing if first else []
