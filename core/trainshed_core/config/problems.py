"""What is wrong with a config: one message for each mistake, at its field."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainshed_core.errors import Problem, in_one_line

Path = tuple[str | int, ...]
"""The keys and indices that lead to a value."""


class ConfigError(ValueError):
    """A config that cannot be read, or is not valid.

    A validator raises one to blame a key below its own section. A plain `ValueError` is told at
    the section itself.
    """

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(in_one_line(problems))
        self.problems = list(problems)

    @staticmethod
    def at(field: str, message: str, line: int | None = None) -> "ConfigError":
        return ConfigError([Problem(field, message, line)])

    def under(self, path: Path) -> list[Problem]:
        """The problems, with fields from the top of a config that has their section at `path`."""
        return [
            p._replace(field=".".join(filter(None, [dotted(path), p.field]))) for p in self.problems
        ]

    def with_lines(self, lines: Mapping[str, int]) -> "ConfigError":
        """The same problems, each at the line of its field or of the nearest one around it."""

        def line_of(field: str) -> int | None:
            return lines.get(field) or line_of(field.rpartition(".")[0]) if field else None

        return ConfigError([p._replace(line=p.line or line_of(p.field)) for p in self.problems])


def dotted(path: Iterable[Any]) -> str:
    return ".".join(str(part)[:200] for part in path)
