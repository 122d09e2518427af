"""`ema`: an exponential moving average of the trained weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainshed.torch_private import copy_each, lerp_each
from trainshed.training.modules import JobModules
from trainshed.training.tensors import local_shard, sharded_like


class Ema:
    """As torch's `AveragedModel`: it starts from the first update, and leaves buffers as they are.

    With no decay it keeps nothing, and `applied` changes nothing.
    """

    def __init__(self, modules: JobModules, decay: float | None) -> None:
        self._modules, self._decay = modules, decay
        self._averages: dict[str, Tensor] = {}
        self._started = self._in_use = False

    @property
    def enabled(self) -> bool:
        return self._decay is not None

    @torch.no_grad()
    def before_update(self) -> None:
        """Take in newly trained parameters. Having been constant, each is its own average."""
        if self._decay is None:
            return
        for name, parameter in self._modules.named_parameters().items():
            known = name in self._averages
            if (known and self._averages[name].shape != parameter.shape) or (
                parameter.requires_grad and not known
            ):
                kind = torch.promote_types(parameter.dtype, torch.float32)
                self._averages[name] = parameter.detach().to(kind, copy=True)

    @torch.no_grad()
    def after_updates(self, count: int) -> None:
        """Average in the present weights, as those of so many updates."""
        if self._decay is None:
            return
        averages, weights = self._pairs()
        if self._started:
            lerp_each(averages, weights, 1 - self._decay**count)
        else:
            copy_each(averages, weights)
        self._started = True

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights."""
        if self._in_use or not self._averages:
            yield
            return
        averages, weights = self._pairs()
        trained = [weight.clone() for weight in weights]
        copy_each(weights, averages)
        self._in_use = True
        try:
            yield
        finally:
            self._in_use = False
            copy_each(weights, trained)

    @torch.no_grad()
    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        parameters = self._modules.named_parameters()
        names = [name for name in self._averages if name in parameters]
        averages = [local_shard(self._averages[name]) for name in names]
        return averages, [local_shard(parameters[name]).data for name in names]

    def state_dict(self) -> dict[str, Any]:
        return {"started": self._started, "averages": dict(self._averages)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._decay is None:
            return
        self._started = state["started"]
        for name, parameter in self._modules.named_parameters().items():
            if (average := state["averages"].get(name)) is not None:
                mine = sharded_like(parameter, average)
                self._averages[name] = mine.to(parameter.device, copy=True)
