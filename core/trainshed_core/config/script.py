"""A job that runs your own training script."""

import json
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from trainshed_core.config.base import ONE_LINE, Section
from trainshed_core.errors import did_you_mean
from trainshed_core.limits import MAX_SERIES_NAME

_TAGS = ("iteration", "epoch")
"""The named groups of a pattern that say where its value belongs."""


def value_group(pattern: re.Pattern[str]) -> int | None:
    """The group named `value`, or else the first one that is not a tag."""
    tags = {pattern.groupindex.get(name) for name in _TAGS}
    others = (group for group in range(1, pattern.groups + 1) if group not in tags)
    return pattern.groupindex.get("value") or next(others, None)


def missing_script(path: str, names: Iterable[str]) -> str:
    """That `path` is not among the `names` of the files in `code`, and what is."""
    scripts = sorted(name for name in names if name.endswith(".py"))
    listed = f"; it has {', '.join(scripts[:10])}" if scripts else ""
    return f"`code` has no {path}{did_you_mean(path, scripts) or listed}"


def _check_pattern(text: str) -> str:
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the pattern {text[:100]!r} does not compile: {error}") from None
    if value_group(pattern) is None:
        raise ValueError(
            f"the pattern {text[:100]!r} captures no value; put the number in parentheses, "
            r"as in 'loss (\S+)'"
        )
    return text


Pattern = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_check_pattern)]
SeriesName = Annotated[str, Field(min_length=1, max_length=MAX_SERIES_NAME, pattern=ONE_LINE)]
Word = Annotated[str, Field(max_length=100_000, coerce_numbers_to_str=True)]


class PrintedMetric(Section):
    """A series that is read from the lines that a script prints."""

    pattern: Pattern
    """A Python regular expression, whose first group is the value. Groups named `iteration` and
    `epoch` say where it belongs."""
    operation: Literal["training", "training_validation", "evaluation"] = "training"
    """With `training_validation`, the series is one of the job's results."""


class Script(Section):
    """A program that each device runs as `__main__`, as torchrun would, in a copy of `code`.

    Such a job has no `model` or `data`. See [scripts.md](scripts.md).
    """

    path: Annotated[str, Field(min_length=1, max_length=4096, pattern=ONE_LINE)] | None = None
    """The Python file: a path inside `code`, or an absolute one on the worker nodes."""
    module: Annotated[str, Field(pattern=r"^\w+(\.\w+)*$", max_length=500)] | None = None
    """In place of `path`, a module to run as `python -m` does."""
    args: (
        Annotated[dict[SeriesName, JsonValue], Field(max_length=1000)]
        | Annotated[list[Word], Field(max_length=1000)]
    ) = Field(default={})
    """`{lr: 0.1, amp: true}` is passed as `--lr 0.1 --amp`. A list is passed as it is."""
    metrics: Annotated[dict[SeriesName, Pattern | PrintedMetric], Field(max_length=100)] = Field(
        default={}
    )
    """Series to read from printed lines, each by its pattern."""
    torchrun: bool = True
    """Whether the script gets torchrun's variables, such as `RANK`. Without them it runs as under
    `python`."""

    @field_validator("path")
    @classmethod
    def _stays_in_code(cls, path: str | None) -> str | None:
        if path is not None and ".." in PurePosixPath(path).parts:
            raise ValueError("leads out of `code`; make `code` a folder that holds the script")
        return path

    @model_validator(mode="after")
    def _names_one_program(self) -> Self:
        if (self.path is None) == (self.module is None):
            raise ValueError("give either `path`, as in train.py, or `module`, as in package.train")
        return self

    @property
    def printed_metrics(self) -> dict[str, PrintedMetric]:
        return {
            name: PrintedMetric(pattern=metric) if isinstance(metric, str) else metric
            for name, metric in self.metrics.items()
        }

    @property
    def arguments(self) -> list[str]:
        """`sys.argv[1:]`."""
        if isinstance(self.args, list):
            return self.args
        return [word for key, value in self.args.items() for word in _option(key, value)]


def _option(key: str, value: JsonValue) -> list[str]:
    if value is None:
        return []
    if key.endswith("="):
        return [key + _word(value)]
    option = key if key.startswith("-") else f"--{key}"
    if isinstance(value, bool):
        return [option] if value else []
    if isinstance(value, list):
        return [option, *map(_word, value)]
    word = _word(value)
    # argparse would take `-1e-05` for another option.
    is_ambiguous = word.startswith("-") and not re.fullmatch(r"-\d*\.?\d*", word)
    return [f"{option}={word}"] if is_ambiguous else [option, word]


def _word(value: JsonValue) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)
