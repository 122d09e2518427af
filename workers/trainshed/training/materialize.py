"""Gives memory and first values to a model that was built on the meta device.

No rank holds more of it than its own shards, and the tensors that one layer resets.
"""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from trainshed.components.initializers import Fill
from trainshed.torch_private import count_of_writes, reset_of
from trainshed.training.checkpoints.loading import some_of
from trainshed.training.tensors import local_shard, sharded_like
from trainshed_core.errors import JobError


@dataclass(frozen=True, slots=True)
class _Step:
    run: Callable[[], object]
    uses: list[str]
    sets: set[str]
    """Those of the tensors that it uses whose new values count."""


class MetaModel:
    """Call `allocate` just before the model is sharded, and `fill` after that.

    Until then, each meta tensor is a placeholder on the CPU with memory for one number.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        tensors = _tensors(model)
        self.names = {name for name, tensor in tensors.items() if tensor.is_meta}
        self._steps: list[_Step] = []
        self._unrepeatable: set[str] = set()
        if self.names:
            self._find_steps(tensors)
            for tensor in (tensor for tensor in tensors.values() if tensor.is_meta):
                placeholder = torch.empty((), dtype=tensor.dtype).expand(tensor.shape)
                if isinstance(tensor, nn.Parameter):
                    placeholder = nn.Parameter(placeholder, tensor.requires_grad)
                vars(placeholder).update(vars(tensor))
                torch.utils.swap_tensors(tensor, placeholder)  # Ties stay as they are.

    def __bool__(self) -> bool:
        return bool(self.names)

    @torch.no_grad()
    def _find_steps(self, tensors: dict[str, Tensor]) -> None:
        """Try each layer's reset on meta tensors, to see which it uses and how often it writes."""
        stand_ins = {name: _stand_in(tensor, "meta") for name, tensor in tensors.items()}
        names = {id(tensor): name for name, tensor in stand_ins.items()}
        with torch.random.fork_rng(devices=[]), _replaced(self._model, stand_ins):
            for prefix, reset in _resets(self._model):
                with _Spy() as spy:
                    reset()
                used = [names[key] for key in spy.seen if key in names]
                # A tied weight takes its values from the module that gives it its first name.
                self._steps.append(_Step(reset, used, {n for n in used if n.startswith(prefix)}))
        self._unrepeatable = {
            name
            for name in self.names
            if count_of_writes(tensors[name]) > count_of_writes(stand_ins[name])
        }

    def allocate(self) -> None:
        """Memory that is never written takes no room, so this costs nothing until it is filled."""
        tensors = _tensors(self._model)
        for name in self.names:
            tensors[name].data = torch.empty(tensors[name].shape, dtype=tensors[name].dtype)

    @torch.no_grad()
    def fill(self, fills: dict[str, Fill], loaded: Container[str]) -> None:
        """Set the tensors that no checkpoint has `loaded`. Every rank must call it.

        `fills` are the config's initializers. All ranks draw whole tensors from the same seed and
        keep their rows, so the weights do not depend on the device count.
        """
        tensors = _tensors(self._model)
        fills = {name: fill for name, fill in fills.items() if name not in loaded}
        wanted = {name for name in self.names if name not in loaded}
        if lost := sorted((wanted & self._unrepeatable) - fills.keys()):
            raise _unset(f"sets {some_of(lost)} outside any `reset_parameters()`, which is lost")
        unset, started = set(wanted), set[str]()
        steps = [replace(s, sets=s.sets & wanted) for s in self._steps if wanted & {*s.uses}]
        steps += [_Step(partial(self._apply, f, name), [name], {name}) for name, f in fills.items()]
        for step in steps:
            wholes = {
                name: _whole(tensors[name], blank=name in wanted and name not in started)
                for name in step.uses
            }
            with _replaced(self._model, wholes):
                step.run()
                now = _tensors(self._model)  # It may have put new tensors in their places.
            for name in step.sets:
                local_shard(tensors[name]).copy_(
                    local_shard(sharded_like(tensors[name], now[name]))
                )
                started.add(name)
                if not now[name].isnan().any():
                    unset.discard(name)
        if unset:
            raise _unset(f"leaves {some_of(sorted(unset))} without values")

    def _apply(self, fill: Fill, name: str) -> None:
        fill(name, self._model.get_parameter(name))


class _Spy(TorchFunctionMode):
    """Notes the tensors that are given to any function of torch."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, object] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= {id(value): value for value in (*args, *(kwargs or {}).values())}
        return function(*args, **(kwargs or {}))


def _resets(
    module: nn.Module, prefix: str = "", owner: Any = None
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each with the prefix of its module's names. Children come first, as constructors run.

    `owner` is the nearest model of transformers, whose hook `_init_weights` resets its modules.
    """
    if hasattr(module, "base_model_prefix") and hasattr(type(module), "_init_weights"):
        owner = module
    for name, child in module.named_children():
        yield from _resets(child, f"{prefix}{name}.", owner)
    if reset := reset_of(module):
        yield prefix, reset
    if owner is not None:
        yield prefix, partial(owner._init_weights, module)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _stand_in(tensor: Tensor, device: str) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _whole(tensor: Tensor, *, blank: bool) -> Tensor:
    """A copy on the CPU. A blank one is NaN, which shows whether anything has set it."""
    whole = _stand_in(tensor, "cpu")
    if blank:
        whole.fill_(math.nan if whole.is_floating_point() else 0)
    else:
        whole.copy_(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)
    return whole


@contextmanager
def _replaced(model: nn.Module, others: dict[str, Tensor]) -> Iterator[None]:
    """Inside, the model has these in place of its tensors of those names, and of their ties."""
    named = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    replacements = {id(tensor): others[name] for name, tensor in named if name in others}
    places = [
        (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], tensor)
        for name, tensor in named
        if id(tensor) in replacements
    ]
    for module, attribute, tensor in places:
        setattr(module, attribute, replacements[id(tensor)])
    try:
        yield
    finally:
        for module, attribute, tensor in places:
            setattr(module, attribute, tensor)


def _unset(fault: str) -> JobError:
    return JobError(
        f"model: the factory builds on the meta device, and {fault}. Set such weights in a "
        "`reset_parameters()` of their module, or with `initializer`"
    )
