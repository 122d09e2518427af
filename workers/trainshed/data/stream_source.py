"""Rows that can only be had one after another."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from trainshed.data.base import Batch, BatchingSpec, BatchSource, LocalBatch
from trainshed.data.collation import Collator
from trainshed.data.loaders import made_by
from trainshed.data.ranks import gather, note, own_or_borrowed, sum_over_ranks
from trainshed.data.splitting import derive_seed, micro_batches, no_whole_batch
from trainshed.data.stream_reader import Bookmark, Stream, StreamReader, digest
from trainshed.data.transfer import on_device
from trainshed_core.errors import JobError

COMPARED_ROWS = 32
"""Ranks have the same stream if it begins with so many different rows, all the same on each."""
MAX_COMPARED_ROWS = 10_000

T = TypeVar("T")
Sharding = Literal["none", "own", "shard"]
"""Every rank reads the whole stream, or it divides itself, or its `shard` method divides it."""


@dataclass(frozen=True, slots=True)
class _Position:
    """Where a rank stands after a batch."""

    world_size: int
    sharding: Sharding
    epoch: int
    rows: int
    """The epoch's rows so far, over all ranks."""
    slot: int
    """The same, but counting the rows that ranks whose streams have ended did not have."""
    bookmark: Bookmark | None


@dataclass(frozen=True, slots=True)
class _Part:
    """What one rank read for one global batch."""

    batches: list[Batch]
    rows: int
    more: bool
    bookmark: Bookmark | None = None


class StreamSource(BatchSource):
    """Where every rank reads the same rows, each keeps its part of a batch and none need speak.

    Where each has rows of its own, the slots of a batch go to the ranks in turn, so that
    `rows[rank::world_size]` makes the batches of one device. A rank whose stream has ended leaves
    its slots empty, and the ranks add up their rows for each batch.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        collator: Collator,
        field: str,
        workers: int = 0,
        sharded: bool | None = None,
        may_shard: bool = False,
    ) -> None:
        """`sharded` is `data.sharded`. `may_shard` allows calling the dataset's `shard`."""
        self._stream, self._collator, self._field = Stream(dataset, field), collator, field
        # One process reads ahead. A stream that divides itself among several would change order.
        self._workers = min(workers, 1)
        self._sharded, self._may_shard = sharded, may_shard
        self._sharding: Sharding | None = None
        self._position: _Position | None = None
        self._restored: _Position | None = None
        self._example: Batch | None = None

    @property
    def rows(self) -> None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self._position) if self._position else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            bookmark = state["bookmark"] and Bookmark(**state["bookmark"])
            self._position = self._restored = _Position(**{**state, "bookmark": bookmark})

    def first_batch(self, spec: BatchingSpec) -> Batch | None:
        def collate(reader: StreamReader) -> Batch | None:
            start, stop = micro_batches(spec.batch_size, replace(spec, rank=0))[0]
            rows = reader.peek(stop - start)
            return self._collator(rows, derive_seed("stream", spec.seed, 0), 0) if rows else None

        batch = self._example or own_or_borrowed(self._peek(spec.seed, 0, collate))
        if batch is None:
            return None
        (moved,) = on_device(iter([LocalBatch([batch], batch.rows, True)]), spec.device)
        return moved.batches[0]

    def sample(self, count: int, batch_size: int, seed: int) -> Iterator[Batch]:
        """The first `count` rows that this rank's stream gives, read in this process."""
        reader = self._stream.open(seed, 0)
        while reader.taken < count and (rows := reader.take(batch_size)):
            yield self._collator(rows, seed, reader.taken)
        self._stream.rewind()

    def local_batches(
        self, spec: BatchingSpec, epoch: int, skip_rows: int = 0
    ) -> Iterator[LocalBatch]:
        positions: list[_Position] = []
        # The copy to a GPU runs a batch ahead of the position that a checkpoint may hold.
        for local in on_device(self._assemble(spec, epoch, skip_rows, positions), spec.device):
            self._position = positions.pop(0)
            yield local

    def _assemble(
        self, spec: BatchingSpec, epoch: int, done: int, positions: list[_Position]
    ) -> Iterator[LocalBatch]:
        restored, self._restored = self._restored, None
        sharding = self._sharding = self._sharding or self._decide(spec, epoch, restored)
        start, resume_at = self._start(spec, epoch, done, restored)
        bookmark = self._position.bookmark if self._position and not restored else resume_at
        parts = made_by(self._workers, lambda *_: self._read(spec, epoch, start, resume_at))
        slot, more = start, True
        while more:
            part = next(parts, _Part([], 0, False))
            rows, more, places = part.rows, part.more, None
            if sharding != "none":
                rows, ranks_with_more = sum_over_ranks(part.rows, part.more)
                more, places = ranks_with_more > 0, _slots(spec, slot)[: part.rows]
            slot, done, bookmark = slot + spec.batch_size, done + rows, part.bookmark or bookmark
            if not rows:
                continue
            if self._example is None:
                self._example = own_or_borrowed(part.batches[0] if part.batches else None)
            positions.append(_Position(spec.world_size, sharding, epoch, done, slot, bookmark))
            yield LocalBatch(part.batches, rows, not more, places)
        if not done:
            if spec.drop_last and not epoch:
                raise no_whole_batch(spec)
            again = " Its `__iter__` must start over each time that it is called." if epoch else ""
            raise JobError(f"{self._field}: the stream has no rows in epoch {epoch}.{again}")

    def _read(
        self, spec: BatchingSpec, epoch: int, slot: int, bookmark: Bookmark | None
    ) -> Iterator[_Part]:
        """This rank's part of each batch from `slot` on. It may run in a loader process."""
        whole, seed = self._sharding == "none", derive_seed("stream", spec.seed, epoch)
        skip = slot if whole else len(range(spec.rank, slot, spec.world_size))
        reader = self._stream.open(spec.seed, epoch, skip, bookmark)
        cut = spec if whole else replace(spec, rank=0, world_size=1)

        def wanted(slot: int) -> int:
            return spec.batch_size if whole else len(_slots(spec, slot))

        def needed(slot: int) -> int:
            return max(wanted(slot), 1) if spec.drop_last else 1

        more = len(reader.peek(needed(slot))) == needed(slot)
        while more:
            ahead = needed(slot + spec.batch_size)
            if not self._stream.is_stateful:  # Swapping the generators in once is quicker.
                reader.peek(wanted(slot) + ahead)
            rows = reader.take(wanted(slot))
            bookmark = reader.bookmark() if self._stream.is_stateful else None
            more = len(reader.peek(ahead)) == ahead
            places = range(slot, slot + len(rows)) if whole else _slots(spec, slot)
            spans = micro_batches(len(rows), cut) if rows else []
            batches = [self._collator(rows[a:b], seed, places[a]) for a, b in spans]
            yield _Part(batches, len(rows), more, bookmark)
            slot += spec.batch_size

    def _start(
        self, spec: BatchingSpec, epoch: int, done: int, restored: _Position | None
    ) -> tuple[int, Bookmark | None]:
        """The slot to go on from after `done` rows, and a bookmark at or before it."""
        if restored is None:
            return done, None
        both_whole = restored.sharding == self._sharding == "none"
        if restored.world_size != spec.world_size and not both_whole:
            if done:
                note(
                    f"{self._field}: it is divided another way on {spec.world_size} devices, so "
                    f"epoch {epoch} reads it from its start again and no row is missed"
                )
            return 0, None
        bookmark = restored.bookmark
        # What a loader process did to its copy of the dataset ended with its epoch.
        if bookmark and bookmark.epoch < epoch and self._workers:
            bookmark = None
        return restored.slot if restored.epoch == epoch else 0, bookmark

    def _decide(self, spec: BatchingSpec, epoch: int, restored: _Position | None) -> Sharding:
        if spec.world_size == 1 or self._sharded is False:
            return "none"
        sharding: Sharding
        if restored and restored.world_size == spec.world_size:
            sharding = restored.sharding
        elif self._sharded or self._differs_between_ranks(spec, epoch):
            sharding = "own"
        else:
            can_shard = self._may_shard and _can_shard(self._stream.dataset, spec.world_size)
            sharding = "shard" if can_shard else "none"
        if sharding == "shard":
            self._stream.rewind()
            own = self._stream.dataset.shard(num_shards=spec.world_size, index=spec.rank)
            self._stream = Stream(own, self._field)
        how = {
            "none": "every rank reads the same rows, and keeps its part of each batch",
            "own": "each rank reads other rows, so they take turns to fill each batch",
            "shard": "each rank reads only the part that the dataset's `shard` gives it",
        }
        note(f"{self._field}: {how[sharding]} (`data.sharded`)")
        return sharding

    def _differs_between_ranks(self, spec: BatchingSpec, epoch: int) -> bool:
        starts = gather(self._peek(spec.seed, epoch, _digest_start))
        if None in starts:
            raise JobError(
                f"{self._field}: its rows cannot be pickled, so the ranks cannot compare them. Set "
                "`data.sharded` to true if it gives each rank rows of its own, or else to false"
            )
        return len(set(starts)) > 1

    def _peek(self, seed: int, epoch: int, look: Callable[[StreamReader], T]) -> T:
        """What `look` makes of the epoch's start, in the process that would read it."""
        (seen,) = made_by(
            self._workers, lambda *_: iter([look(self._stream.for_peeking(seed, epoch))])
        )
        return seen


def _slots(spec: BatchingSpec, start: int) -> range:
    """This rank's slots in the batch that begins at slot `start`."""
    first = start + (spec.rank - start) % spec.world_size
    return range(first, start + spec.batch_size, spec.world_size)


def _digest_start(reader: StreamReader) -> str | None:
    """Rows that repeat prove little, so it reads on past them."""
    digests: list[str | None] = []
    while len(set(digests)) < COMPARED_ROWS and len(digests) < MAX_COMPARED_ROWS:
        if not (rows := reader.peek(len(digests) + COMPARED_ROWS)[len(digests) :]):
            break
        digests += map(digest, rows)
        if None in digests:
            return None
    return digest(digests)


def _can_shard(dataset: Any, ranks: int) -> bool:
    """Whether it has the `shard` of Hugging Face's datasets, and enough shards to go round."""
    try:
        inspect.signature(dataset.shard).bind(num_shards=ranks, index=0)
    except (AttributeError, TypeError, ValueError):
        return False
    return bool(getattr(dataset, "num_shards", ranks) >= ranks)
