"""Giving a job's data code random generators of its own, without its knowing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from trainshed import generators
from trainshed.generators import GENERATORS, NUMPY, Generator, capture, restore

T = TypeVar("T")
_ODD = 0x9E3779B1
"""Multiplying by an odd number gives each row below 2**32 a seed of its own."""


def _seed(these: Sequence[Generator], seed: int) -> None:
    # All three are Mersenne Twisters, which from one seed could draw the same numbers.
    for generator in these:
        generator.seed(seed ^ 0x5BD1E995 if generator is NUMPY else seed)


def _changed_since(states: list[Any]) -> list[Generator]:
    return [each for each, state in zip(GENERATORS, states, strict=True) if each.get() != state]


class PrivateGenerators:
    """Generator states that are swapped in for a while, and go on where they were the next time."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: list[Any] | None = None

    def state(self) -> dict[str, Any]:
        """As values that a checkpoint can hold. They must have been in use."""
        assert self._states is not None
        return generators.to_stored(self._states)

    def load_state(self, state: dict[str, Any]) -> None:
        self._states = generators.from_stored(state)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with generators.preserved():
            if self._states is None:
                _seed(GENERATORS, self._seed)
            else:
                restore(self._states)
            try:
                yield
            finally:
                self._states = capture()


class SeededCalls:
    """Calls a function as if every global generator were seeded afresh for each row.

    Seeding all three would cost more than most rows do, so only those that the function has been
    seen to draw from are seeded. Should it draw from another, the calls are made again.
    """

    def __init__(self) -> None:
        self._used: list[Generator] | None = None

    def map(
        self,
        call: Callable[[int], T],
        rows: Sequence[int],
        seed: int,
        call_many: Callable[[Sequence[int]], list[T]] | None = None,
    ) -> list[T]:
        """`call` of each row. `call_many` stands in for it while nothing random is drawn."""
        outer = capture()
        changed: Sequence[Generator] = GENERATORS
        try:
            results = []
            if self._used is None:
                results, rows = [self._probe(call, rows[0], seed, outer)], rows[1:]
            assert self._used is not None
            while True:
                if call_many and rows and not self._used:
                    more = call_many(rows)
                else:
                    more = [self._seeded(call, row, seed, self._used) for row in rows]
                drawn = _changed_since(outer)
                if not (unseeded := [each for each in drawn if each not in self._used]):
                    changed = drawn
                    return results + more
                self._used += unseeded
        finally:
            for generator in changed:
                generator.set(outer[GENERATORS.index(generator)])

    def _probe(self, call: Callable[[int], T], row: int, seed: int, outer: list[Any]) -> T:
        seeded = self._seeded(lambda _: capture(), row, seed, GENERATORS)
        result = call(row)
        self._used = _changed_since(seeded)
        restore(outer)
        return result

    @staticmethod
    def _seeded(call: Callable[[int], T], row: int, seed: int, these: Sequence[Generator]) -> T:
        _seed(these, (seed + row * _ODD) & 0xFFFFFFFF)
        return call(row)
