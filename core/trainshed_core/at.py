"""`At`: the place in a job where something happened."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any


class Operation(StrEnum):
    """What the loop is doing."""

    TRAINING = "training"
    TRAINING_VALIDATION = "training_validation"
    EVALUATION = "evaluation"
    INFERENCE = "inference"


@dataclass(frozen=True, slots=True)
class Frame:
    """The place in an inner loop, such as a validation batch or a micro-batch."""

    name: str
    iteration: int
    parent: Frame | None = None


@dataclass(frozen=True, slots=True)
class At:
    """The tag on every hook call and every event."""

    epoch: int = 0
    """The pass over the training data, from 0."""
    iteration: int = 0
    """The index of the update, from 0, across epochs and restarts.

    Start hooks carry the coming update; validation and end hooks carry the last one.
    """
    rank: int = 0
    """The device's index in the job."""
    thread: int = 0
    """The OS thread that ran the step."""
    frame: Frame | None = None
    operation: Operation = Operation.INFERENCE

    @classmethod
    def default(cls, operation: Operation = Operation.INFERENCE) -> At:
        """The very start of `operation`."""
        return cls(operation=operation)

    def copy(self, **changes: Any) -> At:
        """This place with some fields changed."""
        return replace(self, **changes)
