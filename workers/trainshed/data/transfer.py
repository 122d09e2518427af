"""Moving batches from this process's memory to the rank's device."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from trainshed.data.base import Batch, LocalBatch


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value` with each tensor in it changed, through mappings, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: map_tensors(item, change) for key, item in value.items()})
        return changed
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def on_device(shares: Iterator[LocalBatch], device: torch.device) -> Iterator[LocalBatch]:
    """The same shares. For a GPU, each is copied while the one before it is computed on."""
    return shares if device.type == "cpu" else _prefetched(shares, device)


def _prefetched(shares: Iterator[LocalBatch], device: torch.device) -> Iterator[LocalBatch]:
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def send(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda:
            return tensor.to(device)
        with torch.cuda.stream(copying):
            sent = tensor.pin_memory().to(device, non_blocking=True)
        # Otherwise its memory could go to a later copy while the model still reads it.
        sent.record_stream(computing)
        return sent

    def start(share: LocalBatch | None) -> LocalBatch | None:
        if share is not None:
            share.batches = [_moved(batch, send, device) for batch in share.batches]
        return share

    coming = start(next(shares, None))
    while coming is not None:
        computing.wait_stream(copying)
        share, coming = coming, start(next(shares, None))
        yield share


def _moved(
    batch: Batch, send: Callable[[torch.Tensor], torch.Tensor], device: torch.device
) -> Batch:
    # Objects such as a batch of graphs know how to move themselves.
    args = [
        arg.to(device)
        if hasattr(arg, "to") and not isinstance(arg, torch.Tensor | Mapping)
        else arg
        for arg in batch.args
    ]
    kwargs = map_tensors(batch.kwargs, send)
    in_kwargs = batch.target is not None and batch.target is batch.kwargs.get("labels")
    target = kwargs["labels"] if in_kwargs else map_tensors(batch.target, send)
    return Batch(tuple(map_tensors(args, send)), kwargs, target, batch.rows)
