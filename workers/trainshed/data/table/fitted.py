"""What is learnt from a table's training rows. It travels with the model, as JSON."""

from collections.abc import Iterator
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

Spelling = Literal["plain", "percent", "boolean"]
"""`percent` reads 12% as 0.12. `boolean` numbers are 0 and 1, and may be written as words."""

_DAY = 86_400
_SHORTEST_SPANS = {"day": 0, "week": 7 * _DAY, "month": 28 * _DAY, "year": 330 * _DAY}
"""A cycle that the training rows do not go round would only stand in for the trend."""


class Numbers(Struct, frozen=True, tag="numbers"):
    """A column that the model sees as (value - mean) / deviation."""

    name: str
    mean: float = 0.0
    deviation: float = 1.0
    spelling: Spelling = "plain"

    @classmethod
    def of(cls, name: str, values: NDArray[np.float64], spelling: Spelling = "plain") -> "Numbers":
        values = values[~np.isnan(values)]
        if not values.size or values.min() == values.max():
            return cls(name, float(values[0]) if values.size else 0.0, 1.0, spelling)
        return cls(name, float(values.mean()), float(values.std()) or 1.0, spelling)

    @property
    def width(self) -> int:
        return 1

    def scale(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        """A missing value becomes the mean."""
        with np.errstate(over="ignore"):
            return np.nan_to_num(((values - self.mean) / self.deviation).astype(np.float32))


class Categories(Struct, frozen=True, tag="categories"):
    """A column that the model sees as one input for each name, or as a class index."""

    name: str
    names: list[str]

    @property
    def width(self) -> int:
        return len(self.names)


class Dates(Struct, frozen=True, tag="dates"):
    """A column that the model sees as standardised days since 1970, then as places in cycles."""

    name: str
    mean: float
    deviation: float
    cycles: list[str]
    """Of `day`, `week`, `month` and `year`. Each gives the sine and the cosine of its phase."""
    format: str | None = None
    """The one that `data.dates` gave."""
    order: str | None = None
    """That of day, month and year, where the training file had to show it."""

    @classmethod
    def of(
        cls, name: str, seconds: NDArray[np.float64], form: str | None, order: str | None
    ) -> "Dates":
        seconds = seconds[~np.isnan(seconds)]
        cycles = [
            cycle
            for cycle, span in _SHORTEST_SPANS.items()
            if seconds.size and np.ptp(seconds) >= span and np.ptp(_phase(seconds, cycle))
        ]
        days = Numbers.of(name, seconds / _DAY)
        return cls(name, days.mean, days.deviation, cycles, form, order)

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.cycles)

    def inputs(self, seconds: NDArray[np.float64]) -> Iterator[NDArray[np.floating]]:
        """Each input's value in all rows. A missing date gives zeros."""
        yield Numbers(self.name, self.mean, self.deviation).scale(seconds / _DAY)
        present = ~np.isnan(seconds)
        for cycle in self.cycles:
            angle = 2 * np.pi * _phase(np.nan_to_num(seconds), cycle)
            yield np.sin(angle) * present
            yield np.cos(angle) * present


def _phase(seconds: NDArray[np.float64], cycle: str) -> NDArray[np.float64]:
    """How much of its day, week, month or year has passed: for all but a day, in whole days."""
    days = (seconds // _DAY).astype(np.int64)
    if cycle == "day":
        return seconds % _DAY / _DAY
    if cycle == "week":
        return (days + 3) % 7 / 7  # 1970 began on a Thursday.
    period = days.astype("datetime64[D]").astype(f"datetime64[{cycle[0].upper()}]")
    start, end = ((period + n).astype("datetime64[D]").astype(np.int64) for n in (0, 1))
    phase: NDArray[np.float64] = (days - start) / (end - start)
    return phase


Feature = Numbers | Categories | Dates


class Fitted(Struct, frozen=True, dict=True):
    features: list[Feature]
    targets: list[Numbers | Categories]
    separator: str | None
    decimal: str | None
    ids: tuple[str, ...] = ()
    """The columns that were left out for holding ids."""
    constants: tuple[str, ...] = ()
    """Those that were left out for having the same cell in every row."""

    @cached_property
    def offsets(self) -> list[int]:
        """Where each feature starts among the model's inputs, and then how many those are."""
        return [0, *np.cumsum([each.width for each in self.features]).tolist()]

    @cached_property
    def _number_places(self) -> dict[torch.device, torch.Tensor]:
        places = [
            place
            for offset, each in zip(self.offsets, self.features, strict=False)
            if not isinstance(each, Categories)
            for place in range(offset, offset + each.width)
        ]
        return {torch.device("cpu"): torch.tensor(places, dtype=torch.int64)}

    def expand(self, numbers: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """A batch's inputs, in the order of the columns.

        Categories are kept as the places of their ones, or -1, since a million rows of a thousand
        categories would take 4 GB.
        """
        if not places.shape[1]:
            return numbers
        known = self._number_places
        if numbers.device not in known:
            known[numbers.device] = known[torch.device("cpu")].to(numbers.device)
        inputs = numbers.new_zeros(len(numbers), self.offsets[-1])
        inputs.index_copy_(1, known[numbers.device], numbers)
        return inputs.scatter_add_(1, places.clamp(min=0).long(), (places >= 0).float())
