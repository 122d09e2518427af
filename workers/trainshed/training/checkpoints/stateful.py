"""All that a checkpoint holds beside the model's weights, as objects by name."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from trainshed_core.config import JobConfig


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """Every rank calls it at the same point. It returns what `packing` can store.

        Its tensors need be no copies: they are staged before training goes on.
        """

    def load_state_dict(self, state: Any, /) -> None: ...


class InFork(Enum):
    """Whether a fork takes an object's state."""

    NEVER = auto()
    ALWAYS = auto()
    SAME_RECIPE = auto()
    """Only if it builds the same model and step as its parent."""


@dataclass(frozen=True, slots=True)
class Entry:
    stateful: Stateful
    per_rank: bool
    """Whether each rank has a state of its own. If not, rank 0's is stored.

    A shared state may hold `DTensor`s. They come back as `StoredRows`, for `sharded_like`.
    """
    in_fork: InFork = InFork.NEVER
    for_new_ranks: bool = True
    """Whether a rank that the checkpoint's gang did not have takes rank 0's state."""
    load_in_fork: Callable[[Any], None] | None = None
    """What a fork calls in place of `load_state_dict`."""


Entries = dict[str, Entry]
"""In the order in which they are restored."""


def recipe_of(config: JobConfig) -> dict[str, Any]:
    """Arguments are left out: they may hold local paths, and a fork may well change them."""
    return {
        "model": getattr(config.model, "factory", None),
        "step": config.step and config.step.factory,
        "trainable": config.trainable,
    }
