"""The console, and pieces for it that take any text as it is."""

import sys
from collections.abc import Iterable, Sequence

from pydantic_core import to_json
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainshed_client.cli.text import plain
from trainshed_core.schemas.jobs import State
from trainshed_core.schemas.sweeps import TrialState

_UNWRAPPED = 10_000
_STYLED_ROWS = 200
_STATE_STYLES: dict[str, str] = {
    State.QUEUED: "yellow",
    State.STARTING: "cyan",
    State.RUNNING: "cyan",
    State.PAUSED: "yellow",
    State.SUCCEEDED: "green",
    State.FAILED: "red",
    State.CANCELLED: "dim",
    TrialState.PRUNED: "magenta",
}


def console(stderr: bool = False) -> Console:
    """Reads no markup. In a file or a pipe, it neither wraps nor cuts lines."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _UNWRAPPED
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def note(message: str) -> None:
    """Say something beside the output, where a script does not read it."""
    print(plain(message), file=sys.stderr, flush=True)


def print_json(value: object, indent: int | None = 2) -> None:
    print(to_json(value, indent=indent, ensure_ascii=True, inf_nan_mode="strings").decode())


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(plain(value), style)


def state_text(state: State | TrialState) -> Text:
    return Text(state, _STATE_STYLES[state])


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], wrap: str = "") -> Table:
    """Only the column `wrap` gives way on a narrow screen."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        result.add_column(text(header), no_wrap=header != wrap, overflow="fold")
    for row in rows:
        result.add_row(*map(text, row))
    return result


def print_table(headers: Sequence[str], rows: Sequence[Sequence[object]], wrap: str) -> None:
    """A long one is written without colours, since Rich takes half a millisecond for each row."""
    if len(rows) <= _STYLED_ROWS:
        console().print(table(headers, rows, wrap))
        return
    lines = [[plain(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip())


def facts(rows: Iterable[tuple[str, object]]) -> Table:
    """Names and values side by side. A row without a value is left out."""
    result = Table.grid(padding=(0, 2))
    result.add_column(style="dim", no_wrap=True)
    result.add_column(overflow="fold")
    for name, value in rows:
        if value:
            result.add_row(text(name), text(value))
    return result
