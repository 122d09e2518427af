"""`compile: true`: the model through `torch.compile`, and a small one on a GPU as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainshed.training.job_code import JobCode
from trainshed.training.kernels import fast_paths_allowed
from trainshed.training.modules import has_forward
from trainshed_core.config import JobConfig

MAX_GRAPHED_WEIGHTS = 50_000_000
"""A larger model keeps the GPU busy anyway, and has no memory to spare for a graph's buffers."""


def compiled(model: nn.Module, config: JobConfig, device: torch.device) -> Callable[..., Any]:
    """What to call in place of the model."""
    if not config.compile:
        return model
    if config.step:  # A step calls the model, or its parts, by itself.
        _compile_in_place(model)
        return model
    eager = torch.compile(model)
    if not suits_graphs(model, config, device):
        return eager
    graphed = torch.compile(model, mode="reduce-overhead")

    def call(*args: Any, **kwargs: Any) -> Any:
        # Each replay overwrites the last one's outputs, which evaluators and inference keep.
        if not torch.is_grad_enabled():
            return eager(*args, **kwargs)
        torch.compiler.cudagraph_mark_step_begin()
        return graphed(*args, **kwargs)

    return call


def _compile_in_place(module: nn.Module) -> None:
    if not has_forward(module):
        for child in module.children():
            _compile_in_place(child)
    else:
        module.compile()


def suits_graphs(model: nn.Module, config: JobConfig, device: torch.device) -> bool:
    """A graph is recorded for each shape, and a replay overwrites all tensors of the last one.

    So graphs are for built-in models, whose shapes are fixed, in jobs with no code that could keep
    a tensor, and whose gradients do not accumulate over several passes.
    """
    return (
        device.type == "cuda"
        and fast_paths_allowed()
        and not JobCode.of(config).anywhere
        and config.micro_batch_size is None
        and config.sharding == "none"
        and sum(parameter.numel() for parameter in model.parameters()) <= MAX_GRAPHED_WEIGHTS
    )
