"""Rows that can only be had one after another."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from trainshed.data.base import BatchingSpec, LocalBatch
from trainshed.data.collation import Collator
from trainshed.data.loaders import made_by
from trainshed.data.randomness import PrivateGenerators
from trainshed.data.splitting import derive_seed, micro_batches
from trainshed.data.transfer import on_device
from trainshed_core.errors import JobError


@dataclass
class StreamSource:
    """Every rank reads the whole stream, with the same random draws, and keeps its own rows.

    So the ranks agree on where it ends without a word, and the device count changes nothing.
    """

    dataset: Iterable[Any]
    collator: Collator
    field: str
    workers: int = 0

    @property
    def rows(self) -> None:
        return None

    def local_batches(
        self, spec: BatchingSpec, epoch: int, skip_rows: int = 0
    ) -> Iterator[LocalBatch]:
        # One process reads ahead. A stream that divides itself among several would change order.
        local_batches = made_by(min(self.workers, 1), lambda *_: self._read(spec, epoch, skip_rows))
        return on_device(local_batches, spec.device)

    def _read(self, spec: BatchingSpec, epoch: int, skip_rows: int) -> Iterator[LocalBatch]:
        seed = derive_seed("stream", spec.seed, epoch)
        generators = PrivateGenerators(seed)
        with generators.in_use():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            stream = iter(self.dataset)
            deque(islice(stream, skip_rows), maxlen=0)
            ahead = list(islice(stream, 1))
        if not ahead and not skip_rows:
            again = " Its `__iter__` must start over each time that it is called." if epoch else ""
            raise JobError(f"{self.field}: the stream has no rows in epoch {epoch}.{again}")
        place = skip_rows
        while ahead:
            with generators.in_use():
                rows = [*ahead, *islice(stream, spec.batch_size - 1)]
                ahead = list(islice(stream, 1))
            batches = [
                self.collator(rows[start:stop], seed, place + start)
                for start, stop in micro_batches(len(rows), spec)
            ]
            yield LocalBatch(batches, len(rows), last=not ahead)
            place += len(rows)
