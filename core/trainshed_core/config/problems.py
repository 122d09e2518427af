"""What is wrong with a config: one message for each mistake, at its field."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Path = tuple[str | int, ...]
"""The keys and indices that lead to a value."""


class Problem(NamedTuple):
    field: str
    """A dotted path, such as `listeners.0.patience`; empty for the whole config."""
    message: str
    line: int | None = None
    """From 1, where it is known."""

    def __str__(self) -> str:
        line = f"line {self.line}" if self.line else ""
        place = f"{self.field} ({line})" if self.field and line else self.field or line
        return f"{place}: {self.message}" if place else self.message


class ConfigError(ValueError):
    """A config that cannot be read, or is not valid."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__("; ".join(map(str, problems)))
        self.problems = list(problems)

    def with_lines(self, lines: Mapping[str, int]) -> "ConfigError":
        """The same problems, each at the line of its field or of the nearest one around it."""

        def line_of(field: str) -> int | None:
            return lines.get(field) or line_of(field.rpartition(".")[0]) if field else None

        return ConfigError([p._replace(line=p.line or line_of(p.field)) for p in self.problems])


def dotted(path: Iterable[Any]) -> str:
    return ".".join(str(part)[:200] for part in path)
