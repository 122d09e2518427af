"""Seeing a job through: a service for it, its submission, its display and its exit code."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from trainshed_client.cli import exits, terminal, views
from trainshed_client.cli.leaderboard import SweepDisplay
from trainshed_client.cli.live import JobDisplay, upload_progress
from trainshed_client.cli.options import calls_for
from trainshed_client.cli.text import plain, size
from trainshed_client.client import Client
from trainshed_client.embedded import EmbeddedService, any_service
from trainshed_client.errors import Conflict, Unreachable
from trainshed_core.schemas.jobs import ENDED, Job, State
from trainshed_core.schemas.sweeps import Sweep

if TYPE_CHECKING:
    from trainshed_client.draft import Draft

_SHOWN_FILES = 10


@dataclass
class Session:
    """With `as_json`, stdout gets only the ended job, and all else goes to stderr."""

    client: Client
    as_json: bool
    embedded: EmbeddedService | None = None

    def submit(self, draft: "Draft") -> Job | Sweep:
        submit = self.client.sweeps.submit if draft.is_sweep else self.client.submit
        with upload_progress(terminal.console(stderr=True)) as on_progress:
            return submit(draft, on_progress=on_progress)

    def run(self, draft: "Draft") -> Job | Sweep:
        """Submit and watch. Ctrl-C or SIGTERM cancels the job or the sweep."""
        job = self.submit(draft)
        earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            terminal.note(f"Submitted {views.title(job)}. Ctrl-C cancels it.")
            return self.watch(job)
        except KeyboardInterrupt:
            try:
                state = calls_for(self.client, job).cancel(job.id).state
            except Conflict:  # It has just ended.
                state = calls_for(self.client, job).wait(job.id).state
            terminal.note(f"Interrupted: {views.title(job)} is {state}.")
            raise typer.Exit(exits.INTERRUPTED) from None
        finally:
            signal.signal(signal.SIGTERM, earlier)

    def check_can_end(self, job: Job | Sweep) -> None:
        """Raise rather than wait for a job that nothing will run."""
        if self.embedded and self.embedded.runs_no_jobs and job.state not in ENDED:
            raise Unreachable(
                f"{views.title(job)} is {job.state}, and no service is running. "
                "Start one with `trainshed serve`"
            )

    def watch(self, job: Job | Sweep, tail: int | None = None) -> Job | Sweep:
        self.check_can_end(job)
        console = terminal.console(stderr=self.as_json)
        if isinstance(job, Sweep):
            return SweepDisplay(self.client, job, console, self.embedded).watch()
        display = JobDisplay(self.client, job, console, self.embedded)
        job = display.watch(tail)
        display.summarize()
        if job.error:
            terminal.console(stderr=True).print(views.failure(job.error), soft_wrap=True)
        return job

    def finish(self, job: Job | Sweep, files: Sequence[Path] = ()) -> NoReturn:
        say_saved(files, stderr=self.as_json)
        if self.as_json:
            terminal.print_json(job)
        raise typer.Exit(0 if job.state == State.SUCCEEDED else exits.FAILED)


@contextmanager
def session(as_json: bool = False, lazy: bool = False) -> Iterator[Session]:
    """With the service that is configured or running, or else an embedded one.

    A command that needs no job to run is `lazy`, and then starts neither Ray nor queued jobs.
    """
    client, console = Client(), terminal.console(stderr=True)
    with ExitStack() as held:
        with ExitStack() as starting:

            def on_start() -> None:
                if console.is_interactive:
                    starting.enter_context(console.status("starting a local service"))
                elif not lazy:
                    terminal.note("starting a local service")

            embedded = held.enter_context(any_service(client, on_start, lazy))
        yield Session(client, as_json, embedded)


def say_saved(files: Sequence[Path], stderr: bool = False) -> None:
    console = terminal.console(stderr)
    for file in files[:_SHOWN_FILES]:
        console.out(plain(f"saved {file} ({size(_bytes_in(file))})"))
    if len(files) > _SHOWN_FILES:
        console.out(f"and {len(files) - _SHOWN_FILES:,} more files")


def _bytes_in(path: Path) -> int:
    files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)
