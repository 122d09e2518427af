"""Arguments that several commands take, and the job that one names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from trainshed_client.errors import Invalid, NotFound

if TYPE_CHECKING:
    from trainshed_client.client import Client
    from trainshed_core.schemas.jobs import Job

_JOB_HELP = "A job's id, the start of one, or a name."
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
    from trainshed_client.client import Client

    if needs_scheduler or os.environ.get("TRAINSHED_URL"):
        with Client() as client:
            yield client
        return
    from trainshed_client.cli.running import session

    with session(lazy=True) as held:
        yield held.client


def find_job(client: "Client", name: str, *, to_change: bool = False) -> "Job":
    """Of several jobs with one name, the newest; but none is changed on such a guess."""
    try:
        return client.job(name)
    except NotFound:
        matches, after = [], None
        while True:
            page = client.jobs(search=name[:200], after=after, limit=1000)
            matches += [job for job in page.jobs if job.name == name or job.id.startswith(name)]
            if len(matches) > 1 or not (after := page.cursor):
                break
        if not matches:
            raise
    if len(matches) > 1 and not to_change and matches[0].name == name:
        from trainshed_client.cli.terminal import note

        note(f'Several jobs are named "{name}"; taking the newest, {matches[0].id}.')
    elif len(matches) > 1:
        ids = ", ".join(job.id for job in matches[:_SHOWN_MATCHES])
        raise Invalid.of({"": f'several jobs match "{name}"; give an id. The newest first: {ids}'})
    return matches[0]
