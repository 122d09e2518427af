"""Which curves `trainshed history` means, and the forms that it gives them in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainshed_client.cli import terminal, views
from trainshed_client.cli.live import PLOT_WIDTH
from trainshed_client.cli.plot import plot, points_for
from trainshed_client.cli.running import say_saved
from trainshed_client.cli.text import number
from trainshed_client.client import Client
from trainshed_client.errors import Invalid, TrainshedError
from trainshed_core.at import Operation
from trainshed_core.errors import did_you_mean
from trainshed_core.schemas.history import MAX_POINTS, History
from trainshed_core.schemas.jobs import Job

_HEIGHT = 17
_SHOWN_NAMES = 20


@dataclass(frozen=True)
class Choice:
    jobs: list[Job]
    name: str
    operations: list[Operation]
    """Those that logged the series. Only the plot of one job shows more than the first."""


def choose(client: Client, jobs: list[Job], name: str, operation: str | None) -> Choice:
    known = {word: each for each in Operation for word in (each, views.operation_name(each))}
    if operation is not None and operation not in known:
        raise Invalid.of({"--operation": "give training, validation, evaluation or inference"})
    series = [
        each
        for job in jobs
        for each in client.series(job)
        if operation is None or each.operation == known[operation]
    ]
    logged = {each.operation for each in series if each.name == name}
    if not series:
        where = f" in {operation}" if operation else ""
        raise TrainshedError(f"{views.title(jobs[0])} is {jobs[0].state} and logged nothing{where}")
    if not logged:
        names = sorted({each.name for each in series})
        hint = did_you_mean(name, names) or f"; there are {', '.join(names[:_SHOWN_NAMES])}"
        raise Invalid.of({"--name": f'no series "{name}"{hint}'})
    return Choice(jobs, name, [each for each in Operation if each in logged])


def save(
    client: Client, choice: Choice, file: Path, points: int | None, query: dict[str, Any]
) -> None:
    if len(choice.jobs) > 1:
        raise Invalid.of({"--output": "a file takes one job's curve; --json takes several"})
    query = query | {"operation": choice.operations[0], "points": points or MAX_POINTS}
    say_saved([client.export_history(choice.jobs[0], file, choice.name, **query)])


def print_json(client: Client, choice: Choice, points: int | None, query: dict[str, Any]) -> None:
    query = query | {"operation": choice.operations[0], "points": points}
    found = client.histories(choice.jobs, choice.name, **query)
    answer = {"histories": found} if len(choice.jobs) > 1 else found[choice.jobs[0].id]
    terminal.print_json(answer, indent=None)


def draw(
    client: Client, choice: Choice, points: int | None, query: dict[str, Any], log: bool
) -> None:
    console = terminal.console()
    width = console.width if console.is_terminal else PLOT_WIDTH
    query = query | {"points": points or points_for(width)}
    first = choice.operations[0]
    if len(choice.jobs) == 1:
        heading = f"{choice.name} of {views.title(choice.jobs[0])}"
        sources = {views.operation_name(each): (choice.jobs[0], each) for each in choice.operations}
    else:
        heading = f"{views.operation_name(first)} {choice.name}"
        sources = {views.title(job): (job, first) for job in choice.jobs}
    readers = {
        label: partial(client.history, job, choice.name, operation=operation, **query)
        for label, (job, operation) in sources.items()
    }
    curves = {label: read() for label, read in readers.items()}
    console.print(terminal.text(heading, "bold"))
    console.print(plot(curves, width, max(min(_HEIGHT, console.height - 10), 5), log))
    figures = {label: _figures(curve, readers[label]) for label, curve in curves.items()}
    if rows := [[label, *cells] for label, cells in figures.items() if cells]:
        console.print("", terminal.table(["", "FIRST", "LAST", "MIN", "MAX"], rows))
    if lacking := [label for label, cells in figures.items() if not cells]:
        terminal.note(f"No values of {', '.join(lacking)}.")


def _figures(curve: History, read: Callable[..., History]) -> list[str]:
    """Values of single iterations, where the curve's own points may be means of many."""
    lows, highs = ([x for x in column if x is not None] for column in (curve.min, curve.max))
    if not lows:
        return []
    start = read(start=curve.iteration[0], end=curve.iteration[0]) if curve.bucket > 1 else curve
    end = curve
    while end.bucket > 1:
        end = read(start=end.iteration[-1], points=1000)
    values = (start.mean[0], end.mean[-1], min(lows), max(highs))
    return ["not finite" if value is None else number(value) for value in values]
