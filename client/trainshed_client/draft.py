"""A config on its way to the service: read, changed by overrides, and with its files found."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Union

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json

from trainshed_client.errors import Invalid
from trainshed_client.local_files import LocalFiles
from trainshed_client.packing import Parcel
from trainshed_core.config import JobConfig
from trainshed_core.config.keys import put, steps_of
from trainshed_core.config.parsing import (
    MAX_CONFIG_BYTES,
    YamlError,
    parse_config_text,
    parse_with_lines,
)
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.trials import check_sweep
from trainshed_core.config.validation import validate

ConfigSource = Union[Mapping[str, Any], JobConfig, str, os.PathLike[str], "Draft"]


@dataclass(frozen=True)
class Draft:
    values: dict[str, Any]
    """The config, with a `Parcel` in place of each local file."""
    lines: Mapping[str, int]
    """The line of each field in the config's file."""
    overridden: Collection[str]
    """The keys whose values are not from that file."""
    file: Path | None = None

    @classmethod
    def of(cls, source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> "Draft":
        """Paths are relative to the config's file, or for a dict to the current folder."""
        overrides = overrides or {}
        lines: dict[str, int] = {}
        folder, file = Path(), None
        if isinstance(source, Draft):
            if not overrides:
                return source
            file, source = source.file, source.values
        if isinstance(source, str | os.PathLike):
            file = Path(source)
            folder = file.parent
            values, lines = _read(file)
        else:
            values = _copy(source)
        with _as_invalid({}, ()):
            for key, value in overrides.items():
                put(values, key, _copy(value))
        if values.get("sweep") is None:  # So `--set sweep=null` runs the job once.
            values.pop("sweep", None)

        def folders_of(field: str) -> list[Path]:
            # A path in an override was most likely completed by the shell.
            return [Path(), folder] if _is_within(field, overrides) else [folder]

        with _as_invalid(lines, overrides):
            return cls(LocalFiles(folders_of).found_in(values), lines, list(overrides), file)

    @property
    def is_sweep(self) -> bool:
        return "sweep" in self.values

    def check(self) -> None:
        """Raise what the service would, as far as the config alone can tell."""
        with _as_invalid(self.lines, self.overridden):
            values = parse_config_text(self.json(lambda parcel: str(parcel.path)))
            if "model" not in values and values.get("init_from") is not None:
                return  # It inherits keys.
            if self.is_sweep:
                check_sweep(values, lambda trial: validate(JobConfig, trial))
            else:
                validate(JobConfig, values)

    def json(self, name: Callable[[Parcel], str]) -> bytes:
        """The config to post, in which `name(parcel)` stands for each local file."""
        names: dict[Path, str] = {}

        def visit(value: Any) -> Any:
            if isinstance(value, Parcel):
                if value.path not in names:
                    names[value.path] = name(value)
                return value.option + names[value.path]
            if isinstance(value, dict):
                return {key: visit(item) for key, item in value.items()}
            return [visit(item) for item in value] if isinstance(value, list) else value

        try:
            return to_json(visit(self.values))
        except PydanticSerializationError as error:
            raise Invalid.of({"": f"a config holds only what JSON can: {error}"}) from None


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    """Each `dotted.key=value`, with the value read as it would be at that key of a YAML file."""
    overrides: dict[str, Any] = {}
    for pair in pairs:
        key, has_value, text = pair.partition("=")
        steps = steps_of(key)
        if not (has_value and all(steps)):
            raise Invalid.of({"--set": f'write KEY=VALUE, as in epochs=3, not "{pair}"'})
        nested = "\n".join(f"{' ' * depth}{json.dumps(step)}:" for depth, step in enumerate(steps))
        try:
            value: Any = parse_config_text(os.fsencode(f"{nested} {text}"))
        except ConfigError as error:
            why = error.cause if isinstance(error, YamlError) else error.problems[0].message
            raise Invalid.of({f"--set {key}": why}) from None
        for step in steps:
            value = value[step]
        overrides.pop(key, None)  # They apply in the order of their last mention.
        overrides[key] = value
    return overrides


def _read(file: Path) -> tuple[dict[str, Any], dict[str, int]]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise Invalid.of({"": f"cannot read the config {file}: {error.strerror}"}) from None
    with _as_invalid({}, ()):
        return parse_with_lines(data)


def _copy(value: Any) -> Any:
    """As dicts and lists that may be changed."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, PurePath):  # It drops a leading ./, which marks a file among `args`.
        return value.as_posix() if value.anchor else f"./{value.as_posix()}"
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list | tuple) else value


def _is_within(field: str, keys: Iterable[str]) -> bool:
    return any(f"{field}.".startswith(f"{key}.") for key in keys)


@contextmanager
def _as_invalid(lines: Mapping[str, int], overridden: Collection[str]) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        problems = [
            problem._replace(line=None) if _is_within(problem.field, overridden) else problem
            for problem in error.with_lines(lines).problems
        ]
        raise Invalid.of_problems(problems) from None
