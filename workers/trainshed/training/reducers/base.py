"""The interface of all gradient reducers. By itself it serves a single device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trainshed.components.base import Scalar
from trainshed.training.collectives import Collectives
from trainshed.training.tensors import Rows, sharded_like

Parameters = dict[str, nn.Parameter]
OptimizerState = dict[str, dict[str, Any]]
"""The optimizer's state for each parameter, by the parameter's name."""


class Reducer:
    """Sums the gradients of one optimizer's parameters over the ranks.

    Every rank calls the same methods in the same order, whether or not it has rows:
    `before_backward` and a backward pass for each micro-batch, `after_backward`, `reduce`,
    `before_step`, the optimizer's step, `after_step`. When the parameters change, the reducer is
    closed and a new one takes its place.
    """

    def __init__(self, parameters: Parameters, collectives: Collectives) -> None:
        self.parameters, self.collectives = parameters, collectives

    def before_backward(self, *, last: bool, dummy: bool) -> None:
        """`last`: this pass completes the rank's gradients. `dummy`: its rows do not count."""

    def after_backward(self) -> None:
        """Start what the backward pass has not, so that all ranks are at the same collective."""

    def reduce(self, sums: list[Scalar], flag: bool) -> tuple[list[Scalar], bool]:
        """Sum the gradients. Returns `sums` summed likewise, and whether any rank has `flag`.

        A parameter that no rank used keeps no gradient.
        """
        return sums, flag

    def gradients(self) -> list[torch.Tensor]:
        """The summed gradients that this rank holds."""
        return [p.grad for p in self.parameters.values() if p.grad is not None]

    def optimized(self, name: str) -> torch.Tensor | None:
        """What this rank's optimizer updates of a parameter: all of it, a part, or nothing."""
        return self.parameters[name]

    def before_step(self) -> None:
        """Called once the gradients are final."""

    def after_step(self) -> None:
        """Bring every rank's weights up to date."""

    def gather_state(self, state: Mapping[str, Mapping[str, Any]]) -> OptimizerState:
        """On rank 0, the state as an optimizer of whole parameters has it. It need be no copy."""
        return {name: dict(entries) for name, entries in state.items()}

    def local_shard(self, name: str, full: Rows) -> torch.Tensor:
        """A copy of the part that goes with `optimized(name)`, of a tensor in that one's shape."""
        part = sharded_like(self.parameters[name], full)
        return part.clone() if part is full else part

    def close(self) -> None:
        """Remove its hooks and free its memory."""


def sparse_parameters(model: nn.Module) -> set[torch.Tensor]:
    """The parameters whose gradients are sparse."""
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}


def stacked(numbers: Sequence[Scalar], device: torch.device) -> torch.Tensor:
    """One tensor on `device`. Floats are filled in there, since a copy from the host would wait."""
    return torch.stack(
        [
            number if isinstance(number, torch.Tensor) else torch.full((), number, device=device)
            for number in numbers
        ]
    )
