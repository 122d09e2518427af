"""Loader processes, which make shares ahead of the loop."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainshed.data.base import LocalBatch
from trainshed_core.errors import JobError

MakeShares = Callable[[int, int], Iterator[LocalBatch]]
"""Given `(worker, workers)`, makes every `workers`th share, from the `worker`th on."""


class _Shares(IterableDataset[LocalBatch | JobError]):
    def __init__(self, make: MakeShares) -> None:
        self._make = make

    def __iter__(self) -> Iterator[LocalBatch | JobError]:
        worker = get_worker_info()
        assert worker is not None
        try:
            yield from self._make(worker.id, worker.num_workers)
        except JobError as error:
            yield error  # Raised here, its message would be buried in a traceback.


def _unchanged(share: Any) -> Any:
    return share


def made_by(workers: int, make: MakeShares) -> Iterator[LocalBatch]:
    """All the shares in order, made by so many processes, or by this one."""
    if not workers:
        yield from make(0, 1)
        return
    loader = DataLoader(
        _Shares(make),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        # Forking takes milliseconds where spawning takes seconds, and needs nothing pickled.
        multiprocessing_context="fork",
        # Without one, starting the loader draws from the global generator.
        generator=torch.Generator(),
    )
    for share in loader:
        if isinstance(share, JobError):
            raise share
        yield share
