"""What a trial's job has logged of the sweep's metric, and what the trial comes to."""

import math
from dataclasses import dataclass
from typing import Any

from trainshed_core.at import Operation
from trainshed_core.config.sweep import SweepSettings
from trainshed_core.results import best_rules
from trainshed_core.schemas.jobs import Job, State
from trainshed_core.schemas.sweeps import TrialState
from trainshed_service.store.store import Store
from trainshed_service.store.trials import OpenTrial, Report
from trainshed_service.sweeps.policy import is_reported

_READ_AT_ONCE = 100_000


@dataclass(frozen=True)
class Outcome:
    state: TrialState
    reason: str
    value: float | None = None


def new_reports(
    store: Store, settings: SweepSettings, trial: OpenTrial
) -> tuple[list[Report], dict[str, Any]]:
    """What the pruner has not seen yet, and the trial's columns once it has.

    Reading goes on by iteration, so a value that a restart logs again is not counted twice.
    """
    iterations, values = _read(store, settings, trial, trial.next_iteration, None)
    if not iterations:
        return [], {}
    reports = [pair for pair in enumerate(values, trial.steps + 1) if is_reported(pair[0])]
    return reports, {
        "reports": [*trial.reports, *reports],
        "steps": trial.steps + len(values),
        "next_iteration": iterations[-1] + 1,
    }


def value_so_far(store: Store, settings: SweepSettings, trial: OpenTrial) -> float | None:
    value = _in_result(settings, trial)
    if value is None and trial.job_id and settings.operation == "training":
        value = _logged(store, settings, trial, store.jobs.get(trial.job_id))
    return value if value is not None and math.isfinite(value) else None


def outcome(store: Store, settings: SweepSettings, trial: OpenTrial) -> Outcome:
    """For a trial whose job has ended. Its value is that of the job's model."""
    if trial.job_id is None or trial.job_state == State.FAILED:
        return Outcome(TrialState(trial.job_state), trial.reason)
    if trial.job_state == State.CANCELLED:
        value = value_so_far(store, settings, trial) if trial.result else None
        return Outcome(TrialState.CANCELLED, trial.reason, value)
    if (value := _in_result(settings, trial)) is None:
        job = store.jobs.get(trial.job_id)
        if (value := _logged(store, settings, trial, job)) is None:
            return Outcome(TrialState.FAILED, _never_logged(settings, job))
    if not math.isfinite(value):
        return Outcome(TrialState.FAILED, f"it diverged: its {settings.metric} is {value}")
    # A job that was complete before the request to stop reached it has another reason.
    state = TrialState.PRUNED if trial.reason == trial.stop_reason else TrialState.SUCCEEDED
    return Outcome(state, trial.reason, value)


def _operation(settings: SweepSettings) -> Operation:
    assert settings.operation is not None
    return Operation(settings.operation)


def _in_result(settings: SweepSettings, trial: OpenTrial) -> float | None:
    if trial.result is None or settings.operation == "training":
        return None
    return trial.result.metrics.get(settings.metric)


def _logged(store: Store, settings: SweepSettings, trial: OpenTrial, job: Job) -> float | None:
    """For a series that is no part of the result: its last value up to the job's model."""
    if not (job.result and best_rules(job.config)):
        return job.latest.get(_operation(settings), {}).get(settings.metric)
    end = job.result.iteration
    _, values = _read(store, settings, trial, max(end + 1 - _READ_AT_ONCE, 0), end)
    if not values:
        return None
    return math.nan if values[-1] is None else values[-1]


def _read(
    store: Store, settings: SweepSettings, trial: OpenTrial, start: int, end: int | None
) -> tuple[list[int], list[float | None]]:
    assert trial.job_id is not None
    history = store.history.history(
        trial.job_id, settings.metric, _operation(settings), _READ_AT_ONCE, start=start, end=end
    )
    return history.iteration, history.mean


def _never_logged(settings: SweepSettings, job: Job) -> str:
    during = str(settings.operation).removeprefix("training_")
    missing = f'it logged no "{settings.metric}" in {during}'
    for operation, names in job.latest.items():
        if settings.metric in names and operation != settings.operation:
            return f"{missing}, but did in {operation}; set sweep.operation to that"
    known = ", ".join(sorted(job.latest.get(_operation(settings), ()))[:20])
    return f"{missing}, only {known}; correct sweep.metric" if known else missing
