"""The global random generators of torch, NumPy and Python, handled as one."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True, eq=False)
class Generator:
    """One of the host's global generators. Its states can be compared."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _tensor_of(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _numpy_state() -> tuple[Any, ...]:
    name, key, *rest = np.random.get_state()
    return name, key.tobytes(), *rest  # type: ignore[attr-defined]


def _set_numpy_state(state: tuple[Any, ...]) -> None:
    # NumPy reads the key item by item, which is far quicker from a list.
    key: Any = memoryview(state[1]).cast("I").tolist()
    np.random.set_state((state[0], key, state[2], state[3], state[4]))


TORCH = Generator(
    lambda: torch.get_rng_state().numpy().tobytes(),
    lambda state: torch.set_rng_state(_tensor_of(state)),
    torch.default_generator.manual_seed,
)
NUMPY = Generator(_numpy_state, _set_numpy_state, np.random.seed)
PYTHON = Generator(random.getstate, random.setstate, random.seed)
GENERATORS = (TORCH, NUMPY, PYTHON)


def seed_all(seed: int, device: torch.device) -> None:
    for generator in GENERATORS:
        generator.seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_rank(seed: int, rank: int, iteration: int, device: torch.device) -> None:
    """Give a rank streams of its own, so that no two ranks draw the same dropout masks."""
    seed_all(int(np.random.SeedSequence([seed, rank, iteration]).generate_state(1)[0]), device)


def capture(device: torch.device = CPU) -> list[Any]:
    """The state of each of `GENERATORS`, and then that of a GPU's."""
    states = [generator.get() for generator in GENERATORS]
    return [*states, torch.cuda.get_rng_state(device)] if device.type == "cuda" else states


def restore(states: list[Any], device: torch.device = CPU) -> None:
    for generator, state in zip(GENERATORS, states, strict=False):
        generator.set(state)
    if device.type == "cuda" and len(states) > len(GENERATORS):
        torch.cuda.set_rng_state(states[-1], device)


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """What is drawn inside does not change what is drawn after."""
    states = capture(device)
    try:
        yield
    finally:
        restore(states, device)


def to_stored(states: list[Any]) -> dict[str, Any]:
    """Captured states as a checkpoint holds them."""
    of_torch, (name, key, position, has_gauss, gauss), (version, words, spare), *of_gpu = states
    of_numpy = {"key": np.frombuffer(key, np.uint32), "pos": position}
    return {
        "python": (version, np.array(words), spare),
        "numpy": {"bit_generator": name, "state": of_numpy, "has_gauss": has_gauss, "gauss": gauss},
        "torch": _tensor_of(of_torch),
        "cuda": of_gpu[0] if of_gpu else None,
    }


def from_stored(stored: dict[str, Any]) -> list[Any]:
    (version, words, spare), of_numpy = stored["python"], stored["numpy"]
    key, position = of_numpy["state"]["key"].tobytes(), of_numpy["state"]["pos"]
    states = [
        stored["torch"].numpy().tobytes(),
        (of_numpy["bit_generator"], key, position, of_numpy["has_gauss"], of_numpy["gauss"]),
        (version, tuple(words.tolist()), spare),
    ]
    return states if stored["cuda"] is None else [*states, stored["cuda"]]
