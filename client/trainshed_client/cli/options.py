"""Arguments that several commands take, and the job that one names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from trainshed_client.errors import Invalid, NotFound, TrainshedError
from trainshed_core.errors import did_you_mean

if TYPE_CHECKING:
    from trainshed_client.client import Client
    from trainshed_client.sweeps import Sweeps
    from trainshed_core.schemas.jobs import Job
    from trainshed_core.schemas.sweeps import Sweep

_JOB_HELP = "A job's or a sweep's id, the start of one, or a name."
_SHOWN_MATCHES = 5

JobName = Annotated[str, typer.Argument(metavar="JOB", help=_JOB_HELP)]
JobNames = Annotated[list[str], typer.Argument(metavar="JOB", help=_JOB_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Sets = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a config value, as in --set optimizer.learning_rate=1e-4. Repeatable.",
    ),
]
CheckpointName = Annotated[
    str | None,
    typer.Option(
        "--checkpoint",
        metavar="WHICH",
        help="latest, best or an iteration. Default: the job's model.",
    ),
]
Rank = Annotated[int | None, typer.Option(metavar="N", help="Only this rank.")]


@contextmanager
def connect(needs_scheduler: bool = False) -> Iterator["Client"]:
    """Unless the command `needs_scheduler`, an embedded service stands in where none runs."""
    from trainshed_client.address import Finder
    from trainshed_client.client import Client

    if needs_scheduler or Finder().url:
        with Client() as client:
            yield client
        return
    from trainshed_client.cli.running import session

    with session(lazy=True) as held:
        yield held.client


def calls_for(client: "Client", found: "Job | Sweep") -> "Client | Sweeps":
    """Whichever has the `cancel`, `pause`, `resume`, `wait` and `delete` that take its id."""
    from trainshed_core.schemas.sweeps import Sweep

    return client.sweeps if isinstance(found, Sweep) else client


def find_job(client: "Client", name: str) -> "Job":
    """A sweep stands for the job of its best trial."""
    from trainshed_client.cli.terminal import note
    from trainshed_core.schemas.sweeps import Sweep

    found = find(client, name)
    if not isinstance(found, Sweep):
        return found
    if not (found.best and found.best.job):
        raise TrainshedError(f"sweep {found.id} is {found.state} and has no best trial yet")
    note(f"Taking the sweep's best trial, job {found.best.job}.")
    return client.job(found.best.job)


def find(client: "Client", name: str, *, to_change: bool = False) -> "Job | Sweep":
    """Of several with one name, your own, and the newest; but none is changed on such a guess."""
    try:
        return client.job(name)
    except NotFound as error:
        if not (matches := _matches(client, name)):
            names = [job.name for job in client.jobs(sweep="none").jobs]
            names += [sweep.name for sweep in client.sweeps.list().sweeps]
            error.problem["detail"] += did_you_mean(name, names)
            raise
    if len(matches) > 1 and matches[0].name == name:
        matches = _matches(client, name, client.users.me().name) or matches
    if len(matches) > 1 and not to_change and matches[0].name == name:
        from trainshed_client.cli.terminal import note

        note(f'Several jobs are named "{name}"; taking the newest, {matches[0].id}.')
    elif len(matches) > 1:
        ids = ", ".join(job.id for job in matches[:_SHOWN_MATCHES])
        raise Invalid.of({"": f'several jobs match "{name}"; give an id. The newest first: {ids}'})
    return matches[0]


def _matches(client: "Client", name: str, owner: str | None = None) -> list["Job | Sweep"]:
    """The newest first. Where there are several, it may give only some."""

    def fits(found: "Job | Sweep") -> bool:
        return found.name == name or found.id.startswith(name)

    sweeps = client.sweeps.list(search=name[:200], owner=owner).sweeps
    named: list[Job | Sweep] = [*filter(fits, sweeps)]
    # A sweep's name is part of each of its trials', which would all have to be read.
    sweep, after = "none" if named else None, None
    while True:
        page = client.jobs(search=name[:200], sweep=sweep, owner=owner, after=after, limit=1000)
        named += filter(fits, page.jobs)
        if len(named) > 1 or not (after := page.cursor):
            return sorted(named, key=lambda found: found.created_at, reverse=True)
