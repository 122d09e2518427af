"""Which rows go to which rank and micro-batch. Every kind of feed splits with these."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from trainshed.data.base import BatchingSpec


class Cut(NamedTuple):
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


def epoch_order(rows: int | torch.Tensor, layout: BatchingSpec, epoch: int) -> torch.Tensor:
    """The row numbers, all below `rows` or those in it, in the order of this epoch."""
    count = rows if isinstance(rows, int) else len(rows)
    if layout.shuffle:
        order = permutation(count, "order", layout.seed, epoch)
    else:
        order = torch.arange(count, device="cpu")
    return order if isinstance(rows, int) else rows[order]


def micro_batches(rows: int, layout: BatchingSpec) -> list[tuple[int, int]]:
    """This rank's micro-batches of a global batch of `rows`, each as a start and a stop."""
    # Batch normalisation fails on one row, so a short batch goes to fewer ranks. Where even whole
    # batches leave ranks one row, the model can take that, and may have no memory for more.
    avoid_singles = layout.batch_size >= 2 * layout.world_size
    ranks = min(layout.world_size, max(1, rows // 2)) if avoid_singles else layout.world_size
    if layout.rank >= ranks:
        return []
    if avoid_singles and layout.micro_batch_size == 2:
        pairs = _part(-(-rows // 2), ranks, layout.rank)
        start, stop = 2 * pairs[0], min(2 * pairs[1], rows)
    else:
        start, stop = _part(rows, ranks, layout.rank)
    size = stop - start
    count = -(-size // (layout.micro_batch_size or rows))
    parts = (_part(size, count, index) for index in range(count))
    return [(start + first, start + end) for first, end in parts]


def cuts(rows: int, layout: BatchingSpec, skip_rows: int) -> Iterator[Cut]:
    """This rank's part of each global batch of an epoch of `rows`."""
    whole = micro_batches(layout.batch_size, layout) if rows >= layout.batch_size else []
    for offset in range(skip_rows, rows, layout.batch_size):
        size = min(layout.batch_size, rows - offset)
        spans = whole if size == layout.batch_size else micro_batches(size, layout)
        yield Cut([(offset + a, offset + b) for a, b in spans], size, offset + size == rows)


def _part(total: int, parts: int, index: int) -> tuple[int, int]:
    """The bounds of one of `parts` parts whose sizes differ by at most one, larger ones first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return start, start + size + (index < extra)
