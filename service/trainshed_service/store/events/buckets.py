"""The arithmetic of curves: from events to iterations, and from iterations to buckets."""

import numpy as np
from numpy.typing import NDArray

POINT = np.dtype(
    [("iteration", "<i8"), ("rank", "<i8"), ("time", "<i8"), ("value", "<f8"), ("weight", "<f8")]
)
"""What a curve needs of an event."""

BUCKET = np.dtype(
    [
        ("iteration", "<i8"),  # the first that has a value
        ("time", "<i8"),  # of that iteration
        ("count", "<i4"),  # of iterations that have a value
        ("nonfinite", "<i4"),  # of iterations whose value is left out of the next four
        ("weight", "<f8"),
        ("mean", "<f8"),
        ("min", "<f8"),
        ("max", "<f8"),
    ]
)
"""A stretch of a curve. Rollups are stored in this layout, so changing it takes a migration."""

Records = NDArray[np.void]
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

HEAVIEST = 1e280
"""The most that an event weighs in a mean, so that any number of them have a finite total."""


def run_starts(keys: NDArray[np.integer]) -> Indices:
    """Where each run of equal keys begins."""
    begins = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=begins[1:])
    return np.flatnonzero(begins)


def join(parts: list[Records], dtype: np.dtype[np.void]) -> Records:
    """Concatenate as bytes, since NumPy would copy field by field."""
    return np.frombuffer(b"".join(part.tobytes() for part in parts), dtype)


def weighted_means(
    values: Floats, weights: Floats, starts: Indices, counts: NDArray[np.integer] | int = 1
) -> Floats:
    """The mean of each run. Values without weight matter, by `counts`, only if none has any."""
    if len(starts) == len(values):
        return values
    sizes = np.diff(starts, append=len(values))
    totals = np.add.reduceat(weights, starts)
    if not totals.all():
        weights = np.where(np.repeat(totals, sizes) > 0, weights, counts)
        totals = np.add.reduceat(weights, starts)
    with np.errstate(all="ignore"):
        # Shares of at most 1 keep huge values from overflowing, but for rounding in the last
        # place. The clip mends that, and makes the mean of equal values exactly that value.
        shares = weights / np.repeat(totals, sizes)
        counted = weights > 0
        means = np.add.reduceat(np.where(counted, shares * values, 0), starts)
    lowest = np.minimum.reduceat(np.where(counted, values, np.inf), starts)
    highest = np.maximum.reduceat(np.where(counted, values, -np.inf), starts)
    return np.where(totals > 0, np.clip(means, lowest, highest), 0)


def by_iteration(points: Records) -> Records:
    """The curve of these events: a bucket for each iteration, with the mean of its events."""
    # By rank too, so that the rounding does not depend on which rank's events came first.
    points = points.take(np.lexsort((points["rank"], points["iteration"])))
    starts = run_starts(points["iteration"])
    weights = np.minimum(points["weight"], HEAVIEST)
    means = weighted_means(points["value"], weights, starts)
    finite = np.isfinite(means)
    curve = np.empty(len(starts), BUCKET)
    curve["iteration"] = points["iteration"][starts]
    curve["time"] = np.maximum.reduceat(points["time"], starts)
    curve["count"] = 1
    curve["nonfinite"] = ~finite
    curve["weight"] = np.where(finite, np.add.reduceat(weights, starts), 0)
    curve["mean"] = np.where(finite, means, 0)
    curve["min"] = np.where(finite, means, np.inf)
    curve["max"] = np.where(finite, means, -np.inf)
    return curve


def merge(buckets: Records, starts: Indices) -> Records:
    """One bucket for each run of buckets."""
    merged = buckets.take(starts)
    if len(merged) < len(buckets):
        finite = buckets["count"] - buckets["nonfinite"]
        merged["mean"] = weighted_means(buckets["mean"], buckets["weight"], starts, finite)
        for field in ("count", "nonfinite", "weight"):
            merged[field] = np.add.reduceat(buckets[field], starts)
        merged["min"] = np.minimum.reduceat(buckets["min"], starts)
        merged["max"] = np.maximum.reduceat(buckets["max"], starts)
    return merged


def widen(buckets: Records, width: int) -> Records:
    """Merge the buckets that lie between the same multiples of `width`."""
    return merge(buckets, run_starts(buckets["iteration"] // width))
