"""`ema`: an exponential moving average of the trained weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from trainshed.torch_private import copy_each, lerp_each
from trainshed.training.modules import JobModules
from trainshed.training.tensors import gather_full, local_shard


class Ema:
    """As torch's `AveragedModel`: it starts from the first update, and leaves buffers as they are.

    With no decay it keeps nothing, and `applied` changes nothing.
    """

    def __init__(self, modules: JobModules, decay: float | None, rank: int) -> None:
        self._modules, self._decay, self._rank = modules, decay, rank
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
        """Every rank must call it. On rank 0 it is whole, and a copy."""
        averages = {name: gather_full(each, self._rank) for name, each in self._averages.items()}
        return {"started": self._started, "averages": averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._decay is None:
            return
        self._started = state["started"]
        for name, parameter in self._modules.named_parameters().items():
            if (average := state["averages"].get(name)) is None:
                continue
            if isinstance(parameter, DTensor):
                mesh, placements = parameter.device_mesh, parameter.placements
                average = distribute_tensor(average, mesh, placements, src_data_rank=None)
            self._averages[name] = average.to(parameter.device, copy=True)
