"""The queued jobs, kept so that a pass costs the same however many there are."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from itertools import islice

from trainshed_service.scheduler.entry import JobEntry
from trainshed_service.scheduler.fair_share import NEW_ACCOUNT, Account, Accounts

_Turn = tuple[int, float, int, JobEntry]


class JobQueue:
    """One user's jobs that ask for the same devices share a lane, in the order of their starts.

    No job overtakes another of its lane, so the policy needs only the front of each.
    """

    def __init__(self) -> None:
        self._lanes: dict[Hashable, dict[str, list[JobEntry]]] = {}
        """By the devices, and then by the owner."""

    def __iter__(self) -> Iterator[JobEntry]:
        return (e for lanes in self._lanes.values() for lane in lanes.values() for e in lane)

    @property
    def owners(self) -> set[str]:
        return {owner for lanes in self._lanes.values() for owner in lanes}

    def add(self, entry: JobEntry) -> None:
        lanes = self._lanes.setdefault(_devices(entry), {})
        insort(lanes.setdefault(entry.row.owner, []), entry, key=_order)

    def remove(self, entry: JobEntry) -> None:
        """Call it before the entry's row changes, since the row gives its place."""
        lanes = self._lanes[_devices(entry)]
        lane = lanes[entry.row.owner]
        del lane[bisect_left(lane, _order(entry), key=_order)]
        if not lane:
            del lanes[entry.row.owner]
        if not lanes:
            del self._lanes[_devices(entry)]

    def front(
        self, depth: int, now: int, accounts: Accounts
    ) -> tuple[list[JobEntry], list[JobEntry]]:
        """The jobs that may start next, and those passed on the way that back off.

        That is the first of each lane, and `depth` in all of those that ask for the same devices.
        """
        ready: list[JobEntry] = []
        backing_off: list[JobEntry] = []

        def turns(lane: list[JobEntry], account: Account) -> Iterator[_Turn]:
            devices = 0
            for entry in lane:
                if entry.row.not_before > now:
                    backing_off.append(entry)
                elif entry.attempt is None:
                    yield -entry.row.priority, account.use_with(devices), entry.row.key, entry
                    devices += entry.devices.min_count or entry.devices.count
                    if account.max_devices is not None and devices > account.max_devices:
                        return

        for lanes in self._lanes.values():
            lines = [turns(lane, accounts.get(name, NEW_ACCOUNT)) for name, lane in lanes.items()]
            firsts = [turn for line in lines for turn in islice(line, 1)]
            ready += [turn[-1] for turn in (*firsts, *islice(heapq.merge(*lines), depth - 1))]
        return ready, backing_off


def _devices(entry: JobEntry) -> Hashable:
    """All that the policy tells jobs apart by, but for their owner and `_order`."""
    return entry.devices, entry.row.device_kind


def _order(entry: JobEntry) -> tuple[int, int]:
    return -entry.row.priority, entry.row.key
