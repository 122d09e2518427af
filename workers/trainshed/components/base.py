"""What the loop sees of losses, optimizers and evaluators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from trainshed.data.base import Batch

Scalar = float | torch.Tensor
"""A number. It stays a tensor where reading it would wait for a GPU."""


@dataclass(slots=True)
class Term:
    """One term of a loss on one batch. Over many, its value is sum(total) / sum(weight)."""

    total: torch.Tensor
    weight: Scalar
    """The denominator: rows, unmasked tokens or summed class weights. It may be 0."""
    coefficient: float = 1.0
    """The job's loss is the sum of its terms' values, each times this."""


class Loss(Protocol):
    module: torch.nn.Module | None
    """A `python` loss that is a module; of a composite loss, a `ModuleList` of those it has."""

    def terms(self, output: Any, batch: Batch) -> dict[str, Term]:
        """The same names on every batch: just `loss`, or named terms that are series of their own.

        The first term's weight is the weight of the job's loss.
        """

    def weights_ahead(self, batch: Batch) -> list[Scalar] | None:
        """Each term's weight, from the batch alone; None if all terms always have the same one.

        Terms with different denominators must be scaled before the backward pass.
        """


@dataclass(frozen=True, slots=True, eq=False)
class ParameterGroup:
    """Parameters that share their schedules. Each schedule maps an iteration to a value."""

    names: tuple[str, ...]
    """Frozen ones too, since job code may unfreeze them."""
    series: str
    """What its rate is logged as: `learning_rate` or `learning_rate/<pattern>`. May be shared."""
    learning_rate: Callable[[int], float] | None
    """None leaves the rate that the optimizer was made with."""
    weight_decay: Callable[[int], float] | None

    def schedule(self, key: str) -> Callable[[int], float] | None:
        """By its name in a torch optimizer: `lr` or `weight_decay`."""
        return self.learning_rate if key == "lr" else self.weight_decay


@dataclass(frozen=True, slots=True)
class OptimizerPlan:
    field: str
    """Its place in the config."""
    names: dict[str, ParameterGroup]
    """Its parameters, in the model's order, each with its group."""
    groups: tuple[ParameterGroup, ...]
    create: Callable[
        [list[dict[str, torch.Tensor]], list[ParameterGroup], bool], torch.optim.Optimizer
    ]
    """Makes the optimizer from each group's tensors and plan. The flag allows fused kernels."""
    built_in: bool
    """Whether it is one of torch's that the config names. Those keep their groups as given, and
    update slices of a parameter as they do the whole."""
    clip_norm: float | None
    clip_value: float | None

    def group_of(self, name: str) -> ParameterGroup:
        """A parameter that was added to the model later belongs to the first group."""
        return self.names.get(name, self.groups[0])


class Evaluator(Protocol):
    name: str

    def reset(self) -> None: ...

    def update(self, output: Any, batch: Batch) -> None: ...

    def state(self) -> dict[str, Any]:
        """This rank's state since `reset`, as CPU tensors and lists of them. Maybe of no rows."""

    def compute(self, states: Sequence[dict[str, Any]]) -> dict[str, float]:
        """The values of all ranks' states merged, by series name."""
