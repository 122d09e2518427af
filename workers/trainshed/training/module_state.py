"""What training changes in modules beside their `state_dict`, kept across a restart."""

from typing import Any

import torch
from torch import Tensor, nn

from trainshed.torch_private import buffer_slots
from trainshed.training.modules import JobModules
from trainshed.training.tensors import checksums, is_ordinary, overlapping
from trainshed_core.errors import JobError

MAX_TENSOR_BYTES = 1 << 20
"""A larger tensor outside the `state_dict` is taken for a cache that its module can fill again."""

_SIMPLE = (bool, int, float, str, type(None))


class ModuleState:
    """`requires_grad`, and attributes such as a dropout rate, a counter or a carried state.

    Only changes since the factory are stored. Attributes of one module may depend on each other,
    as a cache and its length do, so if one that has changed cannot be stored, none of them is.
    """

    def __init__(self, modules: JobModules, device: torch.device) -> None:
        self._modules, self._device = modules, device
        self._at_start = {
            name: {key: _mark(value) for key, value in _attributes(module).items()}
            for name, module in modules.named_modules().items()
        }
        self._trained_at_start = {n: p.requires_grad for n, p in modules.named_parameters().items()}

    def state_dict(self) -> dict[str, Any]:
        attributes = {}
        for name, module in self._modules.named_modules().items():
            before = self._at_start.get(name, {})
            changed = {
                key: value
                for key, value in _attributes(module).items()
                if key not in before or _mark(value) != before[key]
            }
            if changed and all(map(_can_store, changed.values())):
                attributes[name] = {
                    key: (value, isinstance(value, Tensor) and not value.is_cpu)
                    for key, value in changed.items()
                }
        parameters = self._modules.named_parameters()
        return {
            "attributes": attributes,
            "requires_grad": {
                name: parameter.requires_grad
                for name, parameter in parameters.items()
                if parameter.requires_grad != self._trained_at_start.get(name)
            },
            "overlapping": overlapping(parameters),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters, modules = self._modules.named_parameters(), self._modules.named_modules()
        then, now = state["overlapping"], overlapping(parameters)
        if pairs := [pair for pair in (*then, *now) if (pair in then) != (pair in now)]:
            raise JobError(
                f'model: whether "{pairs[0][0]}" and "{pairs[0][1]}" share memory changed while '
                "the job ran, which a restart cannot repeat. Tie weights in the factory, and "
                "change them in place"
            )
        for name, requires_grad in state["requires_grad"].items():
            parameters[name].requires_grad_(requires_grad)
        for name in state["attributes"].keys() & modules.keys():
            for key, (value, on_device) in state["attributes"][name].items():
                self._set(modules[name], key, value.to(self._device) if on_device else value)

    @staticmethod
    def _set(module: nn.Module, key: str, value: Any) -> None:
        old = getattr(module, key, None)
        if isinstance(value, Tensor) and isinstance(old, Tensor) and _may_be_view(old, value):
            old.copy_(value)
        else:
            setattr(module, key, value.clone() if isinstance(value, Tensor) else value)


def _may_be_view(old: Tensor, value: Tensor) -> bool:
    """A tensor that may be a view of a weight must stay one."""
    fits = (old.shape, old.dtype) == (value.shape, value.dtype)
    return fits and not old.requires_grad and 0 not in old.stride()


def _attributes(module: nn.Module) -> dict[str, Any]:
    transient = (name for name, persistent in buffer_slots(module).items() if not persistent)
    found = {**vars(module), **{name: getattr(module, name) for name in transient}}
    found.pop("training", None)
    return found


def _can_store(value: Any) -> bool:
    return type(value) in _SIMPLE or (is_ordinary(value) and value.nbytes <= MAX_TENSOR_BYTES)


def _mark(value: Any) -> object:
    """What is equal to an earlier mark only if the value has not changed."""
    if not _can_store(value):
        return id(value)
    if isinstance(value, Tensor):
        return value.shape, value.dtype, checksums([value])
    return type(value), value
