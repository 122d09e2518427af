"""From a list of rows to what the model and the loss take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from trainshed.data.base import Batch
from trainshed.data.randomness import SeededCalls
from trainshed_core.errors import JobError


@dataclass(slots=True)
class Collator:
    collate: Callable[[list[Any]], Any] | None = None
    prepare: Callable[[Any], Any] | None = None
    """Applied to the inputs, where they are one argument."""
    remedy: str = "make all rows alike, or have the factory return a `collate` that pads them"
    _calls: SeededCalls = field(default_factory=SeededCalls, init=False)

    def __call__(self, rows: list[Any], seed: int, place: int) -> Batch:
        """A custom `collate` draws random numbers by `seed` and the batch's `place`."""
        if (collate := self.collate) is None:
            batch = _as_batch(self._stack(rows), len(rows), _has_several_inputs(rows[0]))
        else:
            (collated,) = self._calls.map(lambda _: collate(rows), [place], ~seed)
            batch = _as_batch(collated, len(rows), _has_several_inputs(collated, tuple))
        if self.prepare and len(batch.args) == 1:
            batch.args = (self.prepare(batch.args[0]),)
        return batch

    def _stack(self, rows: list[Any]) -> Any:
        try:
            return default_collate(rows)
        except (RuntimeError, TypeError, KeyError) as error:
            raise JobError(f"data: its rows make no batch ({error}); {self.remedy}") from error


def _has_several_inputs(row: Any, kind: Any = tuple | list) -> bool:
    """Whether the first of a pair is itself the model's arguments, as in `((a, b), target)`."""
    if not isinstance(row, tuple | list) or len(row) != 2 or not isinstance(row[0], kind):
        return False
    return not hasattr(row[0], "_fields") and not isinstance(next(iter(row[0]), ""), str)


def _as_batch(collated: Any, rows: int, several_inputs: bool) -> Batch:
    if isinstance(collated, Mapping):
        return Batch((), dict(collated), collated.get("labels"), rows)
    if not isinstance(collated, tuple | list) or isinstance(collated[0], str):
        return Batch((collated,), {}, None, rows)
    inputs, target = (collated, None) if len(collated) == 1 else (collated[:-1], collated[-1])
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return Batch((), dict(inputs[0]), target, rows)
    return Batch(tuple(inputs[0] if several_inputs else inputs), {}, target, rows)
