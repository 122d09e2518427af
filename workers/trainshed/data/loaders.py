"""Loader processes, which make batches ahead of the loop."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainshed_core.errors import JobError

T = TypeVar("T")
MakeBatches = Callable[[int, int], Iterator[T]]
"""Given `(worker, workers)`, makes every `workers`th batch, from the `worker`th on."""


class _Batches(IterableDataset[T | JobError]):
    def __init__(self, make: MakeBatches[T]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[T | JobError]:
        worker = get_worker_info()
        assert worker is not None
        try:
            yield from self._make(worker.id, worker.num_workers)
        except JobError as error:
            yield error  # Raised here, its message would be buried in a traceback.


def _unchanged(local: Any) -> Any:
    return local


def made_by(workers: int, make: MakeBatches[T]) -> Iterator[T]:
    """All the batches in order, made by so many processes, or by this one."""
    if not workers:
        yield from make(0, 1)
        return
    loader = DataLoader(
        _Batches(make),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        # Forking takes milliseconds where spawning takes seconds, and needs nothing pickled.
        multiprocessing_context="fork",
        # Without one, starting the loader draws from the global generator.
        generator=torch.Generator(),
    )
    for local in loader:
        if isinstance(local, JobError):
            raise local
        yield local
