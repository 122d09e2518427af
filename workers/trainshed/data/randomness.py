"""Giving a job's data code random generators of its own, without its knowing."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
_ODD = 0x9E3779B1
"""Multiplying by an odd number gives each row below 2**32 a seed of its own."""


@dataclass(frozen=True, slots=True, eq=False)
class _Global:
    """One of the global generators. Its states can be compared."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _numpy_state() -> tuple[Any, ...]:
    name, key, *rest = np.random.get_state()
    return name, key.tobytes(), *rest  # type: ignore[attr-defined]


def _set_numpy_state(state: tuple[Any, ...]) -> None:
    # NumPy reads the key item by item, which is far quicker from a list.
    key: Any = memoryview(state[1]).cast("I").tolist()
    np.random.set_state((state[0], key, state[2], state[3], state[4]))


# All three are Mersenne Twisters, which from one seed could draw the same numbers.
_GLOBALS = (
    _Global(
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        torch.default_generator.manual_seed,
    ),
    _Global(
        _numpy_state,
        _set_numpy_state,
        lambda seed: np.random.seed(seed ^ 0x5BD1E995),
    ),
    _Global(random.getstate, random.setstate, random.seed),
)


def _states() -> list[Any]:
    return [generator.get() for generator in _GLOBALS]


def _changed_since(states: list[Any]) -> list[_Global]:
    return [each for each, state in zip(_GLOBALS, states, strict=True) if each.get() != state]


class PrivateGenerators:
    """Generator states that are swapped in for a while, and go on where they were the next time."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: list[Any] | None = None

    def state(self) -> list[Any]:
        """As values that a checkpoint can hold. They must have been in use."""
        assert self._states is not None
        of_torch, (name, key, *rest), of_python = self._states
        return [of_torch.hex(), (name, key.hex(), *rest), of_python]

    def load_state(self, state: list[Any]) -> None:
        of_torch, (name, key, *rest), of_python = state
        self._states = [bytes.fromhex(of_torch), (name, bytes.fromhex(key), *rest), of_python]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outer = _states()
        for index, generator in enumerate(_GLOBALS):
            if self._states is None:
                generator.seed(self._seed)
            else:
                generator.set(self._states[index])
        try:
            yield
        finally:
            self._states = _states()
            for generator, state in zip(_GLOBALS, outer, strict=True):
                generator.set(state)


class SeededCalls:
    """Calls a function as if every global generator were seeded afresh for each row.

    Seeding all three would cost more than most rows do, so only those that the function has been
    seen to draw from are seeded. Should it draw from another, the calls are made again.
    """

    def __init__(self) -> None:
        self._used: list[_Global] | None = None

    def map(
        self,
        call: Callable[[int], T],
        rows: Sequence[int],
        seed: int,
        call_many: Callable[[Sequence[int]], list[T]] | None = None,
    ) -> list[T]:
        """`call` of each row. `call_many` stands in for it while nothing random is drawn."""
        outer = _states()
        changed: Sequence[_Global] = _GLOBALS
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
                generator.set(outer[_GLOBALS.index(generator)])

    def _probe(self, call: Callable[[int], T], row: int, seed: int, outer: list[Any]) -> T:
        seeded = self._seeded(lambda _: _states(), row, seed, _GLOBALS)
        result = call(row)
        self._used = _changed_since(seeded)
        for generator, state in zip(_GLOBALS, outer, strict=True):
            generator.set(state)
        return result

    @staticmethod
    def _seeded(call: Callable[[int], T], row: int, seed: int, generators: Sequence[_Global]) -> T:
        for generator in generators:
            generator.seed((seed + row * _ODD) & 0xFFFFFFFF)
        return call(row)
