"""What an optimizer of the job's own holds beside its `state_dict`."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainshed.torch_private import hooks_of
from trainshed.training.attributes import refill
from trainshed.training.modules import is_plain_object


def parts_of(optimizer: Optimizer, name: str = "") -> dict[str, object]:
    """By name: itself, and the schedulers, optimizers and plain objects that it leads to.

    Empty for one with a `state_dict` of its own, which knows best what it must keep.
    """
    if type(optimizer).state_dict is not Optimizer.state_dict:
        return {}
    parts: list[tuple[str, object]] = [(name, optimizer)]
    for path, part in parts:  # It grows as it is read.
        for key, value in _references(part):
            is_part = isinstance(value, Optimizer | LRScheduler) or is_plain_object(value)
            if is_part and all(value is not known for _, known in parts):
                parts.append((f"{path}.{key}", value))
    return dict(parts)


def _references(part: object) -> Iterator[tuple[str, object]]:
    for key, value in vars(part).items():
        yield key, value
        if isinstance(value, list | tuple):
            yield from ((f"{key}.{index}", item) for index, item in enumerate(value))
    # A hook is how a factory gets a scheduler to step.
    for kind, table in hooks_of(part).items():
        for index, hook in enumerate(table.values()):
            if inspect.ismethod(hook):
                yield f"{kind}.{index}", hook.__self__
            elif inspect.isfunction(hook):
                for key, cell in zip(
                    hook.__code__.co_freevars, hook.__closure__ or (), strict=True
                ):
                    with suppress(ValueError):  # The variable was never set.
                        yield f"{kind}.{index}.{key}", cell.cell_contents


def wrapped_by(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizers inside one such as SAM or Lookahead."""
    parts = parts_of(optimizer).items()
    return {name: x for name, x in parts if isinstance(x, Optimizer) and x is not optimizer}


@contextmanager
def still_sharing(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """`load_state_dict` makes new groups and a new state. Keep those that these may share."""
    held: list[tuple[Optimizer, list[dict[str, Any]], Any]]
    held = [(each, each.param_groups, each.state) for each in optimizers]
    yield
    for each, groups, state in held:
        if each.param_groups is not groups:
            for group, loaded in zip(groups, each.param_groups, strict=True):
                group.update(loaded)
            each.param_groups = groups
        if each.state is not state:
            each.state = refill(state, each.state)
