"""Moving batches from this process's memory to the rank's device."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any

import torch

from trainshed.data.base import Batch, LocalBatch

Send = Callable[[torch.Tensor], torch.Tensor]


def on_device(batches: Iterator[LocalBatch], device: torch.device) -> Iterator[LocalBatch]:
    """The same batches. For a GPU, each is copied while the one before it is computed on."""
    return batches if device.type == "cpu" else _prefetched(batches, device)


def move_batch(batch: Batch, device: torch.device, send: Send) -> Batch:
    """`batch` on `device`. `send` copies each dense tensor that lies in the host's memory."""
    kwargs = _move(batch.kwargs, device, send)
    in_kwargs = batch.target is not None and batch.target is batch.kwargs.get("labels")
    target = kwargs["labels"] if in_kwargs else _move(batch.target, device, send)
    return Batch(_move(batch.args, device, send), kwargs, target, batch.rows)


def _move(value: Any, device: torch.device, send: Send) -> Any:
    if isinstance(value, torch.Tensor):
        return send(value) if _can_be_pinned(value) else value.to(device)
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        moved.update({key: _move(item, device, send) for key, item in value.items()})
        return moved
    # Before tuples: a PackedSequence is one, and its `to` keeps `batch_sizes` on the host.
    if callable(getattr(value, "to", None)):
        result = value.to(device)
        return value if result is None else result
    if isinstance(value, list | tuple):
        items = [_move(item, device, send) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):  # Past the guard of a frozen one.
            object.__setattr__(value, field.name, _move(getattr(value, field.name), device, send))
    return value


def _can_be_pinned(tensor: torch.Tensor) -> bool:
    """Pinning copies into the same strides, which fails where elements share their memory."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not tensor.is_quantized and (tensor.is_contiguous() or 0 not in tensor.stride())


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the whole job: the allocator keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


def _prefetched(batches: Iterator[LocalBatch], device: torch.device) -> Iterator[LocalBatch]:
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)

    def send(tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(copying):
            sent = tensor.pin_memory().to(device, non_blocking=True)
        # Otherwise its memory could go to a later copy while the model still reads it.
        sent.record_stream(computing)
        return sent

    def start(local: LocalBatch | None) -> LocalBatch | None:
        if local is not None:
            local.batches = [move_batch(batch, device, send) for batch in local.batches]
        return local

    coming = start(next(batches, None))
    while coming is not None:
        computing.wait_stream(copying)
        local, coming = coming, start(next(batches, None))
        yield local
