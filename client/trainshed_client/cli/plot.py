"""Curves drawn in Braille characters, each of which holds two by four dots."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rich.text import Text

from trainshed_client.cli.text import counted, number, plain
from trainshed_core.schemas.history import History

MARGIN = 11
"""The columns left of the curves, for the values."""

_COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "bright_white")
_MARKS = "o+x*#@"
_BRAILLE = 0x2800
_DOT_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    steps: int

    def place(self, value: float) -> int:
        if self.high == self.low:
            return self.steps // 2
        # Halved, since the span of a diverging loss can overflow.
        share = (value / 2 - self.low / 2) / (self.high / 2 - self.low / 2 or 1)
        return round(share * (self.steps - 1))

    def value(self, share: float) -> float:
        return self.low * (1 - share) + self.high * share


class _Canvas:
    """What is drawn later gives a character its colour."""

    def __init__(self, columns: int, rows: int) -> None:
        self._columns, self._rows = columns, rows
        self._dots: dict[tuple[int, int], int] = {}
        self._marks: dict[tuple[int, int], str] = {}
        self._styles: dict[tuple[int, int], str] = {}

    def line(self, start: tuple[int, int], end: tuple[int, int], style: str) -> None:
        steps = max(abs(end[0] - start[0]), abs(end[1] - start[1]), 1)
        for step in range(steps + 1):
            x, y = (round(a + (b - a) * step / steps) for a, b in zip(start, end, strict=True))
            cell = (x // 2, y // 4)
            self._dots[cell] = self._dots.get(cell, 0) | _DOT_BITS[x % 2][3 - y % 4]
            if cell not in self._marks:
                self._styles[cell] = style

    def mark(self, dot: tuple[int, int], character: str, style: str) -> None:
        cell = (dot[0] // 2, dot[1] // 4)
        self._marks[cell], self._styles[cell] = character, style

    def row(self, row: int) -> Text:
        result = Text()
        for cell in ((column, row) for column in range(self._columns)):
            dots = chr(_BRAILLE + self._dots[cell]) if cell in self._dots else " "
            result.append(self._marks.get(cell, dots), self._styles.get(cell))
        result.rstrip()
        return result


def points_for(width: int) -> int:
    """How many points a plot this wide can show."""
    return 2 * _columns(width)


def plot(curves: Mapping[str, History], width: int, height: int, log: bool = False) -> Text:
    """Each curve's mean as a line. A lone curve, or one with its validation, has a min-max band.

    Curves after the first also get a mark, which tells them apart where there is no colour.
    """
    curves = {label: curve for label, curve in curves.items() if curve.iteration}
    points = {label: list(_points(curve, log)) for label, curve in curves.items()}
    banded = list(curves)[:1] if _are_of_one_job(curves) else []
    heights = [
        value
        for label, its in points.items()
        for _, mean, low, high in its
        for value in ((low, high) if label in banded else (mean,))
    ]
    if not heights:
        return Text(f"no finite{' positive' if log else ''} value to plot", "dim")
    columns = _columns(width)
    ends = [curve.iteration[index] for curve in curves.values() for index in (0, -1)]
    across = _Axis(min(ends), max(ends), 2 * columns)
    up = _Axis(min(heights), max(heights), 4 * height)
    canvas, legend = _Canvas(columns, height), Text(" " * MARGIN)

    for index, (label, curve) in enumerate(curves.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        if label in banded and curve.bucket > 1:
            for iteration, _, low, high in points[label]:
                x = across.place(iteration)
                canvas.line((x, up.place(low)), (x, up.place(high)), f"dim {colour}")
        dots = [(across.place(point[0]), up.place(point[1])) for point in points[label]]
        for start, end in itertools.pairwise(dots[:1] + dots):
            canvas.line(start, end, colour)
        mark = _MARKS[(index - 1) % len(_MARKS)] if index else "⠤"
        for dot in dots[:: -math.ceil(len(dots) / 12) or 1] if index else ():
            canvas.mark(dot, mark, colour)
        legend.append(mark, colour).append(f" {plain(label)}   ")
    if broken := _mark_nonfinite(curves, across, up, canvas):
        legend.append("!", "bold red").append(f" not finite at {counted(broken, 'iteration')}")
    legend.rstrip()

    rows = [_scale(up, row, height, log) + canvas.row(row) for row in reversed(range(height))]
    return Text("\n").join([*rows, *_ruler(across, columns), legend])


def _columns(width: int) -> int:
    return max(width - MARGIN - 1, 10)


def _are_of_one_job(curves: Mapping[str, History]) -> bool:
    return len({curve.operation for curve in curves.values()}) == len(curves)


def _points(curve: History, log: bool) -> Iterator[tuple[int, float, float, float]]:
    rows = zip(curve.iteration, curve.mean, curve.min, curve.max, strict=True)
    for iteration, mean, low, high in rows:
        if mean is None or low is None or high is None:
            continue
        if not log:
            yield iteration, min(max(mean, low), high), low, high
        elif mean > 0:
            low, high = min(low, mean) if low > 0 else mean, max(high, mean)
            yield iteration, math.log10(mean), math.log10(low), math.log10(high)


def _mark_nonfinite(
    curves: Mapping[str, History], across: _Axis, up: _Axis, canvas: _Canvas
) -> int:
    for curve in curves.values():
        for iteration in itertools.compress(curve.iteration, curve.nonfinite):
            canvas.mark((across.place(iteration), up.steps - 1), "!", "bold red")
    return sum(sum(curve.nonfinite) for curve in curves.values())


def _scale(up: _Axis, row: int, height: int, log: bool) -> Text:
    ticks = {height // 2} if up.low == up.high else {round(i * (height - 1) / 4) for i in range(5)}
    if row not in ticks:
        return Text.assemble(("│".rjust(MARGIN), "dim"))
    value = up.value(row / (height - 1))
    label = number(10 ** min(value, 308) if log else value)
    if len(label) > MARGIN - 2:
        label = f"{float(label.replace(',', '')):.1e}"
    return Text.assemble((f"{label} ┤".rjust(MARGIN), "dim"))


def _ruler(across: _Axis, columns: int) -> list[Text]:
    """The axis of iterations, with ticks at round numbers."""
    least = max((across.high - across.low) * (len(f"{across.high:,}") + 6) / columns, 1)
    unit = 10 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    line, labels = ["─"] * columns, ""
    for tick in range(math.ceil(across.low / step) * step, int(across.high) + 1, step):
        column, label = across.place(tick) // 2, f"{tick:,}"
        line[column] = "┬"
        start = min(MARGIN + column - len(label) // 2, MARGIN + columns - len(label))
        labels = labels.ljust(start) + label
    name = "iteration" if not labels[: MARGIN - 1].strip() else ""
    return [Text("└".rjust(MARGIN) + "".join(line), "dim"), Text(name + labels[len(name) :], "dim")]
