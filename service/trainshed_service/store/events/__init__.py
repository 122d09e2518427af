"""The event store: every logged value, stored once, and the curves drawn from them.

docs/architecture.md describes its tables and modules. Every commit leaves these invariants true,
and `tests/store/test_event_properties.py` checks what follows from them against plain Python.

1. One writer. Each write first locks the job's row and checks the attempt (`hold_attempt`).
2. Dense numbers. A job's events are numbered from 0 in the order of storage, with no gap, and
   `event_counts.events` is the next number. A cursor is therefore a number.
3. Once each. `deliveries` maps a rank's own count of its events to their numbers. An event that
   the rank's last delivery already covers is dropped.
4. No event changes. A restart hides events by lowering their track's `cut`, and adds a row to
   `rewinds`. An event is visible while its number is below the cut. Only `sweep` deletes events,
   after their job is gone.
5. Totals are of visible events: a track's `events`, `first_iteration` and `last_iteration`.
6. Every event is indexed. It lies within the bounds of exactly one of its track's chunks, or is
   one of the `pending` events that the track's own bounds describe. Bounds ignore the cut.
7. Rollups are exact outside the iterations of pending events. Readers take those iterations from
   the events. A bucket is recomputed, never adjusted, so no rounding error builds up.
8. Whatever changes a curve changes the row of one of its tracks, so those rows key its cache.
"""
