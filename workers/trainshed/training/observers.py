"""Lets quantization's observers see the rows of all ranks, as they do on one device."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainshed.training.collectives import Collectives
from trainshed_core.config import JobConfig


class SharedObservers:
    """Each observer of activations is shown the range over all ranks, in place of its own input.

    So all ranks must make each forward pass together, with a dummy batch if they have no rows.
    """

    def __init__(self, quantizers: dict[str, nn.Module], collectives: Collectives) -> None:
        self._quantizers, self._collectives = quantizers, collectives
        self._paused: set[nn.Module] = set()

    @contextmanager
    def forward_pass(self, *, dummy: bool) -> Iterator[None]:
        """The hooks last only for the pass, so job code may still copy or convert its model."""
        with ExitStack() as hooks:
            for name, quantizer in self._quantizers.items():
                observe = partial(self._observe, name, dummy)
                hooks.enter_context(quantizer.register_forward_pre_hook(observe))
                hooks.enter_context(quantizer.register_forward_hook(self._resume))
            yield
        self._collectives.check_in("the end of the model's forward pass")

    @torch.no_grad()
    def _observe(self, name: str, dummy: bool, quantizer: Any, inputs: tuple[Tensor, ...]) -> None:
        if not quantizer.observer_enabled[0]:
            return
        values, collectives = inputs[0], self._collectives
        own = (math.inf, -math.inf) if dummy or not values.numel() else values.aminmax()
        collectives.check_in(f'the quantization observer "{name}"')
        lows, highs = (collectives.gather_number(float(end)) for end in own)
        if min(lows) <= max(highs):
            quantizer.forward(values.new_tensor([min(lows), max(highs)]))
        quantizer.disable_observer()
        self._paused.add(quantizer)

    def _resume(self, quantizer: Any, inputs: Any, output: Any) -> None:
        if quantizer in self._paused:
            self._paused.remove(quantizer)
            quantizer.enable_observer()


def share_observers(
    model: nn.Module, config: JobConfig, collectives: Collectives
) -> SharedObservers | None:
    """None where the model has no such observers, or the ranks do not call it together."""
    if collectives.size == 1 or config.step or config.sync.every_iterations > 1:
        return None
    quantizers = {
        name: module
        for name, module in model.named_modules()
        if _observes_a_range(module) and not name.endswith("weight_fake_quant")
    }
    return SharedObservers(quantizers, collectives) if quantizers else None


def _observes_a_range(module: Any) -> bool:
    """By class names, since `torch.ao` is deprecated and may not be there to import."""
    return _is_a(module, "FakeQuantize") and _is_a(module.activation_post_process, "MinMaxObserver")


def _is_a(thing: object, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)
