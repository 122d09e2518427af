"""Hiding the events that a restart is about to log again."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from sqlalchemy import Connection, bindparam, insert, select, update

from trainshed_service.store.events import state
from trainshed_service.store.events.rollups import Curves, Span
from trainshed_service.store.events.selection import Selection
from trainshed_service.store.events.state import Sender, Track
from trainshed_service.store.tables.events import event_counts, events, rewinds, tracks

Keep = tuple[int, Sequence[int]]
"""The attempt that took a checkpoint, and how many events each of its ranks had logged by then."""

_CANDIDATES = state.TRACKS.where(
    tracks.c.attempt.between(bindparam("first"), bindparam("last")), tracks.c.events > 0
)


def supersede(connection: Connection, key: int, attempt: int, keep: Keep | None) -> None:
    """Cut the tracks of the attempts before `attempt` back to `keep`. The caller holds the job."""
    kept_attempt, kept_events = keep or (-1, ())

    @cache
    def cut_of(rank: int) -> int:
        """The number that the rank's first event after the checkpoint has, or would have."""
        count = kept_events[rank] if rank < len(kept_events) else 0
        sender = Sender(job=key, attempt=kept_attempt, rank=rank)
        delivery = state.find_delivery(connection, sender, count)
        if delivery is None:
            return 0
        return delivery.number + min(count - delivery.first, delivery.length)

    attempts = {"job": key, "first": kept_attempt, "last": attempt - 1}
    stale: dict[tuple[str, str], list[tuple[int, Span]]] = defaultdict(list)
    for track in state.load_tracks(connection, _CANDIDATES, attempts):
        cut = cut_of(track.rank) if track.attempt == kept_attempt else 0
        if cut >= track.cut or cut > track.bounds.last_number:
            continue
        if span := _cut(connection, key, track, cut):
            stale[track.name, track.operation].append((track.rank, span))
    if not stale:
        return
    for (name, operation), changes in stale.items():
        Curves.load(connection, key, name, operation).refresh(changes)
    number = state.read_counts(connection, key).rewinds
    iteration = min(start for changes in stale.values() for _, (start, _) in changes)
    connection.execute(
        insert(rewinds).values(job=key, number=number, attempt=attempt, iteration=iteration)
    )
    connection.execute(
        update(event_counts).where(event_counts.c.job == key).values(rewinds=number + 1)
    )


def _cut(connection: Connection, key: int, track: Track, cut: int) -> Span | None:
    """Supersede a track's events from the number `cut` on. Returns their iterations, if any."""
    filters = {name: getattr(track, name) for name in ("name", "operation", "rank", "attempt")}
    count, lowest, highest = Selection(connection, key, filters).extent(cut, track.cut)
    if not count:
        return None
    track.cut, track.events = cut, track.events - count
    if track.events:
        kept = select(events.c.iteration).where(events.c.track == track.id, events.c.number < cut)
        track.first_iteration, track.last_iteration = (
            connection.execute(kept.order_by(order).limit(1)).scalar_one()
            for order in (events.c.iteration, events.c.iteration.desc())
        )
    state.save_tracks(connection, [track])
    return lowest, highest + 1
