"""What a script may call. Outside a script job each does nothing, so `python` still runs it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, SupportsIndex

if TYPE_CHECKING:
    from trainshed.script.session import Session

session: Session | None = None
"""Set only in a script's own process, and not in those that it starts."""


def log(
    name: str,
    value: SupportsFloat,
    *,
    iteration: SupportsIndex | None = None,
    epoch: SupportsIndex | None = None,
    weight: SupportsFloat = 1.0,
    operation: str = "training",
) -> None:
    """Add `value`, a number or a one-element tensor, to the series `name`.

    `iteration` counts updates from 0. It and `epoch` default to the last ones given; until one is
    given, each series counts its own values. Where several ranks log a name at one iteration,
    history shows their mean by `weight`. `operation="validation"` makes the value a result.
    """
    if session:
        session.log(name, value, weight, iteration, epoch, operation)


def log_image(
    name: str,
    image: Any,
    *,
    caption: str = "",
    iteration: SupportsIndex | None = None,
    epoch: SupportsIndex | None = None,
    operation: str = "training",
) -> None:
    """Keep a PIL image, a matplotlib figure, a tensor or an array. A batch becomes a grid."""
    if session:
        at = session.place(name, iteration, epoch, operation)
        session.reporter.log_image(name, image, caption, at)


def log_text(
    name: str,
    text: str,
    *,
    iteration: SupportsIndex | None = None,
    epoch: SupportsIndex | None = None,
    operation: str = "training",
) -> None:
    """Keep a piece of text, such as a generated sample."""
    if session:
        session.reporter.log_text(name, text, session.place(name, iteration, epoch, operation))


def set_total_iterations(count: SupportsIndex) -> None:
    """Say how many updates the script will make, which gives the job a progress bar and an ETA."""
    if session:
        session.set_total_iterations(count)


def restored() -> Path | None:
    """The read-only folder of the checkpoint to go on from, or None to start from the beginning.

    On every rank it holds the files that all ranks saved.
    """
    return session.restored if session else None


def checkpoint_due(
    iteration: SupportsIndex | None = None, *, epoch: SupportsIndex | None = None
) -> bool:
    """Whether to take a checkpoint now. Every rank must call it, and all get the same answer.

    It is true on the job's schedule, and when the job is to pause, move or stop. Call it after each
    update; a script that calls it at other times can give the last update's `iteration`.
    """
    return session.checkpoint_due(iteration, epoch) if session else False


@contextmanager
def checkpoint(iteration: SupportsIndex, *, epoch: SupportsIndex | None = None) -> Iterator[Path]:
    """An empty folder to save into. `iteration` is the last update that the checkpoint holds.

    Every rank must enter the block, though only some may save. If the job is to pause, move or
    stop, the process ends as the block does. Outside a job the folder is thrown away.
    """
    if session:
        with session.checkpoint(iteration, epoch) as folder:
            yield folder
    else:
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)
