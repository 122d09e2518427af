"""Losses as numerators and denominators, which add up over micro-batches and ranks.

On a CPU the numbers are floats. On a GPU they stay tensors, as reading one waits for the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from trainshed.components.base import Scalar, Term
from trainshed.listener import Weighted
from trainshed.training.collectives import Collectives
from trainshed_core.errors import JobError

MAX_TERMS = 200


def to_scalar(number: Scalar) -> Scalar:
    """A float, or for a number on a GPU a tensor with no axes and no graph."""
    if isinstance(number, torch.Tensor):
        return float(number.item()) if number.is_cpu else number.detach().reshape(()).float()
    return float(number)


def ratio(total: Scalar, weight: Scalar) -> Scalar:
    """0 where the weight is: a batch whose targets are all ignored adds nothing."""
    if isinstance(weight, torch.Tensor):
        return torch.where(weight > 0, total / weight, 0.0)
    return total / weight if weight > 0 else 0.0


@dataclass(slots=True)
class LossSums:
    coefficients: dict[str, float] = field(default_factory=dict)
    """By the terms' names."""
    totals: list[Scalar] = field(default_factory=list)
    weights: list[Scalar] = field(default_factory=list)

    def add(self, terms: Mapping[str, Term]) -> None:
        """The first terms that are added to empty sums settle the names."""
        if not self.coefficients:
            if len(terms) > MAX_TERMS:
                raise JobError(f"loss: it has {len(terms)} named terms; the most is {MAX_TERMS}")
            self.take_names({name: term.coefficient for name, term in terms.items()})
        self.expect_names(terms)
        for index, name in enumerate(self.coefficients):
            self.totals[index] = self.totals[index] + to_scalar(terms[name].total)
            self.weights[index] = self.weights[index] + to_scalar(terms[name].weight)

    def agree_on_names(self, collectives: Collectives) -> None:
        """A rank that has had no rows learns the names from one that has."""
        named = [names for names in collectives.gather(self.coefficients) if names]
        if any(list(names) != list(named[0]) for names in named):
            raise JobError("loss: its terms have other names on one device than on another")
        if named and not self.coefficients:
            self.take_names(named[0])

    def take_names(self, coefficients: dict[str, float]) -> None:
        self.coefficients = coefficients
        self.totals, self.weights = [0.0] * len(coefficients), [0.0] * len(coefficients)

    def expect_names(self, names: Mapping[str, object]) -> None:
        if names.keys() != self.coefficients.keys():
            raise JobError(
                f"loss: one batch has the terms {list(self.coefficients)} and another has "
                f"{list(names)}; return the same names on every batch, with 0 for an absent one"
            )

    def numbers(self) -> list[Scalar]:
        return self.totals + self.weights

    def with_numbers(self, numbers: Sequence[Scalar]) -> "LossSums":
        count = len(self.totals)
        return LossSums(self.coefficients, list(numbers[:count]), list(numbers[count:]))

    def means(self) -> dict[str, Weighted]:
        """`loss`, then each named term."""
        loss: Scalar = 0.0
        terms = {}
        for (name, coefficient), total, weight in zip(
            self.coefficients.items(), self.totals, self.weights, strict=True
        ):
            mean = ratio(total, weight)
            loss = loss + coefficient * mean
            if name != "loss":
                terms[name] = Weighted(mean, weight)
        return {"loss": Weighted(loss, self.weights[0]), **terms}

    def means_within(self, whole: "LossSums") -> dict[str, Weighted]:
        """As `means`, for a part of `whole` in which the terms' denominators differ.

        The parts' losses are averaged by the first term's weight, which is wrong for the other
        terms. So those enter `loss` with the whole's value, which any average leaves as it is.
        """
        totals, weights = self.totals[:1] + whole.totals[1:], self.weights[:1] + whole.weights[1:]
        return self.means() | {"loss": LossSums(self.coefficients, totals, weights).means()["loss"]}
