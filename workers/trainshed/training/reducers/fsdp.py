"""`sharding: fsdp`: weights, gradients and optimizer state are spread by torch's `fully_shard`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainshed.components.base import Scalar
from trainshed.components.networks import Cnn, Mlp
from trainshed.training.collectives import Collectives
from trainshed.training.modules import JobModules
from trainshed.training.reducers.base import Parameters, Reducer, sparse_parameters, stacked
from trainshed.training.tensors import local_shard, overlapping
from trainshed_core.errors import JobError

MIN_UNIT = 2**18
"""A block with fewer weights is gathered with the rest of the model, not by itself."""


def handles_unused_parameters() -> bool:
    """Before torch 2.13, FSDP mixes up the gradients where only some ranks use a parameter."""
    return hasattr(FSDPModule, "set_reduce_scatter_unused_params")


class ShardedModel:
    """Shards a model in place, and notes which of its parameters each backward pass reaches."""

    def __init__(
        self, model: nn.Module, collectives: Collectives, half: torch.dtype | None
    ) -> None:
        """`half` is the type that the model computes in, and so the one that it is gathered in."""
        self._model = model
        _check(model)
        assert dist.group.WORLD is not None
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, collectives.device.type)
        self.reached: set[str] = set()
        self._hooked: set[str] = set()
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        if half:
            for prefix, norm in _fp32_norms(model, collectives.device):
                self._shard(prefix, norm, MixedPrecisionPolicy())
        # Left to autocast, each block's 16-bit copy would be kept whole until the backward pass.
        policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
        for prefix, unit in [*_units(model, "", uses), ("", model)]:
            self._shard(prefix, unit, policy)
        self._storages = self._find_storages()

    def _shard(self, prefix: str, unit: nn.Module, policy: MixedPrecisionPolicy) -> None:
        own = {name for name, p in unit.named_parameters(prefix) if not isinstance(p, DTensor)}
        sharded: Any = fully_shard(
            unit, mesh=self._mesh, reshard_after_forward=True, mp_policy=policy
        )
        # The objective is divided by the global denominator already, so gradients just add up.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if handles_unused_parameters():
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
        unit.register_forward_pre_hook(partial(self._watch_gathered, prefix, own))

    def _watch_gathered(self, prefix: str, own: set[str], unit: nn.Module, inputs: Any) -> None:
        """FSDP gives unused parameters a gradient of zeros, so note which ones really get one."""
        if own <= self._hooked:
            return
        for name, parameter in unit.named_parameters(prefix):
            if name in own and name not in self._hooked and parameter.requires_grad:
                self._hooked.add(name)
                parameter.register_hook(partial(self._note_reached, name))

    def _note_reached(self, name: str, gradient: torch.Tensor) -> None:
        self.reached.add(name)

    @torch.no_grad()
    def _find_storages(self) -> dict[str, tuple[torch.UntypedStorage, torch.UntypedStorage]]:
        """Assigning to a `DTensor`'s `.data` changes the first, and leaves its shard as it was."""
        parameters = self._model.named_parameters()
        return {n: (p.untyped_storage(), local_shard(p).untyped_storage()) for n, p in parameters}

    def expect_same_memory(self) -> None:
        """FSDP goes on gathering the shards that it made, whatever has taken their place."""
        for name, storages in self._find_storages().items():
            if self._storages.get(name) != storages:
                raise _cannot(f'follow "{name}", which was added or replaced', "change it in place")


class FsdpReducer(Reducer):
    """FSDP reduces the gradients in the backward pass. This removes those that nobody earned."""

    def __init__(
        self, parameters: Parameters, collectives: Collectives, sharded: ShardedModel
    ) -> None:
        super().__init__(parameters, collectives)
        self._sharded = sharded
        self._used: set[str] = set()
        self._pass_counts = False
        """Whether the rows of the backward pass under way count."""

    def before_backward(self, *, last: bool, dummy: bool) -> None:
        self.after_backward()
        self._pass_counts = not dummy

    def after_backward(self) -> None:
        if self._pass_counts:
            self._used |= self._sharded.reached
        self._sharded.reached.clear()

    def reduce(self, sums: list[Scalar], flag: bool) -> tuple[list[Scalar], bool]:
        collectives = self.collectives
        on_host = [float(number) for number in sums] if collectives.device.type == "cpu" else []
        tally = collectives.sum([*on_host, flag, *(name in self._used for name in self.parameters)])
        flagged, *users = tally[len(on_host) :]
        self._used.clear()
        for parameter, count in zip(self.parameters.values(), users, strict=True):
            if not count:
                parameter.grad = None
        if on_host:
            return [*tally[: len(on_host)]], flagged > 0
        return [*collectives.sum_tensor(stacked(sums, collectives.device)).unbind()], flagged > 0

    def gradients(self) -> list[torch.Tensor]:
        return [local_shard(gradient) for gradient in super().gradients()]


def _fp32_norms(model: nn.Module, device: torch.device) -> Iterator[tuple[str, nn.Module]]:
    """The normalisation layers that fail on 16-bit weights beside fp32 statistics or inputs."""
    uncast = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm) if device.type == "cpu" else ()
    for name, module in model.named_modules():
        has_weights = next(module.parameters(), None) is not None
        if name and has_weights and (hasattr(module, "running_mean") or isinstance(module, uncast)):
            yield name, module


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
        found = (p for _, p in child.named_parameters(remove_duplicate=False))
        inside = Counter(p for p in found if not isinstance(p, DTensor))
        tied = any(uses[parameter] != count for parameter, count in inside.items())
        if inside and not tied and sum(parameter.numel() for parameter in inside) >= MIN_UNIT:
            yield path, child


def _check(model: nn.Module) -> None:
    if not (handles_unused_parameters() or isinstance(model, Mlp | Cnn)):
        raise _cannot(
            "train a model of your own before torch 2.13, as it could leave a parameter unused",
            "upgrade torch",
        )
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if parameter.ndim == 0:
            raise _cannot(f'split "{name}", which is a single number', "give it the shape (1,)")
        if not parameter.is_contiguous():
            raise _cannot(f'split "{name}", which is not contiguous', "make it so")
    types = {p.dtype: name for name, p in reversed(parameters.items()) if p.requires_grad}
    if len(types) > 1:
        found = " and ".join(f'"{name}" in {dtype}' for dtype, name in types.items())
        raise _cannot(f"train weights of several types, such as {found}", "give them one type")
    if any(parameter.requires_grad for parameter in sparse_parameters(model)):
        raise _cannot("sum sparse gradients", "build the embeddings with sparse=False")
    for first, second in overlapping(parameters):
        raise _cannot(
            f'keep "{first}" and "{second}" in the same memory',
            "tie them as one parameter, with `a.weight = b.weight`",
        )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise _cannot(f'keep what max_norm does to the weights of "{name}"', "leave that out")


def check_loss(modules: JobModules) -> None:
    if len(modules.named_parameters()) > len([*modules.model.parameters()]):
        raise _cannot("train the loss's own parameters", "put them in the model")


def _cannot(what: str, remedy: str) -> JobError:
    return JobError(f"sharding: fsdp cannot {what}; {remedy}, or set `sharding: none`")
