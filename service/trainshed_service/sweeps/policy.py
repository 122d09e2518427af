"""How many trials start, and when a sweep pauses or ends. Pure: it sees rows and gives a plan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainshed_core.config.job import Devices
from trainshed_core.schemas.cluster import Cluster
from trainshed_core.schemas.jobs import ACTIVE, ENDED, State
from trainshed_core.schemas.service import Role
from trainshed_core.schemas.sweeps import TrialState
from trainshed_service.scheduler.policy import shape_of
from trainshed_service.store.trials import FIRST_TRIALS, Standing, TrialRecord

FEW_FAILURES = 4
"""A sweep gives up when so many first trials fail alike, though each parameter was varied.

Where they share a parameter's value, which may be the cause, it takes `FIRST_TRIALS` of them.
"""


@dataclass(frozen=True)
class Plan:
    state: State
    reason: str
    start: int = 0
    """How many trials to submit."""


def room_for(devices: Devices, cluster: Cluster, max_devices: int | None = None) -> int:
    """The most trials that may be queued or running at once.

    The queue is served by age, so a sweep that queues no more than the cluster holds keeps another
    job waiting only until a trial ends. One more asks a cluster that can grow for a node.
    """
    shape = shape_of(devices, any(node.gpus for node in cluster.nodes))
    total = sum(shape.fits(node.cpus, node.gpus) for node in cluster.nodes if not node.problem)
    room = total // devices.count + cluster.may_grow
    if max_devices is not None:  # Trials that only waited would be drawn knowing less.
        room = min(room, max_devices // (devices.count * shape.weight))
    return max(room, 1)


def plan(sweep: Standing, room: int) -> Plan:
    if sweep.state in ENDED or sweep.state == State.PAUSED:
        return Plan(sweep.state, sweep.reason)
    states = [trial.job_state for trial in sweep.open]
    holds_devices = not ACTIVE.isdisjoint(states)
    hopeless = not (sweep.has_value or sweep.insists) and _fail_alike(sweep)
    left = 0 if hopeless else sweep.trials - sweep.submitted
    if not (left or states):
        return _ending(sweep, hopeless)
    if sweep.pausing:
        return _PAUSED if set(states) <= {State.PAUSED} else Plan(sweep.state, sweep.reason)
    if left and sweep.role not in (Role.MEMBER, Role.ADMIN):
        return _without_owner(sweep)
    going = len(states) - states.count(State.PAUSED)
    start = max(min(left, min(sweep.parallel or room, room) - going), 0)
    if not (going or start):
        return Plan(State.RUNNING, "waiting for its paused trials to be resumed or cancelled")
    if sweep.state == State.QUEUED and not holds_devices and sweep.submitted == len(states):
        return Plan(State.QUEUED, sweep.reason, start)
    return Plan(State.RUNNING, "running trials", start)


_PAUSED = Plan(State.PAUSED, "paused by request")


def _without_owner(sweep: Standing) -> Plan:
    """Whoever may submit no job gets no further trial either. Those that they have go on."""
    why = "its owner is now a viewer" if sweep.role else "its owner was removed"
    if sweep.open:
        return Plan(State.RUNNING, f"{why}, so it starts no further trial")
    return Plan(State.PAUSED if sweep.role else State.CANCELLED, why)


def _ending(sweep: Standing, hopeless: bool) -> Plan:
    if sweep.has_value:
        return Plan(State.SUCCEEDED, f"completed {sweep.submitted:,} trials")
    if hopeless:
        return Plan(State.FAILED, f"its first trials all failed alike: {sweep.first[0].reason}")
    first = sweep.first[0]
    return Plan(State.FAILED, f"no trial gave a value; the first is {first.state}: {first.reason}")


def _fail_alike(sweep: Standing) -> bool:
    """Whether the first trials point to a fault of the config or the code, not of a parameter."""
    swept = [key for key, parameter in sweep.settings.parameters.items() if parameter.size != 1]
    for count in range(FEW_FAILURES, len(sweep.first) + 1):
        first = sweep.first[:count]
        if any(trial.state != TrialState.FAILED for trial in first):
            return False
        # Sizes and iterations in a message differ between trials.
        if len({re.sub(r"\d+", "", trial.reason or "") for trial in first}) > 1:
            return False
        if count == FIRST_TRIALS or all(_varies(key, first) for key in swept):
            return True
    return False


def _varies(key: str, trials: Sequence[TrialRecord]) -> bool:
    return any(trial.parameters[key] != trials[0].parameters[key] for trial in trials)


def is_reported(step: int) -> bool:
    """Whether the pruner sees this step: each of the first 16, then 8 in each doubling.

    That bounds what a trial stores, however often its metric is logged.
    """
    return step % (1 << max(step.bit_length() - 4, 0)) == 0
