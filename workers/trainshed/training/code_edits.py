"""Changes to what the model and the optimizers run, which no checkpoint can hold."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod

from trainshed.torch_private import COMPILED_CALL, global_hooks, hooks_of, uncompiled
from trainshed.training.modules import JobModules
from trainshed_core.errors import JobError

_NEVER_MISSED = (
    # These register their hooks again when they need them.
    "trainshed.training.",
    "torch.distributed.",
    "transformers.utils.output_capturing",
    # Gradient checkpointing changes no result.
    "torch.utils.checkpoint",
    "transformers.modeling_utils",
)
"""The modules whose hooks and functions do not count."""


class CodeEdits:
    """Torch hooks, replaced functions and layers of another class, since the factories ran.

    A checkpoint lists them. After a restart, job code must make each again before it counts.
    """

    def __init__(
        self, modules: JobModules, optimizers: Mapping[str, torch.optim.Optimizer]
    ) -> None:
        self._modules, self._optimizers = modules, optimizers
        self._originals = list(self._code())
        """Kept so that no other object gets the id of one."""
        self._at_start = self._identities()
        self._missing = Counter[str]()
        """Those of the checkpoint that this attempt has not yet been seen to have."""
        self._of_validation = Counter[str]()
        """Those that first appeared in a validation's batches, and so may wait for the next."""

    def look(self) -> None:
        """Note which are back by now."""
        if self._missing:
            self._missing -= self._edits()

    def expect_back(self) -> None:
        """Call after the first update."""
        self.look()
        _expect_none(self._missing - self._of_validation)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """All must be back by its end."""
        before = self._edits()
        try:
            yield
        finally:
            after = self._edits()
            self._of_validation |= after - before
        _expect_none(self._missing - after)
        self._missing.clear()

    def state_dict(self) -> dict[str, dict[str, int]]:
        return {
            "edits": dict(self._edits() | self._missing),
            "of_validation": dict(self._of_validation),
        }

    def load_state_dict(self, state: dict[str, dict[str, int]]) -> None:
        self._missing = Counter(state["edits"])
        self._of_validation = Counter(state["of_validation"])

    def _edits(self) -> Counter[str]:
        """By place, how much was added or removed. What was put back as it was is no edit."""
        then, now = self._at_start, self._identities()
        return Counter(place for place, *_ in ((then - now) + (now - then)).elements())

    def _identities(self) -> Counter[tuple[str, int, int]]:
        """A bound method is made anew at each look-up, so it is known by its two parts."""
        return Counter(
            (place, id(code.__func__), id(code.__self__))
            if inspect.ismethod(code)
            else (place, id(code), 0)
            for place, code in self._code()
        )

    def _code(self) -> Iterator[tuple[str, object]]:
        """Each piece, after words for its place."""
        yield from _hooks(global_hooks(), "torch")
        for name, holder in self._modules.named_holders().items():
            owner = f'"{name}"' if name else "the model"
            for key, value in vars(holder).items():
                is_function = inspect.isroutine(value) or isinstance(value, partial)
                if is_function and _counts(value) and not _is_usual(holder, key, value):
                    yield f"the function {key} of {owner}", uncompiled(value)
            if isinstance(holder, nn.Module):
                yield f"the class of {owner}", type(holder)
                yield from _hooks(hooks_of(holder), owner)
        for name, parameter in self._modules.named_parameters().items():
            yield from _hooks(hooks_of(parameter), f'"{name}"')
        for name, optimizer in self._optimizers.items():
            yield from _hooks(hooks_of(optimizer), f'the optimizer "{name}"')


def _expect_none(missing: Counter[str]) -> None:
    if missing:
        first, *others = sorted(missing)
        more = f" (and {len(others)} more)" if others else ""
        raise JobError(
            f"the job cannot go on from its checkpoint: job code had changed {first}{more}, "
            "and a restart builds the model and the optimizers anew. Make that change in the "
            "model's factory, or again in a listener's on_resume"
        )


def _hooks(tables: Mapping[str, Mapping[int, Any]], owner: str) -> Iterator[tuple[str, object]]:
    for kind, table in tables.items():
        yield from ((f"the {kind} of {owner}", hook) for hook in table.values() if _counts(hook))


def _counts(code: object) -> bool:
    function = code.func if isinstance(code, partial) else code
    source = str(getattr(function, "__module__", ""))
    # Loading a pruned weight brings its hook back.
    return not (source.startswith(_NEVER_MISSED) or isinstance(code, BasePruningMethod))


def _is_usual(holder: Any, key: str, value: object) -> bool:
    """Whether the holder runs this anyway: a method that was compiled, or patched and put back."""
    method = uncompiled(value)
    if not inspect.ismethod(method):
        return False
    if key == COMPILED_CALL:
        return True
    if hasattr(type(holder), key):
        return method.__self__ is holder and method.__func__ is getattr(type(holder), key)
    with suppress(AttributeError):  # A wrapper such as PEFT's looks it up in what it wraps.
        return bool(type(holder).__getattr__(holder, key) == method)
    return False
