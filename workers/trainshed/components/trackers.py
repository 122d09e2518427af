"""Turns a tracker into plain functions of the iteration, which are all that an update calls."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from trainshed.components.globs import winners
from trainshed.usercode import call_factory
from trainshed_core.config import trackers
from trainshed_core.config.base import Python
from trainshed_core.errors import JobError

Schedule = Callable[[int], float]


@dataclass(frozen=True, slots=True)
class Track:
    """Parameters that a tracker gives the same values."""

    names: Sequence[str]
    schedule: Schedule
    patterns: tuple[str, ...] = ()
    """The `fixed_per_var` keys that lead here, outermost first."""


def build_tracks(
    tracker: trackers.TrackerConfig, names: Sequence[str], length: int | None, field: str
) -> list[Track]:
    """Each of `names` in exactly one track. `length` is the job's, less the warm-ups so far."""
    match tracker:
        case trackers.FixedPerVar():
            return _per_variable(tracker, names, length, field)
        case trackers.WarmUp():
            left = None if length is None else length - tracker.iterations
            tracks = build_tracks(tracker.main, names, left, f"{field}.main")
            return [replace(each, schedule=_warm_up(tracker, each.schedule)) for each in tracks]
        case Python():
            function = call_factory(tracker, field)
            if not callable(function):
                raise JobError(
                    f"{field}: {tracker.factory} returned a {type(function).__name__}; it must "
                    "return a function (parameter_name, iteration) -> float"
                )
            return [Track([name], _checked(function, name, field)) for name in names]
        case trackers.Fixed():
            return [Track(names, _constant(tracker.value))]
        case float() | int():
            return [Track(names, _constant(float(tracker)))]
        case trackers.Factor():
            every = tracker.every_iterations
            powers = _powers(tracker.base, tracker.factor, field)
            return [Track(names, lambda n: max(tracker.min, powers(n // every)))]
        case trackers.MultiFactor():
            milestones = sorted(tracker.milestones)
            powers = _powers(tracker.base, tracker.factor, field)
            return [Track(names, lambda n: powers(bisect_right(milestones, n)))]
        case trackers.Linear():
            return [Track(names, _linear(tracker))]
        case trackers.Cosine():
            cosine = _decay(tracker, length, field, lambda x: (1 + math.cos(math.pi * x)) / 2)
            return [Track(names, cosine)]
        case trackers.Polynomial():
            power = tracker.power
            return [Track(names, _decay(tracker, length, field, lambda x: (1 - x) ** power))]
        case trackers.Cyclical():
            return [Track(names, _cyclical(tracker))]
        case _:
            assert_never(tracker)


def _per_variable(
    tracker: trackers.FixedPerVar, names: Sequence[str], length: int | None, field: str
) -> list[Track]:
    won = winners(tracker.values, names, f"{field}.values")
    rest = [name for name in names if name not in won]
    tracks = build_tracks(tracker.default, rest, length, f"{field}.default") if rest else []
    for pattern in sorted(tracker.values):
        own = [name for name, winner in won.items() if winner == pattern]
        entry = build_tracks(tracker.values[pattern], own, length, f"{field}.values.{pattern}")
        tracks += [replace(each, patterns=(pattern, *each.patterns)) for each in entry]
    return tracks


def _constant(value: float) -> Schedule:
    return lambda _: value


def _powers(base: float, factor: float, field: str) -> Schedule:
    def value(exponent: int) -> float:
        try:
            return base * math.pow(factor, exponent)
        except OverflowError:
            raise JobError(
                f"{field}: {factor} to the power of {exponent} is too large; lower `factor`"
            ) from None

    return value


def _linear(tracker: trackers.Linear) -> Schedule:
    highest = math.inf if tracker.max is None else tracker.max
    return lambda n: min(highest, max(tracker.min, tracker.base + tracker.slope * n))


def _decay(
    tracker: trackers.Decay, length: int | None, field: str, shape: Callable[[float], float]
) -> Schedule:
    """`shape` falls from 1 to 0 as its argument goes from 0 to 1."""
    span = tracker.iterations or length
    if span is None:
        raise JobError(
            f"{field}.iterations: the job's length is not known ahead; give `iterations` here "
            "or for the job"
        )
    # A warm-up may outlast the job, and still aims at the first value.
    span = max(span, 1)
    final, height = tracker.final, tracker.base - tracker.final
    return lambda n: final + height * shape(n / span) if n < span else final


def _cyclical(tracker: trackers.Cyclical) -> Schedule:
    up = tracker.up_iterations
    down = tracker.down_iterations or up
    per_cycle = 0.5 if tracker.mode == "triangular2" else 1.0

    def value(n: int) -> float:
        cycle, step = divmod(n, up + down)
        wave = step / up if step <= up else (up + down - step) / down
        scale = per_cycle**cycle * tracker.gamma**n
        return tracker.base + (tracker.max - tracker.base) * wave * scale

    return value


def _warm_up(tracker: trackers.WarmUp, main: Schedule) -> Schedule:
    span, begin = tracker.iterations, tracker.begin
    rise = main(0) - begin if tracker.mode == "linear" else 0.0
    return lambda n: begin + rise * n / span if n < span else main(n - span)


def _checked(function: Callable[[str, int], float], name: str, field: str) -> Schedule:
    def value(n: int) -> float:
        given = function(name, n)
        try:
            if 0 <= (number := float(given)) < math.inf:
                return number
        except (TypeError, ValueError):
            pass
        raise JobError(
            f'{field}: the tracker gave {given!r} for "{name}" at iteration {n}; it must give a '
            "finite number that is not negative"
        )

    return value
