"""Picks the sync strategy, from the job and its devices alone and never from a timing."""

from collections.abc import Sequence

from torch import nn

from trainshed.components.base import OptimizerPlan
from trainshed.listener import Listener
from trainshed.training.group import Group
from trainshed.training.kernels import fast_paths_allowed
from trainshed.training.run import hooks
from trainshed.training.sync.base import Sync, sparse_parameters
from trainshed.training.sync.distributed import DistributedSync
from trainshed.training.sync.sharded import ShardedSync
from trainshed.training.sync.shared import SharedMemorySync
from trainshed_core.config import JobConfig


def choose_sync(
    model: nn.Module,
    group: Group,
    config: JobConfig,
    plan: OptimizerPlan,
    listeners: Sequence[Listener],
) -> Sync:
    if group.size == 1:
        return Sync(model, group)
    if shards(config, group):
        return ShardedSync(model, group)
    if _can_share_memory(model, group):
        # In fp16, a rank that found an overflow in its own slice alone would skip the update alone.
        may_slice = plan.elementwise and config.precision != "fp16"
        needs_whole = plan.clip_norm is not None or bool(hooks(listeners, "on_before_update"))
        shared = SharedMemorySync(model, group, may_slice=may_slice, needs_whole=needs_whole)
        if shared.connect():
            return shared
    return DistributedSync(model, group)


def shards(config: JobConfig, group: Group) -> bool:
    return config.sharding == "fsdp" and group.size > 1


def _can_share_memory(model: nn.Module, group: Group) -> bool:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return (
        group.device.type == "cpu"
        and group.one_host
        and fast_paths_allowed()
        and len({parameter.dtype for parameter in trained}) == 1
        and all(parameter.is_contiguous() for parameter in trained)
        and not sparse_parameters(model)
    )
