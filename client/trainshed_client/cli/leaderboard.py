"""Sweeps laid out for reading, and a sweep as it runs."""

import json
import time
from collections.abc import Sequence
from contextlib import nullcontext

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner

from trainshed_client.cli import views
from trainshed_client.cli.live import POLL_SECONDS, Outage
from trainshed_client.cli.terminal import facts, print_table, state_text, table, text
from trainshed_client.cli.text import duration, number, plain
from trainshed_client.client import Client
from trainshed_client.embedded import EmbeddedService
from trainshed_core.schemas.jobs import ENDED
from trainshed_core.schemas.sweeps import ENDED_TRIALS, Sweep, Trial, TrialState
from trainshed_core.schemas.users import SERVICE_USER

SHOWN_TRIALS = 10
_VALUE_WIDTH = 30
_BOARD_SECONDS = 0.5


def print_sweeps(sweeps: Sequence[Sweep]) -> None:
    with_owner = any(sweep.owner != SERVICE_USER for sweep in sweeps)

    def row(sweep: Sweep) -> list[object]:
        best = f"{sweep.metric} {_value(sweep.best)}" if sweep.best else ""
        done = f"{_done(sweep):,}/{sweep.trials:,}"
        state = state_text(sweep.state)
        owner = [sweep.owner] if with_owner else []
        return [sweep.id, sweep.name, *owner, state, done, best, views.age(sweep.created_at)]

    headers = ["ID", "NAME", *(["OWNER"] if with_owner else []), "STATE", "TRIALS", "BEST", "AGE"]
    print_table(headers, [*map(row, sweeps)], "NAME")


def sweep_facts(sweep: Sweep) -> RenderableType:
    best = sweep.best
    return facts(
        [
            ("owner", sweep.owner != SERVICE_USER and sweep.owner),
            ("trials", _counts(sweep)),
            ("parallel", sweep.parallel),
            (
                "best",
                best and f"{sweep.metric} {_value(best)}: trial {best.number}, job {best.job}",
            ),
            ("with", best and _parameters(best)),
        ]
    )


def columns_of(sweep: Sweep, trials: Sequence[Trial]) -> tuple[list[str], list[list[object]]]:
    """The leaderboard's headers and rows."""

    def row(trial: Trial) -> list[object]:
        value = views.starred(_value(trial), bool(sweep.best and sweep.best.number == trial.number))
        ran = duration(trial.run_seconds) if trial.run_seconds else ""
        shown = map(_shown, trial.parameters.values())
        return [trial.number, trial.job or "", state_text(trial.state), value, *shown, ran]

    headers = ["TRIAL", "JOB", "STATE", sweep.metric, *_short_keys(sweep), "RAN"]
    return headers, [*map(row, trials)]


def _board(sweep: Sweep, trials: Sequence[Trial]) -> RenderableType:
    return Group("", table(*columns_of(sweep, trials))) if trials else Group()


def print_summary(console: Console, client: Client, sweep: Sweep, with_importance: bool) -> None:
    console.print(views.state_line(sweep), soft_wrap=True)
    console.print(sweep_facts(sweep))
    console.print(_board(sweep, client.sweeps.trials(sweep, sort="best", limit=SHOWN_TRIALS)))
    if sweep.counts[TrialState.FAILED]:
        failed = client.sweeps.trials(sweep, TrialState.FAILED, limit=3)
        rows = [[trial.number, trial.job or "", trial.reason] for trial in failed]
        console.print(Group("", table(["FAILED", "JOB", "REASON"], rows, "REASON")))
    if with_importance and (shares := client.sweeps.importance(sweep)):
        rows = [[key, f"{share:.0%}"] for key, share in shares.items()]
        console.print(Group("", table(["PARAMETER", "IMPORTANCE"], rows)))


class SweepDisplay:
    """Shows one sweep until it ends: a leaderboard in a terminal, and plain lines elsewhere."""

    def __init__(
        self, client: Client, sweep: Sweep, console: Console, embedded: EmbeddedService | None
    ) -> None:
        self._client, self._sweep, self._console = client, sweep, console
        self._outage = Outage(client, embedded)
        self._trials: Sequence[Trial] = []
        self._ranked_at = float("-inf")
        self._said = ""
        self._spinner = Spinner("dots", style="cyan")

    def watch(self) -> Sweep:
        self._follow()
        print_summary(self._console, self._client, self._sweep, with_importance=False)
        return self._sweep

    def _follow(self) -> None:
        live = Live(console=self._console, transient=True, auto_refresh=False)
        with live if self._console.is_interactive else nullcontext():
            while True:
                with self._outage:
                    self._poll()
                if self._sweep.state in ENDED:
                    return
                if self._console.is_interactive:
                    live.update(self._display(), refresh=True)
                elif (line := self._line()) != self._said:
                    self._said = line
                    self._console.out(plain(line))
                time.sleep(POLL_SECONDS)

    def _poll(self) -> None:
        sweeps = self._client.sweeps
        self._sweep = sweeps.get(self._sweep)
        if self._console.is_interactive and time.monotonic() - self._ranked_at >= _BOARD_SECONDS:
            self._ranked_at = time.monotonic()
            rows = max(min(self._console.height - 8, SHOWN_TRIALS), 2)
            running = sweeps.trials(self._sweep, TrialState.RUNNING, limit=rows // 2)
            best = sweeps.trials(self._sweep, sort="best", limit=rows - len(running))
            self._trials = list({trial.number: trial for trial in [*best, *running]}.values())

    def _status(self) -> str:
        return self._outage.status or f"{self._sweep.state}{views.reason(self._sweep)}"

    def _line(self) -> str:
        sweep = self._sweep
        best = f"; best {sweep.metric} {_value(sweep.best)}" if sweep.best else ""
        return f"{self._status()}; {_done(sweep):,} of {sweep.trials:,} have ended{best}"

    def _display(self) -> RenderableType:
        sweep = self._sweep
        self._spinner.update(text=text(f"{views.title(sweep)} {self._status()}"))
        bar = ProgressBar(sweep.trials, _done(sweep), width=min(self._console.width, 40))
        return Group(
            _board(sweep, self._trials), "", self._spinner, bar, text(f"  {_counts(sweep)}")
        )


def _done(sweep: Sweep) -> int:
    return sum(sweep.counts[state] for state in ENDED_TRIALS)


def _counts(sweep: Sweep) -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in sweep.counts.items() if count)
    return f"{_done(sweep):,} of {sweep.trials:,}" + (f" ({counts})" if counts else "")


def _value(trial: Trial) -> str:
    return "" if trial.value is None else number(trial.value)


def _shown(value: object) -> str:
    if isinstance(value, float):
        return number(value)
    whole = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return whole if len(whole) <= _VALUE_WIDTH else whole[: _VALUE_WIDTH - 1] + "…"


def _parameters(trial: Trial) -> str:
    """Exactly, as `--set` takes them."""
    pairs = trial.parameters.items()
    return "  ".join(f"{key}={json.dumps(v, ensure_ascii=False)}" for key, v in pairs)


def _short_keys(sweep: Sweep) -> list[str]:
    """Each parameter's last step, where that tells it from the others."""
    keys = list(sweep.config["sweep"]["parameters"])
    lasts = [key.rpartition(".")[2] for key in keys]
    return [
        last if lasts.count(last) == 1 and last != "type" and not last.isdecimal() else key
        for key, last in zip(keys, lasts, strict=True)
    ]
