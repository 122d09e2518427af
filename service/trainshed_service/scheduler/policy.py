"""Which jobs start, where, and which make way. Pure: it sees a description and returns a plan."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from trainshed_core.config.job import Devices
from trainshed_core.schemas.cluster import Cluster, DeviceKind
from trainshed_service.scheduler.fair_share import (
    NEW_ACCOUNT,
    Account,
    Accounts,
    Quotas,
    counts_as,
    in_turn,
)

MAX_WANTED = 4
MAX_PLACE = 50
"""How many waiting jobs are told their place. Each start rewrites the reasons of them all."""


@dataclass(frozen=True, slots=True)
class Shape:
    """What one device is. A warm device serves any job that wants its shape."""

    kind: DeviceKind
    cpus: int

    @property
    def gpus(self) -> int:
        return 1 if self.kind == "cuda" else 0

    @property
    def weight(self) -> int:
        """How many devices it counts as, for its user's limit and use."""
        return counts_as(self.kind, self.cpus)

    def fits(self, cpus: int, gpus: int) -> int:
        """How many such devices these resources make."""
        return max(0, min(cpus // self.cpus, gpus) if self.gpus else cpus // self.cpus)

    def describe(self, count: int) -> str:
        cores = f" of {self.cpus} cores" if self.cpus > 1 else ""
        return f"{count} {self.kind} device{'' if count == 1 else 's'}{cores}"


def shape_of(devices: Devices, has_gpus: bool) -> Shape:
    on_gpus = devices.kind == "cuda" or (devices.kind == "auto" and has_gpus)
    return Shape("cuda" if on_gpus else "cpu", devices.cpus_per_device)


def _too_large(shape: Shape, least: int, nodes: Iterable[tuple[int, int]]) -> str | None:
    most = sum(shape.fits(cpus, gpus) for cpus, gpus in nodes)
    if most >= least:
        return None
    return f"the job needs {shape.describe(least)} and the cluster has {most}"


def never_fits(devices: Devices, cluster: Cluster) -> str | None:
    """Why a cluster that cannot grow will never run a job on these devices, if that is so."""
    if cluster.may_grow or not cluster.nodes:
        return None
    shape = shape_of(devices, any(node.gpus for node in cluster.nodes))
    sizes = [(node.cpus, node.gpus) for node in cluster.nodes]
    return _too_large(shape, devices.min_count or devices.count, sizes)


Placement = Counter[str]
"""How many devices on each node."""


@dataclass(frozen=True, slots=True)
class Demand:
    job_id: str
    shape: Shape
    count: int
    min_count: int
    priority: int
    order: int
    """Among one user's jobs of equal priority, the lower goes first."""
    held: Placement = field(default_factory=Counter)
    """Empty while the job is queued."""
    leaving: bool = False
    """Whether it is about to give its devices back."""
    owner: str = ""
    is_trial: bool = False
    submitted_at: int = 0
    overdue: bool = False
    """Whether it was asked to leave so long ago that there is no telling when it will."""

    @property
    def leaves_soon(self) -> bool:
        return self.leaving and not self.overdue

    @property
    def min_weight(self) -> int:
        return self.min_count * self.shape.weight

    @property
    def held_weight(self) -> int:
        return self.held.total() * self.shape.weight


@dataclass(slots=True)
class Room:
    """What one node has for our jobs."""

    cpus: int
    gpus: int
    free_cpus: int
    """Held neither by a job nor by another user of the cluster. Idle devices count as free."""
    free_gpus: int
    warm: Counter[Shape] = field(default_factory=Counter)
    tied: Counter[Shape] = field(default_factory=Counter)
    """Idle devices that are leased together with busy ones: not free, but there for their shape."""

    def fits(self, shape: Shape) -> int:
        return self.tied[shape] + shape.fits(self.free_cpus, self.free_gpus)

    def take(self, shape: Shape, count: int) -> None:
        """A negative count gives devices back."""
        tied = min(self.tied[shape], max(count, 0))
        self.tied[shape] -= tied
        self.warm[shape] = max(0, self.warm[shape] - max(count, 0))
        self.free_cpus -= (count - tied) * shape.cpus
        self.free_gpus -= (count - tied) * shape.gpus

    def vacate(self, shape: Shape, count: int) -> None:
        """A job gives its devices back, and with them those that its lease had tied."""
        self.take(shape, -count - self.tied.pop(shape, 0))

    def copy(self) -> "Room":
        return Room(self.cpus, self.gpus, self.free_cpus, self.free_gpus, +self.warm, +self.tied)


Rooms = dict[str, Room]


@dataclass
class Plan:
    start: dict[str, Placement] = field(default_factory=dict)
    suspend: dict[str, str] = field(default_factory=dict)
    """Running jobs that are to checkpoint and queue again, and why."""
    awaited: dict[str, str] = field(default_factory=dict)
    """Running jobs that make way, whether asked now or earlier, and the job that each is for."""
    wait: dict[str, str] = field(default_factory=dict)
    at_quota: set[str] = field(default_factory=set)
    """The users whose `max_devices` keeps a job waiting."""
    too_large: dict[str, str] = field(default_factory=dict)
    """Jobs that the whole cluster is too small for. They hold nobody up."""
    wanted: list[tuple[Shape, int]] = field(default_factory=list)
    """The first few different gangs that are waited for, for a cluster that can add nodes."""

    def make_way(self, job: Demand, holders: Iterable[Demand]) -> None:
        """`holders` are of lower priority than `job`, or leave anyway."""
        for holder in holders:
            if holder.priority < job.priority:
                self.awaited[holder.job_id] = job.job_id
            if not holder.leaving:
                why = f"preempted by job {job.job_id} of priority {job.priority}"
                self.suspend[holder.job_id] = why

    def want(self, shape: Shape, count: int) -> None:
        if len(self.wanted) < MAX_WANTED and (shape, count) not in self.wanted:
            self.wanted.append((shape, count))


def depth(running: Sequence[Demand], rooms: Rooms) -> int:
    """How many queued jobs that want the same devices can bear on a plan, from the first on.

    Each that starts or reserves takes a free core or counts on a running job.
    """
    free = sum(max(room.free_cpus, 0) + room.tied.total() for room in rooms.values())
    return free + len(running) + MAX_PLACE


def wait_reason(
    job: Demand, account: Account, place: int | None = None, reserved_for: str | None = None
) -> str:
    """`place` counts from 1. None is somewhere behind `MAX_PLACE`."""
    parts = [f"waiting for {job.shape.describe(job.min_count)}"]
    if place is None or place > MAX_PLACE:
        parts.append(f"at least {MAX_PLACE} jobs are ahead in the queue")
    else:
        parts.append(f"number {place} in the queue")
        if reserved_for:
            parts.append(f"the idle devices are reserved for job {reserved_for}")
    if job.priority == account.max_priority:
        parts.append(f"it is at {job.owner}'s max_priority of {account.max_priority}")
    return "; ".join(parts)


def plan(
    queued: Sequence[Demand],
    running: Sequence[Demand],
    rooms: Rooms,
    accounts: Accounts | None = None,
) -> Plan:
    """Serve the queue by priority, then by fair share, then by age, within each user's quota.

    A job that must wait reserves the devices that it will get, so later jobs fill only the gaps
    that do not delay it.
    """
    result = Plan()
    rooms, accounts = _copy(rooms), accounts or {}
    quotas = Quotas(running, accounts)
    sizes = [(room.cpus, room.gpus) for room in rooms.values()]
    too_large = cache(lambda shape, least: _too_large(shape, least, sizes))
    holders = list(running)
    exhausted: set[Shape] = set()  # Those of which every device, busy or not, is reserved.
    shapes = {job.shape for job in queued}
    reserved_for: dict[Shape, str] = {}  # The first job to reserve idle devices of each shape.
    place = 0
    for job in in_turn(queued, running, accounts):
        allowed = quotas.allowed(job, job.count)
        if job.min_count <= allowed < job.count:
            job = replace(job, count=allowed)
        if why := too_large(job.shape, job.min_count):
            result.too_large[job.job_id] = why
        elif allowed < job.min_count:
            result.wait[job.job_id], victims = quotas.hold_back(job)
            result.make_way(job, victims)
            result.at_quota.add(job.owner)
            continue
        elif job.shape not in exhausted and (count := _starts_on(job, holders, rooms)):
            result.start[job.job_id] = _take(job.shape, count, rooms)
            quotas.claim(job, count)
            continue
        else:
            place += 1
            quotas.claim(job, job.min_count)
            account = accounts.get(job.owner, NEW_ACCOUNT)
            result.wait[job.job_id] = wait_reason(job, account, place, reserved_for.get(job.shape))
            if job.shape not in exhausted:
                idle = {shape: _fits(shape, rooms) for shape in shapes - reserved_for.keys()}
                _reserve(job, holders, rooms, result)
                reserved_for |= {s: job.job_id for s in idle if _fits(s, rooms) < idle[s]}
                if not _fits_without(job.shape, holders, rooms):
                    exhausted.add(job.shape)
        result.want(job.shape, job.min_count)
    _grow(holders, rooms, quotas, result)
    return result


def _grow(holders: list[Demand], rooms: Rooms, quotas: Quotas, result: Plan) -> None:
    """Give what no queued job has taken or reserved to elastic jobs."""
    for job in sorted(holders, key=lambda job: (-job.priority, job.order)):
        if missing := quotas.allowed(job, job.count - job.held.total()):
            if more := min(missing, _fits(job.shape, rooms)):
                _take(job.shape, more, rooms)
                quotas.claim(job, more)
                if not job.leaving:
                    size = job.shape.describe(job.held.total() + more)
                    result.suspend[job.job_id] = f"growing to {size}"
            else:
                result.want(job.shape, missing)


def _copy(rooms: Rooms) -> Rooms:
    return {node: room.copy() for node, room in rooms.items()}


def _fits(shape: Shape, rooms: Rooms) -> int:
    return sum(room.fits(shape) for room in rooms.values())


def _fits_without(shape: Shape, jobs: Iterable[Demand], rooms: Rooms) -> int:
    return _fits(shape, _vacate(jobs, _copy(rooms)))


def _vacate(jobs: Iterable[Demand], rooms: Rooms) -> Rooms:
    for job in jobs:
        for node in job.held.keys() & rooms.keys():
            rooms[node].vacate(job.shape, job.held[node])
    return rooms


def _starts_on(job: Demand, holders: list[Demand], rooms: Rooms) -> int:
    """An elastic job does not start small just before more devices come free."""
    free = _fits(job.shape, rooms)
    if free >= job.count:
        return job.count
    leaving = [holder for holder in holders if holder.leaves_soon]
    worthwhile = free >= job.min_count and _fits_without(job.shape, leaving, rooms) == free
    return free if worthwhile else 0


def _take(shape: Shape, count: int, rooms: Rooms) -> Placement:
    """Devices on as few nodes as will do: warm ones first, then the tightest fit."""
    placement: Placement = Counter()
    while missing := count - placement.total():

        def merit(node: str, missing: int = missing) -> tuple[int, ...]:
            room = rooms[node]
            got = min(room.fits(shape), missing)
            spares_gpus = room.gpus == 0
            return got, min(room.warm[shape], got), spares_gpus, -room.fits(shape)

        node = max(sorted(rooms), key=merit)
        placement[node] = min(rooms[node].fits(shape), missing)
        rooms[node].take(shape, placement[node])
    return placement


def _reserve(job: Demand, holders: list[Demand], rooms: Rooms, result: Plan) -> None:
    """Set aside what `job` will start on, preempting if that is enough.

    The jobs whose devices it counts on leave `holders`, so that no other job counts on them too.
    """
    # Those that leave soon, the cheapest to preempt, the overdue, and those likely to end first.
    ranked = sorted(
        holders,
        key=lambda holder: (
            not holder.leaves_soon,
            job.priority if holder.overdue else min(holder.priority, job.priority),
            not holder.overdue,
            -holder.order if holder.priority < job.priority else holder.order,
        ),
    )
    needed: list[Demand] = []
    then = _copy(rooms)
    for holder in ranked:
        if _fits(job.shape, then) >= job.min_count:
            break
        needed.append(holder)
        _vacate([holder], then)
    later = _fits(job.shape, then)
    enough = min(later, job.min_count)
    for holder in needed[::-1]:
        rest = [other for other in needed if other is not holder]
        if _fits_without(job.shape, rest, rooms) >= enough:
            needed = rest
    victims = [holder for holder in needed if not holder.leaving]
    if later >= job.min_count and all(victim.priority < job.priority for victim in victims):
        result.make_way(job, needed)

    then = _vacate(needed, _copy(rooms))
    _take(job.shape, min(job.count, _fits(job.shape, then)), then)
    for node, room in rooms.items():
        room.free_cpus = min(room.free_cpus, then[node].free_cpus)
        room.free_gpus = min(room.free_gpus, then[node].free_gpus)
        room.tied &= then[node].tied
    for holder in needed:
        holders.remove(holder)
