"""`compile: true`: the model through `torch.compile`, and a small one on a GPU as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainshed.training.kernels import fast_paths_allowed
from trainshed_core.config import JobConfig

MAX_GRAPHED_WEIGHTS = 50_000_000
"""A larger model keeps the GPU busy anyway, and has no memory to spare for a graph's buffers."""


def compiled(model: nn.Module, config: JobConfig, device: torch.device) -> Callable[..., Any]:
    """What to call in place of the model."""
    if not config.compile:
        return model
    plain = torch.compile(model)
    if not suits_graphs(model, config, device):
        return plain
    graphed = torch.compile(model, mode="reduce-overhead")

    def call(*args: Any, **kwargs: Any) -> Any:
        # Each replay overwrites the last one's outputs, which evaluators and inference keep.
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        torch.compiler.cudagraph_mark_step_begin()
        return graphed(*args, **kwargs)

    return call


def suits_graphs(model: nn.Module, config: JobConfig, device: torch.device) -> bool:
    """A replay also overwrites the gradients, so they must not accumulate over several."""
    return (
        device.type == "cuda"
        and fast_paths_allowed()
        and config.micro_batch_size is None
        and config.sharding == "none"
        and sum(parameter.numel() for parameter in model.parameters()) <= MAX_GRAPHED_WEIGHTS
    )
