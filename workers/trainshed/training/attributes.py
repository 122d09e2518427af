"""The values that modules keep outside their `state_dict`, as a checkpoint can hold them."""

import random
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainshed.training.packing import copy_to_cpu
from trainshed.training.tensors import is_ordinary

Encoded = tuple[str, Any]
"""A kind of value, and its content."""

RandomGenerator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_SIMPLE = (bool, int, float, str, type(None))
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_MAX_DEPTH = 4


class UnstorableError(Exception):
    """The value is, or holds, an object that only its own code could rebuild."""


def encode(value: Any, depth: int = 0) -> Encoded:
    """Its tensors and arrays are the value's own, not copies."""
    kind = type(value)
    if kind in _SIMPLE:
        return "simple", value
    if kind is Tensor and is_ordinary(value):
        return "tensor" if value.is_cpu else "device tensor", value
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        return "array", value
    if is_generator(value):
        return "generator", _generator_state(value)
    if depth == _MAX_DEPTH:
        raise UnstorableError
    if kind in _MAPPINGS:
        return "dict", [(encode(k, depth + 1), encode(v, depth + 1)) for k, v in value.items()]
    if kind is deque:
        return "deque", [encode(item, depth + 1) for item in (value.maxlen, *value)]
    if kind in _SEQUENCES.values():
        return kind.__name__, [encode(item, depth + 1) for item in value]
    raise UnstorableError


def decode(encoded: Encoded, old: Any, device: torch.device) -> Any:
    """The value. Where it can be, that is `old` refilled: it may be shared, or a weight's view."""
    kind, content = encoded
    if kind == "simple":
        return content
    if kind == "array":
        return content.copy()
    if kind == "generator":
        return _with_state(old, *content)
    if kind in ("tensor", "device tensor"):
        if _can_take(old, content):
            return old.copy_(content)
        return content.to(device if kind == "device tensor" else "cpu", copy=True)
    if kind == "dict":
        pairs = {decode(key, None, device): decode(item, None, device) for key, item in content}
        return refill(old, pairs) if isinstance(old, dict) else pairs
    items = [decode(item, None, device) for item in content]
    new = deque(items[1:], items[0]) if kind == "deque" else _SEQUENCES[kind](items)
    return refill(old, new) if type(old) is type(new) and not isinstance(new, tuple) else new


def mark(value: Any) -> object:
    """What is equal to an earlier mark only if the value has not changed."""
    try:
        return _digest(encode(value))
    except UnstorableError:
        return id(value)


def is_generator(value: Any) -> bool:
    """Whether it is a random generator that has a state."""
    return isinstance(value, RandomGenerator) and not isinstance(value, random.SystemRandom)


def refill(container: Any, items: Any) -> Any:
    """Give a dict, a set, a list or a deque the items of another."""
    container.clear()
    if isinstance(container, dict | set):
        container.update(items)
    else:
        container.extend(items)
    return container


def is_of_job_code(kind: type) -> bool:
    """Whether the job defines the class, rather than Python or an installed package."""
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("trainshed", "trainshed_core"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def _digest(content: Any) -> object:
    if isinstance(content, Tensor):
        data = copy_to_cpu(content.resolve_conj()).reshape(-1).view(torch.uint8)
        return content.shape, content.dtype, zlib.crc32(data.numpy().data)
    if isinstance(content, np.ndarray):
        return content.shape, content.dtype, zlib.crc32(content.tobytes())
    if isinstance(content, dict):
        return _digest(list(content.items()))
    if isinstance(content, tuple | list):
        return tuple(map(_digest, content))
    return repr(content)


def _can_take(old: Any, value: Tensor) -> bool:
    if not is_ordinary(old) or (old.shape, old.dtype) != (value.shape, value.dtype):
        return False
    return not old.requires_grad and 0 not in old.stride()


def _generator_state(generator: RandomGenerator) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state()
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return "legacy numpy", generator.get_state(legacy=False)
    return "python", generator.getstate()


def _with_state(old: Any, kind: str, state: Any) -> RandomGenerator:
    """A generator in that state: `old`, unless the module had not made it yet."""
    generator = old if is_generator(old) else None
    new: Any
    if kind == "python":
        new = generator or random.Random()
        new.setstate(state)
    elif kind == "numpy":
        new = generator or np.random.Generator(getattr(np.random, state["bit_generator"])())
        new.bit_generator.state = state
    elif kind == "legacy numpy":
        new = generator or np.random.RandomState()
        new.set_state(state)
    else:
        new = generator or torch.Generator(kind)
        new.set_state(state.clone())
    return new  # type: ignore[no-any-return]
