"""Small questions about tensors that several parts of the loop ask."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainshed.training.packing import copy_to_cpu


def local_shard(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor, which is all of it unless it is sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gather_full(tensor: Tensor, rank: int) -> Tensor | None:
    """On rank 0, a CPU copy of a whole tensor. For a sharded one, every rank must call it."""
    if isinstance(tensor, DTensor):
        tensor = tensor.detach().full_tensor()  # type: ignore[attr-defined]
    if rank != 0:
        return None
    return tensor.detach().to("cpu", copy=True) if tensor.is_sparse else copy_to_cpu(tensor)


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
