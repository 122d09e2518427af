"""Logs the gradient's norm, and how far an update moves the weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

from trainshed.listener import Listener, Run
from trainshed_core.at import At
from trainshed_core.config.listeners import GradientStatsConfig


class GradientStats(Listener):
    def __init__(self, config: GradientStatsConfig) -> None:
        self._every = config.every_iterations
        self._before: list[tuple[Tensor, Tensor]] = []

    @torch.no_grad()
    def on_before_update(self, run: Run, at: At) -> None:
        # Ranks hold the same numbers, unless each holds a shard and the norms need them all.
        if at.iteration % self._every or (run.rank and run.config.sharding == "none"):
            return
        trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
        self._before = [(parameter, parameter.clone()) for parameter in trained]
        norm = _norm(parameter.grad for parameter in trained if parameter.grad is not None)
        if run.rank == 0:
            run.log("gradient_norm", norm)

    @torch.no_grad()
    def on_batch_end(self, run: Run, at: At) -> None:
        if not self._before:
            return
        pairs, self._before = self._before, []
        size = _norm(old for _, old in pairs)
        step = _norm(old.sub_(new) for new, old in pairs)
        if run.rank == 0:
            run.log("update_ratio", step / size)


def _norm(tensors: Iterable[Tensor]) -> Tensor:
    dense = [each.coalesce().values() if each.is_sparse else each for each in tensors]
    norm = torch.nn.utils.get_total_norm(dense)
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm
