"""A job as it runs: a live display in a terminal, and a plain line now and then elsewhere."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from trainshed_client.cli import views
from trainshed_client.cli.plot import plot, points_for
from trainshed_client.cli.terminal import facts, text
from trainshed_client.cli.text import plain, size
from trainshed_client.client import Client
from trainshed_client.embedded import EmbeddedService
from trainshed_client.errors import Unreachable
from trainshed_client.uploading import OnProgress
from trainshed_core.at import Operation
from trainshed_core.schemas.events import MAX_PAGE
from trainshed_core.schemas.jobs import ENDED, Job, State
from trainshed_core.schemas.logs import LogLine

PLOT_WIDTH = 100
_PLOT_HEIGHT = 9
POLL_SECONDS = 0.2
_PLOT_SECONDS = 1
_LINE_SECONDS = 5


def log_text(lines: Iterable[LogLine], with_ranks: bool) -> str:
    return "".join(
        f"[rank {line.rank}] {plain(line.text)}\n" if with_ranks else f"{plain(line.text)}\n"
        for line in lines
    )


def has_ranks(job: Job) -> bool:
    return bool(job.config.get("devices", {}).get("count", 1) > 1)


@contextmanager
def upload_progress(console: Console) -> Iterator[OnProgress | None]:
    if not console.is_interactive:
        yield None
        return
    with console.status("submitting") as status:
        yield lambda name, sent, total: status.update(
            text(f"uploading {name}: {size(sent)} of {size(total)}")
        )


class Outage:
    """Wraps each poll, and swallows `Unreachable` for as long as the service may come back."""

    def __init__(self, client: Client, embedded: EmbeddedService | None) -> None:
        self._client, self._embedded = client, embedded
        self._began: float | None = None

    @property
    def status(self) -> str:
        return "" if self._began is None else "waiting for the service to come back"

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Unreachable):
            self._began = None
            return False
        if self._embedded:
            self._embedded.check()
        self._began = self._began or time.monotonic()
        return time.monotonic() - self._began <= self._client.outage_seconds


class JobDisplay:
    """Shows one job until it ends. `embedded` is the hold on its service, if that is embedded."""

    def __init__(
        self, client: Client, job: Job, console: Console, embedded: EmbeddedService | None
    ) -> None:
        self._client, self._job, self._console = client, job, console
        self._service_is_starting = bool(
            embedded and embedded.is_held and not embedded.runs_no_jobs
        )
        self._cursor: str | None = None
        self._plot: RenderableType = ""
        self._plotted_at = self._said_at = float("-inf")
        self._said = ""
        self._outage = Outage(client, embedded)
        self._spinner = Spinner("dots", style="cyan")

    def watch(self, tail: int | None = None) -> Job:
        """Begins with the last `tail` lines of the job's output, or with all of it."""
        live = Live(console=self._console, transient=True, auto_refresh=False)
        with live if self._console.is_interactive else nullcontext():
            while True:
                has_more = self._poll(tail)
                if self._job.state in ENDED and not has_more:
                    return self._job
                if self._console.is_interactive:
                    live.update(self._display(), refresh=True)
                else:
                    self._say()
                if not has_more or self._outage.status:
                    time.sleep(POLL_SECONDS)

    def summarize(self) -> None:
        job, console = self._job, self._console
        if console.is_interactive and self._plot:
            console.print(self._plot)
        console.print(views.state_line(job), soft_wrap=True)
        trained = job.config.get("operation") == "training"
        if rows := [("progress", views.progress(job))] * trained + views.results(job):
            console.print(facts(rows))

    def _poll(self, tail: int | None) -> bool:
        """Whether output is still to be read. The job is read first, so none can follow its end."""
        with self._outage:
            self._job = self._client.job(self._job)
            page = self._client.logs(self._job, after=self._cursor, tail=tail, limit=MAX_PAGE)
            self._cursor = page.cursor
            if self._service_is_starting:
                is_queued = self._job.state == State.QUEUED
                self._service_is_starting = is_queued and not self._client.cluster().nodes
            if page.lines:
                self._console.out(log_text(page.lines, has_ranks(self._job)), end="")
            if self._console.is_interactive:
                self._draw()
            return page.more
        return True

    def _draw(self) -> None:
        job = self._job
        is_due = time.monotonic() - self._plotted_at >= _PLOT_SECONDS or job.state in ENDED
        fits = self._console.height >= _PLOT_HEIGHT + 12
        if not (is_due and fits and "loss" in job.latest.get(Operation.TRAINING, {})):
            return
        self._plotted_at = time.monotonic()
        width = min(self._console.width, PLOT_WIDTH)
        curves = {
            f"{views.operation_name(operation)} loss": self._client.history(
                job, operation=operation, points=points_for(width)
            )
            for operation in (Operation.TRAINING, Operation.TRAINING_VALIDATION)
            if "loss" in job.latest.get(operation, {})
        }
        self._plot = Group("", plot(curves, width, _PLOT_HEIGHT), "")

    def _status(self) -> str:
        if self._outage.status:
            return self._outage.status
        if self._service_is_starting:
            return "starting: the local service is coming up"
        return f"{self._job.state}{views.reason(self._job)}"

    def _display(self) -> RenderableType:
        job = self._job
        self._spinner.update(text=text(f"{views.title(job)} {self._status()}"))
        parts: list[RenderableType] = [self._plot, self._spinner]
        if job.at is not None:
            bar = Table.grid(padding=(0, 2))
            width = max(min(self._console.width - 55, 40), 5)
            total = None if job.progress is None else 1
            bar.add_row(
                ProgressBar(total, job.progress or 0, width), text(views.progress(self._job))
            )
            parts += [bar, facts(views.results(job))]
        return Group(*parts)

    def _say(self) -> None:
        is_due = time.monotonic() - self._said_at >= _LINE_SECONDS
        if self._status() != self._said:
            self._said, self._said_at = self._status(), time.monotonic()
            self._console.out(plain(self._said))
        elif is_due and self._job.state == State.RUNNING and self._job.at:
            self._said_at = time.monotonic()
            results = (f"{name}: {values}" for name, values in views.results(self._job))
            self._console.out(plain("  ".join([views.progress(self._job), *results])))
