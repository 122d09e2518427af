"""Sweeps and their trials."""

from enum import StrEnum
from typing import Any, Literal

from trainshed_core.at import Operation
from trainshed_core.schemas.base import Paged, Schema, Time
from trainshed_core.schemas.jobs import State

SWEEP_ID_PREFIX = "s"
"""A job's id starts with `j`."""


class TrialState(StrEnum):
    """A job's states, and `pruned` for a trial that was stopped because it fell behind."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    PRUNED = "pruned"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED_TRIALS = frozenset(
    {TrialState.SUCCEEDED, TrialState.PRUNED, TrialState.FAILED, TrialState.CANCELLED}
)


class Trial(Schema):
    number: int
    """From 0, in the order of submission."""
    job: str | None
    """Its job's id. Null if that was deleted, or if the parameters made no valid config."""
    state: TrialState
    reason: str
    parameters: dict[str, Any]
    """By dotted key."""
    value: float | None
    """The sweep's metric for the trial's model; while it runs, so far."""
    has_model: bool
    """Whether it has ended and is among the best, which keep their checkpoints."""
    iterations: int
    """How many updates it has made."""
    run_seconds: float


class TrialPage(Paged):
    trials: list[Trial]


class Sweep(Schema):
    id: str
    name: str
    owner: str
    """The user who submitted it."""
    labels: dict[str, str]
    state: State
    reason: str
    """Why the sweep is in that state."""
    metric: str
    operation: Operation
    """With `metric`, the series that trials are judged by."""
    mode: Literal["min", "max"]
    trials: int
    """How many trials it is to have."""
    parallel: int | None
    """The most trials at once; null for as many as there is room for."""
    counts: dict[TrialState, int]
    """How many of the trials so far are in each state."""
    best: Trial | None
    """Of the trials that have ended."""
    created_at: Time
    ended_at: Time | None
    config: dict[str, Any]
    """As submitted, with the defaults of `sweep` filled in."""


class SweepPage(Paged):
    sweeps: list[Sweep]
    """Newest first."""


class Importance(Schema):
    importance: dict[str, float]
    """Each parameter's share, the largest first. They add up to 1. Empty with too few trials."""
    trials: int
    """How many trials it was worked out from."""
