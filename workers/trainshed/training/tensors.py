"""Small questions about tensors that several parts of the loop ask."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


@dataclass(frozen=True, slots=True)
class StoredRows:
    """A tensor that was stored in shards. Only the rows that are asked for are read."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[int, int], Tensor]
    """Gives the rows from the first number up to the second."""

    def __getitem__(self, rows: slice) -> Tensor:
        return self.read(*rows.indices(self.shape[0])[:2])


Rows = Tensor | StoredRows


def local_shard(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor, which is all of it unless it is sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: Tensor) -> slice:
    """Which rows of a sharded tensor this rank holds. FSDP cuts as `torch.chunk` does."""
    assert isinstance(tensor, DTensor)
    rank, step = tensor.device_mesh.get_local_rank(), -(-len(tensor) // tensor.device_mesh.size())
    return slice(min(rank * step, len(tensor)), min((rank + 1) * step, len(tensor)))


def sharded_like(model: object, whole: Rows) -> Tensor:
    """`whole`, spread over the ranks as `model` is. Only this rank's rows are read."""
    if not isinstance(model, DTensor):
        return as_tensor(whole)
    rows = whole[own_rows(model)].to(model.device, copy=True)
    return DTensor.from_local(
        rows, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def as_tensor(whole: Rows) -> Tensor:
    return whole if isinstance(whole, Tensor) else whole[:]


def is_ordinary(tensor: object) -> bool:
    """Whether it is a dense tensor with memory of its own, and no subclass that wraps others."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_meta)
    )


@torch.no_grad()
def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """The wrapping sum of each one's bits, read as integers. Shards' sums add up to the whole's."""
    sums = []
    for tensor in tensors:
        flat = tensor.detach().resolve_conj().reshape(-1).contiguous()
        kind = {1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32)
        sums.append(flat.view(kind).sum(dtype=torch.int32) if len(flat) else 0)
    return [int(total) for total in sums]


def overlapping(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The pairs of tensors that share memory, by name."""
    spans = []
    for name, tensor in tensors.items():
        if is_ordinary(tensor) and tensor.numel():
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            start = tensor.data_ptr()
            spans.append((start, start + (last + 1) * tensor.element_size(), name))
    pairs: list[list[str]] = []
    open_spans: list[tuple[int, str]] = []
    for start, end, name in sorted(spans):
        open_spans = [span for span in open_spans if span[0] > start]
        pairs += [sorted((other, name)) for _, other in open_spans]
        open_spans.append((end, name))
    return sorted(pairs)


def laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    """`values` in the memory order of `model`, in which fused optimizers walk both."""
    if model.is_contiguous() and values.is_contiguous():
        return values
    return torch.empty_like(model, dtype=values.dtype).copy_(values)


def outline_of(tensors: Mapping[str, Tensor]) -> list[tuple[object, ...]]:
    """Changes when one of them is added, removed, renamed, replaced, resized or converted."""
    return [(name, id(tensor), tensor.shape, tensor.dtype) for name, tensor in tensors.items()]


def buckets(parameters: Sequence[nn.Parameter], size: int) -> list[list[nn.Parameter]]:
    """Runs of one type and about `size` bytes, in the order that they fill. Wide types end it."""
    full = []
    filling: dict[torch.dtype, list[nn.Parameter]] = {}
    sizes: dict[torch.dtype, int] = {}
    for parameter in parameters:
        dtype = parameter.dtype
        filling.setdefault(dtype, []).append(parameter)
        sizes[dtype] = sizes.get(dtype, 0) + parameter.nbytes
        if sizes[dtype] >= size:
            full.append(filling.pop(dtype))
            sizes[dtype] = 0
    return full + sorted(
        filling.values(), key=lambda run: (not run[0].is_complex(), run[0].itemsize)
    )
