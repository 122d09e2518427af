"""What training changes in modules beside their `state_dict`, kept across a restart."""

from typing import Any

import torch
from torch import nn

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
from trainshed.training.tensors import overlapping
from trainshed_core.errors import JobError

_NEVER_STORED = frozenset([*vars(nn.Module()), "_output_capturing_hooks_installed"])
"""What every module has, and the flag without which transformers registers its hooks again."""

_Change = tuple[Encoded, bool]
"""An attribute's value, and whether it is the factory's object, changed in place."""


class ModuleState:
    """`requires_grad`, and attributes such as a dropout rate, a counter or a carried state.

    Only changes since the factory are stored.
    """

    def __init__(self, modules: JobModules, device: torch.device) -> None:
        self._modules, self._device = modules, device
        self._at_start = {
            name: {key: (value, mark(value)) for key, value in _attributes(holder).items()}
            for name, holder in modules.named_holders().items()
        }
        """Each attribute's first object, and the mark that it had."""
        self._trained_at_start = {n: p.requires_grad for n, p in modules.named_parameters().items()}

    def state_dict(self) -> dict[str, Any]:
        attributes, lost = {}, []
        for name, holder in self._modules.named_holders().items():
            stored, unstorable = self._changes(name, holder)
            if stored:
                attributes[name] = stored
            if is_of_job_code(type(holder)):
                lost += [f"{name}.{key}".lstrip(".") for key in unstorable]
        parameters = self._modules.named_parameters()
        return {
            "attributes": attributes,
            "lost": lost,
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
            if mark(value) != first_mark:
                try:
                    stored[key] = encode(value), value is first
                except UnstorableError:
                    unstorable.append(key)
        if unstorable:  # A flag may say that such an object has been made.
            stored = {k: v for k, v in stored.items() if not isinstance(getattr(holder, k), bool)}
        return stored, unstorable

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters, holders = self._modules.named_parameters(), self._modules.named_holders()
        then, now = state["overlapping"], overlapping(parameters)
        if pairs := [pair for pair in (*then, *now) if (pair in then) != (pair in now)]:
            raise JobError(
                f'model: whether "{pairs[0][0]}" and "{pairs[0][1]}" share memory changed while '
                "the job ran, which a restart cannot repeat. Tie weights in the factory, and "
                "change them in place"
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


def _attributes(holder: object) -> dict[str, Any]:
    if not isinstance(holder, nn.Module):
        return vars(holder)
    own = {key: value for key, value in vars(holder).items() if key not in _NEVER_STORED}
    transient = (name for name, persistent in buffer_slots(holder).items() if not persistent)
    return own | {name: getattr(holder, name) for name in transient}
