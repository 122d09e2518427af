"""What modules and optimizers keep beside their `state_dict`, carried across a restart."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainshed.data.ranks import note
from trainshed.torch_private import buffer_slots
from trainshed.training.attributes import (
    Encoded,
    UnstorableError,
    decode,
    encode,
    is_of_job_code,
    mark,
)
from trainshed.training.checkpoints.loading import some_of
from trainshed.training.modules import JobModules
from trainshed.training.optimizer_parts import parts_of
from trainshed.training.tensors import is_ordinary, local_shard, overlapping
from trainshed_core.errors import JobError

_NEVER_STORED = frozenset([*vars(nn.Module()), "_output_capturing_hooks_installed"])
"""What every module has, and the flag without which transformers registers its hooks again."""

_OF_EVERY_OPTIMIZER = ("defaults", "state", "param_groups", "step")
"""A scheduler replaces `step`, and the others are stored with the optimizer."""

_Change = tuple[Encoded, bool]
"""An attribute's value, and whether it is the factory's object, changed in place."""


class ModuleState:
    """`requires_grad`, and attributes such as a dropout rate, a counter or a carried state.

    Only changes since the factory are stored. But a restart loads the weights before it builds the
    optimizers, so the tensors that those keep, such as copies of the weights, always are.
    """

    def __init__(
        self, modules: JobModules, optimizers: Mapping[str, Optimizer], device: torch.device
    ) -> None:
        self._modules, self._device = modules, device
        self._of_optimizers: dict[str, object] = {}
        for name, optimizer in optimizers.items():  # A fork may have one of another class.
            self._of_optimizers |= parts_of(optimizer, f"({name}: {type(optimizer).__name__})")
        self._at_start = {
            name: {key: (value, mark(value)) for key, value in _attributes(holder).items()}
            for name, holder in self._holders().items()
        }
        """Each attribute's first object, and the mark that it had."""
        self._trained_at_start = {n: p.requires_grad for n, p in modules.named_parameters().items()}

    def _holders(self) -> dict[str, object]:
        return self._modules.named_holders() | self._of_optimizers

    def state_dict(self) -> dict[str, Any]:
        attributes, lost, needed = {}, [], []
        for name, holder in self._holders().items():
            stored, unstorable = self._changes(name, holder)
            if stored:
                attributes[name] = stored
            if is_of_job_code(type(holder)):
                lost += [f"{name}.{key}".lstrip(".") for key in unstorable]
            if name in self._of_optimizers:
                needed += [f"{name}.{key}" for key in unstorable if _tensors_in(vars(holder)[key])]
        parameters = self._modules.named_parameters()
        return {
            "attributes": attributes,
            "lost": lost,
            "needed": needed,
            "requires_grad": {
                name: parameter.requires_grad
                for name, parameter in parameters.items()
                if parameter.requires_grad != self._trained_at_start.get(name)
            },
            "overlapping": overlapping(parameters),
        }

    def _changes(self, name: str, holder: object) -> tuple[dict[str, _Change], list[str]]:
        """The changed attributes that can be stored, and the names of the others."""
        before = self._at_start.get(name, {})
        stored, unstorable = {}, []
        for key, value in _attributes(holder).items():
            first, first_mark = before.get(key, (None, None))
            tensors = _tensors_in(value) if name in self._of_optimizers else []
            if tensors and self._has_weights(tensors):
                continue
            if tensors or mark(value) != first_mark:
                try:
                    stored[key] = encode(value), value is first
                except UnstorableError:
                    unstorable.append(key)
        if unstorable:  # A flag may say that such an object has been made.
            stored = {k: v for k, v in stored.items() if not isinstance(getattr(holder, k), bool)}
        return stored, unstorable

    def _has_weights(self, tensors: list[Tensor]) -> bool:
        """Whether one is a parameter or a view of one, which a copy must not replace."""
        weights = {_memory_of(p) for p in self._modules.named_parameters().values()}
        return any(_memory_of(tensor) in weights for tensor in tensors)

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters, holders = self._modules.named_parameters(), self._holders()
        then, now = state["overlapping"], overlapping(parameters)
        if pairs := [pair for pair in (*then, *now) if (pair in then) != (pair in now)]:
            raise JobError(
                f'model: whether "{pairs[0][0]}" and "{pairs[0][1]}" share memory changed while '
                "the job ran, which a restart cannot repeat. Tie weights in the factory, and "
                "change them in place"
            )
        if needed := state.get("needed"):
            raise JobError(
                f"the job cannot go on from its checkpoint, which cannot hold {some_of(needed)}. "
                "Keep an optimizer's tensors in its `state`, by parameter"
            )
        for name, requires_grad in state["requires_grad"].items():
            parameters[name].requires_grad_(requires_grad)
        for name in state["attributes"].keys() & holders.keys():
            holder = holders[name]
            for key, (encoded, in_place) in state["attributes"][name].items():
                old = getattr(holder, key, None) if in_place else None
                value = decode(encoded, old, self._device)
                if isinstance(holder, nn.Module):
                    setattr(holder, key, value)
                else:
                    vars(holder)[key] = value
        if state["lost"]:
            note(
                "A checkpoint cannot hold these attributes of the model, so they are as the "
                f"factory made them: {some_of(state['lost'])}. Keep what must last in tensors, "
                "numbers, lists and dicts."
            )


def _tensors_in(value: Any) -> list[Tensor]:
    items = value.values() if isinstance(value, dict) else value
    if isinstance(value, list | tuple | dict):
        return [tensor for item in items for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _memory_of(tensor: Tensor) -> int:
    local = local_shard(tensor)
    return local.untyped_storage().data_ptr() if is_ordinary(local) else id(tensor)


def _attributes(holder: object) -> dict[str, Any]:
    if isinstance(holder, Optimizer):
        items = vars(holder).items()
        return {k: v for k, v in items if k not in _OF_EVERY_OPTIMIZER and not k.endswith("_hooks")}
    if not isinstance(holder, nn.Module):
        return vars(holder)
    own = {key: value for key, value in vars(holder).items() if key not in _NEVER_STORED}
    transient = (name for name, persistent in buffer_slots(holder).items() if not persistent)
    return own | {name: getattr(holder, name) for name in transient}
