"""The job's modules: its model, and its loss where that is one. Job code may change either."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

import torch
from torch import Tensor, nn

from trainshed.torch_private import buffer_slots
from trainshed.training.tensors import is_ordinary, local_shard

LOSS_PREFIX = "(loss)"
"""Begins the names of the loss's own parameters and buffers."""


class JobModules:
    """Finds parameters and buffers anew at each call."""

    def __init__(self, model: nn.Module, loss: nn.Module | None = None) -> None:
        self.model, self.loss = model, loss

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
        """Undo all that happens to the modules inside: to tensors, modes and other attributes."""
        attributes = [(vars(m), dict(vars(m))) for m in self.named_modules().values()]
        values = [value for _, saved in attributes for value in saved.values()]
        containers = [(x, copy(x)) for x in values if isinstance(x, list | dict | set)]
        tensors = {x for x in values if is_ordinary(x)}
        for _, root in self._roots():
            tensors.update(root.parameters(), root.buffers())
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
                _refill(container, saved)
            with torch.no_grad():
                for tensor, data, content in contents:
                    _put_back(tensor, data, content)


def _refill(container: object, saved: object) -> None:
    if isinstance(container, list):
        container[:] = saved  # type: ignore[call-overload]
    elif isinstance(container, set | dict) and not _same_items(container, saved):
        container.clear()
        container.update(saved)  # type: ignore[call-overload,arg-type]


def _same_items(container: set[object] | dict[object, object], saved: object) -> bool:
    if isinstance(container, dict) and isinstance(saved, dict):
        same_keys = list(container) == list(saved)
        return same_keys and all(value is saved[key] for key, value in container.items())
    return container == saved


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
