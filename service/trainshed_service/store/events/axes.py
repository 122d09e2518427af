"""How far a job had got at each iteration: in epochs, in samples and in seconds."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate, pairwise

import numpy as np
from sqlalchemy import Connection, bindparam, func, select

from trainshed_core.at import Operation
from trainshed_core.schemas.history import Axis, AxisUnit
from trainshed_service.store.bulk import fetch_tuples
from trainshed_service.store.database import Database
from trainshed_service.store.events.buckets import Records
from trainshed_service.store.events.planner import IndexedDatabase
from trainshed_service.store.events.rollups import WIDTHS, Curves, Span
from trainshed_service.store.ownership import JobRow, job_row
from trainshed_service.store.tables.events import events, tracks

Knots = list[tuple[int, float]]

_FEWEST_BUCKETS = 200
_START = (-1, 0.0)
_OWN = (
    tracks.c.job == bindparam("job"),
    tracks.c.operation == Operation.TRAINING.value,
    tracks.c.rank == 0,
    tracks.c.events > 0,
)
_LENGTHS = select(tracks.c.name, tracks.c.events).where(*_OWN)
_EPOCH_ENDS = (
    select(func.max(events.c.iteration), events.c.epoch)
    .join_from(tracks, events, (events.c.track == tracks.c.id) & (events.c.number < tracks.c.cut))
    .where(*_OWN, tracks.c.name == bindparam("name"))
    .group_by(events.c.epoch)
)


class AxisStore:
    def __init__(self, database: Database) -> None:
        self._database = IndexedDatabase(database)

    def axis(self, job_id: str, unit: AxisUnit) -> Axis:
        measure = {"epochs": _epochs, "samples": _samples, "seconds": _seconds}[unit]
        with self._database.read() as connection:
            knots = measure(connection, job_row(connection, job_id))
        # A script may log its iterations and epochs in any order.
        knots = sorted(dict(knots).items())
        if len(knots) < 2:
            return Axis(iteration=[], value=[])
        iterations, values = zip(*knots, strict=True)
        return Axis(iteration=list(iterations), value=list(accumulate(values, max)))


def _epochs(connection: Connection, job: JobRow) -> Knots:
    config = job.config
    name = _longest_series(connection, job) if config.get("script") else "epoch_loss"
    rows = fetch_tuples(connection, _EPOCH_ENDS, {"job": job.key, "name": name})
    if not rows and job.total_iterations and config["epochs"] and not config["iterations"]:
        return [_START, (job.total_iterations - 1, config["epochs"])]
    # Many scripts count their epochs from 1.
    first = min((epoch for _, epoch in rows), default=0)
    this_one = 0.0 if first == 1 and config.get("script") and not config["init_from"] else 1.0
    knots = [_START, *sorted((iteration, epoch + this_one) for iteration, epoch in rows)]
    lengths = [later[0] - earlier[0] for earlier, later in pairwise(knots)]
    if len(lengths) > 1:
        is_cut_short = lengths[-1] < lengths[-2]
    else:
        is_cut_short = bool(config.get("script")) or knots[-1][0] + 1 == config["iterations"]
    return knots[:-1] if is_cut_short else knots


def _samples(connection: Connection, job: JobRow) -> Knots:
    """Each rate is weighted by its seconds, so their products are the rows since the last one."""
    if job.config.get("script") or not job.config["data"]:
        return []
    curves = Curves.load(connection, job.key, "samples_per_second", Operation.TRAINING)
    spans = _spans(curves)
    if not spans:
        return [_START, (0, job.config["batch_size"])]
    curve = _sketch(curves, (spans[0][0], spans[-1][1]))
    rows = curve["mean"] * curve["weight"]
    # A bucket stands at its first event, by which only that event's share had been seen.
    seen = np.cumsum(rows) - rows + rows / curve["count"]
    start = job.config["init_from"]
    done = start["checkpoint"] + 1 if start and not start["weights_only"] else 0
    seen += done * job.config["batch_size"]
    return [_START, *zip(curve["iteration"].tolist(), seen.tolist(), strict=True)]


def _seconds(connection: Connection, job: JobRow) -> Knots:
    """The clock stands still between attempts, so pauses and superseded work do not count."""
    curves = Curves.load(connection, job.key, _longest_series(connection, job), Operation.TRAINING)
    knots: Knots = []
    for start, stop in _spans(curves):
        parts = _sketch(curves, (start, stop)), curves.read_iterations(0, (stop - 1, stop))
        curve = np.concatenate(parts)
        seconds = (curve["time"] - curve["time"][0]) / 1000 + (knots[-1][1] if knots else 0)
        knots += zip(curve["iteration"].tolist(), seconds.tolist(), strict=True)
    return knots


def _longest_series(connection: Connection, job: JobRow) -> str:
    lengths: Counter[str] = Counter()
    for name, length in sorted(fetch_tuples(connection, _LENGTHS, {"job": job.key})):
        lengths[name] += length
    return max(lengths, key=lengths.__getitem__, default="")


def _spans(curves: Curves) -> list[Span]:
    """The iterations of each attempt that has visible events on rank 0."""
    own = (track for track in curves.tracks if track.events and track.rank == 0)
    return sorted((track.first_iteration, track.last_iteration + 1) for track in own)


def _sketch(curves: Curves, span: Span) -> Records:
    """Rank 0's curve, in a few thousand buckets at most."""
    level = bisect_right(WIDTHS, (span[1] - span[0]) // _FEWEST_BUCKETS) - 1
    return curves.read(0, span, level)
