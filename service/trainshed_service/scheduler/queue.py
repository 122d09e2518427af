"""The queued jobs, kept so that a pass costs the same however many there are."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator

from trainshed_service.scheduler.entry import JobEntry


class JobQueue:
    """Jobs that ask for the same devices share a lane, in the order in which they would start.

    No job overtakes another of its lane, so the policy needs only the front of each.
    """

    def __init__(self) -> None:
        self._lanes: dict[Hashable, list[JobEntry]] = {}

    def __iter__(self) -> Iterator[JobEntry]:
        return (entry for lane in self._lanes.values() for entry in lane)

    def add(self, entry: JobEntry) -> None:
        insort(self._lanes.setdefault(_lane(entry), []), entry, key=_order)

    def remove(self, entry: JobEntry) -> None:
        """Call it before the entry's row changes, since the row gives its place."""
        lane = self._lanes[_lane(entry)]
        del lane[bisect_left(lane, _order(entry), key=_order)]
        if not lane:
            del self._lanes[_lane(entry)]

    def front(self, depth: int, now: int) -> tuple[list[JobEntry], list[JobEntry]]:
        """The first `depth` jobs of each lane that may start, and those passed that back off."""
        ready: list[JobEntry] = []
        backing_off = []
        for lane in self._lanes.values():
            enough = len(ready) + depth
            for entry in lane:
                if len(ready) == enough:
                    break
                if entry.row.not_before > now:
                    backing_off.append(entry)
                elif entry.attempt is None:
                    ready.append(entry)
        return ready, backing_off


def _lane(entry: JobEntry) -> Hashable:
    """All that the policy tells jobs apart by, but for `_order`."""
    return entry.devices, entry.row.device_kind


def _order(entry: JobEntry) -> tuple[int, int]:
    return -entry.row.priority, entry.row.key
