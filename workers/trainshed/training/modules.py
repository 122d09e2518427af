"""The job's modules: its model, and its loss where that is one. Job code may change either."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from trainshed.step import Step
from trainshed.torch_private import buffer_slots, hooks_of
from trainshed.training.attributes import decode, encode, is_generator, is_of_job_code, refill
from trainshed.training.tensors import is_ordinary, local_shard

LOSS_PREFIX = "(loss)"
"""Begins the names of the loss's own parameters and buffers."""


class JobModules:
    """Finds parameters and buffers anew at each call."""

    def __init__(
        self, model: nn.Module, loss: nn.Module | None = None, step: Step | None = None
    ) -> None:
        self.model, self.loss, self._step = model, loss, step

    def _roots(self) -> Iterator[tuple[str, nn.Module]]:
        yield "", self.model
        if self.loss is not None:
            yield LOSS_PREFIX, self.loss

    def named_modules(self) -> dict[str, nn.Module]:
        return {
            name: module
            for prefix, root in self._roots()
            for name, module in root.named_modules(prefix=prefix)
        }

    def named_holders(self) -> dict[str, object]:
        """The modules, and the plain objects of the job's own that their attributes lead to."""
        holders: list[tuple[str, object]] = list(self.named_modules().items())
        seen = set()
        for name, holder in holders:  # It grows as it is read.
            for key, value in vars(holder).items():
                if id(value) not in seen and is_plain_object(value):
                    seen.add(id(value))
                    holders.append((f"{name}.{key}".lstrip("."), value))
        return dict(holders)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Each once, under its first name."""
        names: dict[nn.Parameter, str] = {}
        for prefix, root in self._roots():
            for name, parameter in root.named_parameters(prefix):
                names.setdefault(parameter, name)
        return {name: parameter for parameter, name in names.items()}

    def named_buffers(self) -> dict[str, Tensor]:
        """The dense ones that belong to a `state_dict`."""
        return {
            f"{path}.{name}" if path else name: buffer
            for path, module in self.named_modules().items()
            for name, persistent in buffer_slots(module).items()
            if persistent and is_ordinary(buffer := getattr(module, name))
        }

    def named_tensors(self) -> dict[str, Tensor]:
        return {**self.named_parameters(), **self.named_buffers()}

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Undo all that happens to the modules inside: to tensors, modes and other attributes.

        The step's attributes go back too, since they may say what it has done to the modules.
        """
        holders = [*self.named_holders().values(), *([self._step] if self._step else [])]
        attributes = [(vars(each), dict(vars(each))) for each in holders]
        values = [value for _, saved in attributes for value in saved.values()]
        containers = [(x, copy(x)) for x in values if isinstance(x, list | dict | set | deque)]
        generators = [(x, encode(x)) for x in values if is_generator(x)]
        tensors = {x for x in values if is_ordinary(x)}
        for _, root in self._roots():
            tensors.update(root.parameters(), root.buffers())
        hooks = [(x, {n for table in hooks_of(x).values() for n in table}) for x in tensors]
        with torch.no_grad():
            contents = [
                (tensor, tensor.data, local.to("cpu", copy=True))
                for tensor in tensors
                if is_ordinary(local := local_shard(tensor))
            ]
        try:
            yield
        finally:
            for container, saved in (*attributes, *containers):
                if not _same_items(container, saved):
                    refill(container, saved)
            for tensor, kept in hooks:
                for table in hooks_of(tensor).values():
                    refill(table, {number: table[number] for number in table if number in kept})
            for generator, state in generators:
                decode(state, generator, torch.device("cpu"))
            with torch.no_grad():
                for tensor, data, content in contents:
                    _put_back(tensor, data, content)


def is_plain_object(value: object) -> bool:
    if isinstance(value, nn.Module | Tensor | type | torch.optim.Optimizer):
        return False
    is_own = isinstance(value, SimpleNamespace | Namespace) or is_of_job_code(type(value))
    return is_own and hasattr(value, "__dict__")


def _same_items(container: Any, saved: Any) -> bool:
    def ids(items: Any) -> list[int]:
        return [*map(id, items), *map(id, items.values() if isinstance(items, dict) else ())]

    return ids(container) == ids(saved)


def _put_back(tensor: Tensor, data: Tensor, content: Tensor) -> None:
    if is_ordinary(tensor):
        tensor.data = data  # Undoes a resize, or the giving of other memory.
    local = local_shard(tensor).data
    if 0 not in local.stride():  # Nothing can be written to an expanded tensor.
        local.copy_(content)


def has_forward(module: nn.Module) -> bool:
    """False for a mere container, such as a `ModuleDict`."""
    return type(module).forward is not nn.Module.forward


def set_buffer(root: nn.Module, path: str, value: Tensor) -> None:
    """Put `value` in the place of a buffer that is None, of another shape, or not there yet."""
    parent, _, name = path.rpartition(".")
    root.get_submodule(parent).register_buffer(name, value)
