"""`sharding: fsdp`: weights, gradients and optimizer state are spread by torch's `fully_shard`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from trainshed.components.base import Scalar
from trainshed.training.group import Group
from trainshed.training.sync.base import Buffers, Sync, sparse_parameters
from trainshed.training.sync.distributed import stacked
from trainshed_core.errors import JobError

MIN_UNIT = 2**18
"""A block with fewer weights is gathered with the rest of the model, not by itself."""


class ShardedSync(Sync):
    def __init__(self, model: nn.Module, group: Group) -> None:
        _check(model)
        assert dist.group.WORLD is not None
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, group.device.type)
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        for prefix, unit in [*_units(model, "", uses), ("", model)]:
            sharded: Any = fully_shard(unit, mesh=self._mesh, reshard_after_forward=True)
            # The objective is divided by the global denominator already, so gradients just add up.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            if hasattr(sharded, "set_reduce_scatter_unused_params"):  # Not in older torch.
                sharded.set_reduce_scatter_unused_params(True, recurse=False)
            unit.register_forward_pre_hook(partial(self._watch_gathered, prefix))
        super().__init__(model, group)
        self._buffers = Buffers(model)
        self._watched: set[str] = set()
        self._used: set[str] = set()
        self._own_passes = 0

    def _watch_gathered(self, prefix: str, unit: nn.Module, inputs: Any) -> None:
        """FSDP gives unused parameters a gradient of zeros, so note which ones really get one."""
        if prefix not in self._watched:
            self._watched.add(prefix)
            for name, parameter in unit.named_parameters(prefix):
                if parameter.requires_grad and not isinstance(parameter, DTensor):
                    parameter.register_hook(partial(self._note_use, name))

    def _note_use(self, name: str, gradient: torch.Tensor) -> None:
        if self._own_passes >= 0:
            self._used.add(name)

    def passes(self, micro_batches: int) -> int:
        self._own_passes = micro_batches
        return int(max(self.sum(self.group.one_hot(micro_batches))))

    def before_backward(self, last: bool) -> None:
        self._own_passes -= 1

    def reduce(self, sums: list[Scalar], news: bool) -> tuple[list[Scalar], bool]:
        on_host = [float(number) for number in sums] if self.group.device.type == "cpu" else []
        tally = self.sum([*on_host, news, *(name in self._used for name in self.parameters)])
        any_news, *users = tally[len(on_host) :]
        self._used.clear()
        for parameter, count in zip(self.parameters.values(), users, strict=True):
            if not count:
                parameter.grad = None
        self.group.broadcast(self._buffers())
        if on_host:
            return [*tally[: len(on_host)]], any_news > 0
        return [*self.group.sum_tensor(stacked(sums, self.group.device)).unbind()], any_news > 0

    def gradients(self) -> list[torch.Tensor]:
        return [g.to_local() if isinstance(g, DTensor) else g for g in super().gradients()]

    def whole(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """One tensor at a time, so no device ever holds more than that beside its shards."""
        gathered = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
        return super().whole(gathered)

    def own_part(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        placements = self.parameters[name].placements  # type: ignore[attr-defined]
        return distribute_tensor(whole, self._mesh, placements, src_data_rank=None)


def _units(
    module: nn.Module, prefix: str, uses: Counter[nn.Parameter]
) -> Iterator[tuple[str, nn.Module]]:
    """The large blocks in the outermost lists of layers, unless tied to a weight outside them."""
    for name, child in module.named_children():
        path = f"{prefix}.{name}" if prefix else name
        is_block = isinstance(module, nn.ModuleList | nn.Sequential)
        if not is_block or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            yield from _units(child, path, uses)
            continue
        inside = Counter(p for _, p in child.named_parameters(remove_duplicate=False))
        tied = any(uses[parameter] != count for parameter, count in inside.items())
        if not tied and sum(parameter.numel() for parameter in inside) >= MIN_UNIT:
            yield path, child


def _check(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise JobError(
                f'sharding: fsdp cannot split "{name}", which is a single number; '
                "give it the shape (1,), or set `sharding: none`"
            )
    if sparse_parameters(model):
        raise JobError(
            "sharding: fsdp cannot sum sparse gradients; "
            "build the embeddings with sparse=False, or set `sharding: none`"
        )
