"""The error that a job's author can act on, and the words that help them."""

from collections.abc import Iterable
from difflib import get_close_matches


class JobError(Exception):
    """A fault in a job's config, code or data. It would only repeat, so it is never retried.

    The message says what was wrong, where, and what to do.
    """


class CannotStart(Exception):
    """The service cannot run with these settings."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """`; did you mean "x"?` for the nearest spelling in `known`, or nothing if none is near."""
    known = list(known)
    # "validation" is spelt more like "evaluation", but means "training_validation".
    longer = [name for name in known if name.endswith(f"_{word}")]
    near = longer if len(longer) == 1 else get_close_matches(word, known, n=1)
    return f'; did you mean "{near[0]}"?' if near else ""
