"""The errors that a job's author can act on, and the words that help them."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple


class Problem(NamedTuple):
    """One mistake in a config or a request."""

    field: str
    """A dotted path, such as `listeners.0.patience`, or a parameter; empty for the whole."""
    message: str
    line: int | None = None
    """From 1, where it is known."""

    def __str__(self) -> str:
        line = f"line {self.line}" if self.line else ""
        place = f"{self.field} ({line})" if self.field and line else self.field or line
        return f"{place}: {self.message}" if place else self.message


def in_one_line(problems: Iterable[Problem]) -> str:
    return "; ".join(map(str, problems))


class JobError(Exception):
    """A fault in a job's config, code or data. It would only repeat, so it is never retried.

    The message says what was wrong, where, and what to do.
    """


class CannotStart(Exception):
    """The service cannot run with these settings."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The spelling in `known` that `word` was most likely meant to be, if any is near."""
    known = list(known)
    # "validation" is spelt more like "evaluation", but means "training_validation".
    longer = [name for name in known if name.endswith(f"_{word}")]
    return next(iter(longer if len(longer) == 1 else get_close_matches(word, known, n=1)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """`; did you mean "x"?` for the nearest spelling in `known`, or nothing if none is near."""
    near = nearest(word, known)
    return f'; did you mean "{near}"?' if near else ""
