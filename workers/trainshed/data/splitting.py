"""Which rows go to which rank and micro-batch. Every kind of source splits with these."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from trainshed.data.base import BatchingSpec
from trainshed_core.errors import JobError


class BatchSpans(NamedTuple):
    """One rank's part of one global batch, as places in the epoch's order."""

    spans: list[tuple[int, int]]
    """The start and stop of each micro-batch."""
    global_rows: int
    last: bool


def derive_seed(*parts: object) -> int:
    """32 bits, which is all of a seed that torch's CPU generator and NumPy's take."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def permutation(rows: int, *seed: object) -> torch.Tensor:
    generator = torch.Generator().manual_seed(derive_seed(*seed))
    return torch.randperm(rows, generator=generator, device="cpu")


def epoch_order(rows: int | torch.Tensor, spec: BatchingSpec, epoch: int) -> torch.Tensor:
    """The row numbers, all below `rows` or those in it, in the order of this epoch."""
    count = rows if isinstance(rows, int) else len(rows)
    if spec.shuffle:
        order = permutation(count, "order", spec.seed, epoch)
    else:
        order = torch.arange(count, device="cpu")
    return order if isinstance(rows, int) else rows[order]


def micro_batches(rows: int, spec: BatchingSpec) -> list[tuple[int, int]]:
    """This rank's micro-batches of a global batch of `rows`, each as a start and a stop."""
    # Batch normalisation fails on one row, so a short batch goes to fewer ranks. Where even whole
    # batches leave ranks one row, the model can take that, and may have no memory for more.
    avoid_singles = spec.batch_size >= 2 * spec.world_size
    ranks = min(spec.world_size, max(1, rows // 2)) if avoid_singles else spec.world_size
    if spec.rank >= ranks:
        return []
    if avoid_singles and spec.micro_batch_size == 2:
        pairs = _part(-(-rows // 2), ranks, spec.rank)
        start, stop = 2 * pairs[0], min(2 * pairs[1], rows)
    else:
        start, stop = _part(rows, ranks, spec.rank)
    size = stop - start
    count = -(-size // (spec.micro_batch_size or rows))
    parts = (_part(size, count, index) for index in range(count))
    return [(start + first, start + end) for first, end in parts]


def batch_spans(rows: int, spec: BatchingSpec, skip_rows: int) -> Iterator[BatchSpans]:
    """This rank's part of each global batch of an epoch of `rows`."""
    if spec.drop_last:
        if rows < spec.batch_size:
            raise no_whole_batch(spec)
        rows = skip_rows + spec.batch_count(rows - skip_rows) * spec.batch_size
    whole = micro_batches(spec.batch_size, spec) if rows >= spec.batch_size else []
    for offset in range(skip_rows, rows, spec.batch_size):
        size = min(spec.batch_size, rows - offset)
        spans = whole if size == spec.batch_size else micro_batches(size, spec)
        yield BatchSpans([(offset + a, offset + b) for a, b in spans], size, offset + size == rows)


def no_whole_batch(spec: BatchingSpec) -> JobError:
    return JobError(
        f"data.drop_last: the training rows are fewer than one batch of {spec.batch_size:,}, so "
        "none would be left. Lower `batch_size`, or turn `data.drop_last` off"
    )


def _part(total: int, parts: int, index: int) -> tuple[int, int]:
    """The bounds of one of `parts` parts whose sizes differ by at most one, larger ones first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return start, start + size + (index < extra)
