"""Nested values with tensors in them, as safetensors. Nothing is pickled.

The nesting is JSON, stored as one more tensor of bytes beside the tensors that it refers to.
"""

import json
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.distributed.tensor import DTensor

from trainshed.torch_private import sparse_parts
from trainshed_core.errors import JobError

Tensors = dict[str, torch.Tensor]

_OUTLINE = "outline.json"
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy that later updates do not touch."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def pack(value: Any, where: str, *, copy: bool = True) -> Tensors:
    """`where` names the value in errors. Without `copy`, the result has its very tensors."""
    tensors: Tensors = {}

    def keep(tensor: torch.Tensor, name: str | None = None) -> str:
        name = name or str(len(tensors))
        tensors[name] = copy_to_cpu(tensor) if copy else tensor
        return name

    def outline_each(items: Iterable[Any], path: str) -> list[Any]:
        return [outline(item, f"{path}[{index}]") for index, item in enumerate(items)]

    def outline(item: Any, path: str) -> Any:
        if isinstance(item, np.generic) and not isinstance(item, str):
            return {"numpy": [keep(torch.from_numpy(np.array(item))), True]}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, DTensor):  # Its name must be the same on all ranks.
            return {"tensor": keep(item, path)}
        if isinstance(item, torch.Tensor):
            if not item.is_sparse:
                return {"tensor": keep(item)}
            return {"sparse": [*map(keep, sparse_parts(item)), item.shape]}
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            return {"numpy": [keep(torch.from_numpy(item.copy())), False]}
        if isinstance(item, Mapping):
            pairs = [(outline(k, path), outline(v, f"{path}[{k!r}]")) for k, v in item.items()]
            return {"dict": pairs}
        if isinstance(item, deque):
            return {"deque": [outline_each(item, path), item.maxlen]}
        for kind, collection in _COLLECTIONS.items():
            if isinstance(item, collection):
                return {kind: outline_each(item, path)}
        raise JobError(
            f"{path} is of type {type(item).__name__}, which cannot be stored; "
            "use numbers, text, tensors, and lists and dicts of them"
        )

    text = json.dumps(outline(value, where))
    tensors[_OUTLINE] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return tensors


def unpack(tensors: Mapping[str, Any]) -> Any:
    def build(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        [(kind, content)] = item.items()
        match kind, content:
            case "tensor", name:
                return tensors[name]
            case "sparse", [indices, values, shape]:
                return torch.sparse_coo_tensor(
                    tensors[indices], tensors[values], shape, check_invariants=True
                )
            case "numpy", [name, scalar]:
                return tensors[name].numpy()[()] if scalar else tensors[name].numpy()
            case "dict", pairs:
                return {build(key): build(value) for key, value in pairs}
            case "deque", [parts, maxlen]:
                return deque(map(build, parts), maxlen)
        return _COLLECTIONS[kind](map(build, content))

    return build(json.loads(tensors[_OUTLINE].numpy().tobytes()))


def copied(value: Any, where: str) -> Any:
    """A deep copy on the CPU, which proves that `value` can be stored."""
    return unpack(pack(value, where))


def to_bytes(value: Any, where: str) -> bytes:
    return safetensors.torch.save(pack(value, where))


def from_bytes(data: bytes) -> Any:
    return unpack(safetensors.torch.load(data))
