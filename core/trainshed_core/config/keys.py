"""Values of a config by dotted key, as `--set` and a sweep's parameters name them."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import AliasChoices

from trainshed_core.config.base import Section
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.sweep import Parameter

_PARAMETERS = "sweep.parameters."


def steps_of(key: str) -> list[str]:
    """The keys of labels, a tracker's `values` and a sweep's parameters have dots of their own."""
    if key.startswith("labels."):
        return key.split(".", 1)
    if key.startswith(_PARAMETERS):
        swept, _, last = key.removeprefix(_PARAMETERS).rpartition(".")
        inner = [swept, last] if last in Parameter.model_fields else [key.removeprefix(_PARAMETERS)]
        return ["sweep", "parameters", *inner]
    before, found, pattern = key.partition(".values.")
    if found and key.startswith(("optimizer.", "optimizers.")) and ".args." not in key:
        return [*before.split("."), "values", pattern]
    return key.split(".")


def put(values: dict[str, Any], key: str, value: Any) -> None:
    """Set `key`, making the lists and mappings above it. Raises `ConfigError`."""
    steps = steps_of(key)
    holder: Any = values
    for depth, step in enumerate(steps):
        place: str | int = step
        above = ".".join(steps[:depth])
        if isinstance(holder, list):
            if not (step.isdecimal() and len(step) < 10 and int(step) <= len(holder)):
                raise ConfigError.at(key, f"{above} is a list; give an index up to {len(holder)}")
            place = int(step)
            holder += [None] * (place == len(holder))
        elif isinstance(holder, dict):
            if "type" in holder and not is_free_form(key, depth):
                place = next((name for name in _spellings().get(step, ()) if name in holder), step)
            holder.setdefault(place, None)
        else:
            raise ConfigError.at(
                key, f"{above} is {holder!r}, which has no keys; set it as a whole"
            )
        if depth == len(steps) - 1:
            holder[place] = value
        elif holder[place] is None:
            holder[place] = [] if steps[depth + 1] == "0" else {}
        holder = holder[place]


def usual_spelling(key: str) -> str:
    """The same for all keys that name one value, as `optimizer.lr` and its long form do."""
    return ".".join(
        step if is_free_form(key, depth) else min(_spellings().get(step, [step]))
        for depth, step in enumerate(steps_of(key))
    )


def is_free_form(key: str, depth: int | None = None) -> bool:
    """Whether `key`, or its step at `depth`, lies where the config takes any name and value."""
    return not {"args", "labels", "vars"}.isdisjoint(steps_of(key)[:depth])


@cache
def _spellings() -> dict[str, list[str]]:
    """All the names of each key that has several, such as `learning_rate` and `lr`."""
    aliases = (f.validation_alias for s in _subclasses(Section) for f in s.model_fields.values())
    groups = [list(map(str, a.choices)) for a in aliases if isinstance(a, AliasChoices)]
    return {name: [name, *group] for group in groups for name in group}


def _subclasses(section: type[Section]) -> Iterator[type[Section]]:
    for subclass in section.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
