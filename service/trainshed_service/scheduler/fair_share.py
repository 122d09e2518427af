"""Whose job is next, and how many devices each user may have. Pure, like the policy.

Limits and use count a device of many cores as several: see `counts_as`.
"""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainshed_service.scheduler.policy import Demand

HELD_SECONDS = 600
"""A device that a user holds counts as so much use, so that devices which come free together are
spread over those who wait."""
CORES_PER_GPU = 8
"""So many cores come with a GPU, as far as limits and use go."""


def counts_as(kind: str | None, cpus: int) -> int:
    """How many devices one of so many cores counts as, for `max_devices` and for use."""
    return math.ceil(cpus / CORES_PER_GPU) if kind == "cuda" else cpus


@dataclass(frozen=True, slots=True)
class Account:
    """One user's use and limits."""

    recent_seconds: float = 0
    """The device-seconds that they have had lately."""
    last_held_at: int = 0
    """When they last held a device."""
    max_devices: int | None = None
    max_priority: int | None = None

    def use_with(self, devices: int) -> float:
        """What the user is ranked by while they hold so many devices."""
        return self.recent_seconds + devices * HELD_SECONDS


Accounts = Mapping[str, Account]
NEW_ACCOUNT = Account()


def in_turn(
    queued: Iterable["Demand"], running: Iterable["Demand"], accounts: Accounts
) -> Iterator["Demand"]:
    """The jobs by priority, then by whose owner has used least lately, then by age.

    One exception bounds the wait behind a sweep: once its owner has had devices while another
    user's job waited with none, that job goes before any further trial, whatever the two have used.
    """
    lines: defaultdict[str, deque[Demand]] = defaultdict(deque)
    for job in sorted(queued, key=lambda job: (-job.priority, job.order)):
        lines[job.owner].append(job)
    counted: Counter[str] = Counter()
    for job in running:
        counted[job.owner] += job.held_weight

    def turn(owner: str) -> tuple[int, float, int, str]:
        job, account = lines[owner][0], accounts.get(owner, NEW_ACCOUNT)
        return -job.priority, account.use_with(counted[owner]), job.order, owner

    def has_had_no_turn(owner: str) -> bool:
        job, account = lines[owner][0], accounts.get(owner, NEW_ACCOUNT)
        return not (job.is_trial or counted[owner]) and account.last_held_at <= job.submitted_at

    def has_passed(owner: str, waiter: str) -> bool:
        last_held_at = accounts.get(owner, NEW_ACCOUNT).last_held_at
        return counted[owner] > 0 or last_held_at > lines[waiter][0].submitted_at

    turns = sorted(map(turn, lines))
    unserved = [each for each in turns if has_had_no_turn(each[-1])]
    while turns:
        taken, job = turns[0], lines[turns[0][-1]][0]
        if job.is_trial:
            equals = (each for each in unserved if each[0] == -job.priority)
            taken = next((each for each in equals if has_passed(job.owner, each[-1])), taken)
        if taken is turns[0]:
            heapq.heappop(turns)
        else:
            turns.remove(taken)
            heapq.heapify(turns)
        if taken in unserved:
            unserved.remove(taken)
        owner = taken[-1]
        job = lines[owner].popleft()
        yield job
        counted[owner] += job.min_weight
        if lines[owner]:
            heapq.heappush(turns, turn(owner))


def quota_reason(job: "Demand", max_devices: int) -> str:
    limit = f"{job.owner}'s max_devices of {max_devices}"
    if job.min_weight > max_devices:
        needs = f"{job.min_weight}{' with its cores' if job.shape.weight > 1 else ''}"
        return f"waiting for a higher limit: it needs {needs}, which is more than {limit}"
    return f"waiting for room in {limit}, which their other jobs take up"


class Quotas:
    """Keeps one plan within each user's `max_devices`."""

    def __init__(self, running: Iterable["Demand"], accounts: Accounts) -> None:
        self._limits = {n: a.max_devices for n, a in accounts.items() if a.max_devices is not None}
        self._holders: defaultdict[str, list[Demand]] = defaultdict(list)
        self._claimed: Counter[str] = Counter()
        self._coming_free: Counter[str] = Counter()
        for job in running:
            self._holders[job.owner].append(job)
            self._claimed[job.owner] += job.held_weight

    def allowed(self, job: "Demand", wanted: int) -> int:
        """How many of `wanted` further devices the job may have."""
        if job.owner not in self._limits:
            return wanted
        left = self._limits[job.owner] - self._claimed[job.owner]
        return max(min(wanted, left // job.shape.weight), 0)

    def claim(self, job: "Demand", devices: int) -> None:
        """Also for a job that waits, or its owner's later, smaller jobs would starve it."""
        self._claimed[job.owner] += devices * job.shape.weight

    def hold_back(self, job: "Demand") -> tuple[str, list["Demand"]]:
        """For a job past the limit: why it waits, and its owner's jobs that make way for it."""
        owner, limit = job.owner, self._limits[job.owner]
        reason = quota_reason(job, limit)
        if job.min_weight > limit:
            return reason, []
        self.claim(job, job.min_count)
        excess = self._claimed[owner] - self._coming_free[owner] - limit
        able = [
            each for each in self._holders[owner] if each.leaving or each.priority < job.priority
        ]
        able.sort(key=lambda each: (not each.leaves_soon, each.overdue, each.priority, -each.order))
        needed = []
        for holder in able:
            if excess > 0:
                needed.append(holder)
                excess -= holder.held_weight
        if excess > 0:
            return reason, []
        for holder in needed:
            self._holders[owner].remove(holder)
            self._coming_free[owner] += holder.held_weight
        return reason, needed
