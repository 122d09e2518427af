"""Changes to what the model and the optimizers run, which no checkpoint can hold."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod

from trainshed.torch_private import global_hooks, hooks_of
from trainshed.training.modules import JobModules
from trainshed_core.errors import JobError

_PUT_BACK_BY_THEIR_OWNERS = (
    "trainshed.training.",
    "torch.distributed.",
    "transformers.utils.output_capturing",
)
"""Hooks from these modules are registered again when they are needed."""

_Place = tuple[str, int | None]
"""Words for it, and the number of a hook."""


class CodeEdits:
    """Torch hooks, replaced functions and layers of another class, since the factories ran.

    A checkpoint lists them. After a restart, job code must make each again before it counts.
    """

    def __init__(
        self, modules: JobModules, optimizers: Mapping[str, torch.optim.Optimizer]
    ) -> None:
        self._modules, self._optimizers = modules, optimizers
        self._at_start = dict(self._code())
        self._missing = Counter[str]()
        """Those of the checkpoint that this attempt has not yet been seen to have."""

    def look(self) -> None:
        """Note which are back by now."""
        if self._missing:
            self._missing -= self._edits()

    def expect_all_back(self) -> None:
        if missing := self._missing and self._missing - self._edits():
            first, *others = sorted(missing)
            more = f" (and {len(others)} more)" if others else ""
            raise JobError(
                f"the job cannot go on from its checkpoint: job code had changed {first}{more}, "
                "and a restart builds the model and the optimizers anew. Make that change in the "
                "model's factory, or again in a listener's on_resume"
            )
        self._missing.clear()

    def state_dict(self) -> dict[str, int]:
        return dict(self._edits() | self._missing)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._missing = Counter(state)

    def _edits(self) -> Counter[str]:
        then, now = self._at_start, dict(self._code())
        return Counter(place[0] for place in then | now if then.get(place) != now.get(place))

    def _code(self) -> Iterator[tuple[_Place, object]]:
        yield from _hooks(global_hooks(), "torch")
        for name, holder in self._modules.named_holders().items():
            owner = f'"{name}"' if name else "the model"
            for key, value in vars(holder).items():
                if _is_own_function(holder, key, value):
                    yield (f"the function {key} of {owner}", None), value
            if isinstance(holder, nn.Module):
                yield (f"the class of {owner}", None), type(holder)
                yield from _hooks(hooks_of(holder), owner)
        for name, parameter in self._modules.named_parameters().items():
            yield from _hooks(hooks_of(parameter), f'"{name}"')
        for name, optimizer in self._optimizers.items():
            yield from _hooks(hooks_of(optimizer), f'the optimizer "{name}"')


def _hooks(tables: Mapping[str, Mapping[int, Any]], owner: str) -> Iterator[tuple[_Place, object]]:
    for kind, table in tables.items():
        for number, hook in table.items():
            function = hook.func if isinstance(hook, partial) else hook
            source = str(getattr(function, "__module__", ""))
            # Loading a pruned weight brings its hook back.
            if not (
                source.startswith(_PUT_BACK_BY_THEIR_OWNERS) or isinstance(hook, BasePruningMethod)
            ):
                yield (f"the {kind} of {owner}", number), True


def _is_own_function(holder: object, key: str, value: object) -> bool:
    """False for its class's method, which code that patches one for a while puts back."""
    if inspect.ismethod(value) and value.__self__ is holder:
        return value.__func__ is not getattr(type(holder), key, None)
    return inspect.isroutine(value) or isinstance(value, partial)
