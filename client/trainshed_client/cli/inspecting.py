"""The commands that read jobs."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from trainshed_client.cli.options import (
    AsJson,
    CheckpointName,
    JobName,
    JobNames,
    Rank,
    connect,
    find,
    find_job,
)
from trainshed_client.errors import Invalid

commands = typer.Typer()

_WATCHED_LINES = 20
_States = Annotated[
    list[str] | None, typer.Option("--state", metavar="STATE", help="Repeat it for several.")
]
_Limit = Annotated[int, typer.Option("--limit", "-n", metavar="N", min=1, help="How many.")]
_Mine = Annotated[bool, typer.Option("--mine", help="Only your own.")]
_Owner = Annotated[str | None, typer.Option("--owner", metavar="USER", help="Only this user's.")]


@commands.command()
def jobs(
    state: _States = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY[=VALUE]", help="Repeat it to ask for all.")
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A part of the name, or the start of the id.")
    ] = None,
    sweep: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Only this sweep's trials; with `none`, no trials."),
    ] = None,
    mine: _Mine = False,
    owner: _Owner = None,
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="[-]FIELD",
            help="created_at, name, run_seconds or result.METRIC. With -, the highest first.",
        ),
    ] = None,
    limit: _Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List jobs, the newest first, with their models' scores. A * marks the best."""
    from trainshed_client.cli import terminal, views
    from trainshed_core.schemas.jobs import Job

    found: list[Job] = []
    best: dict[str, str] = {}
    after = None
    with connect() as client:
        owner = client.users.me().name if mine else owner
        while True:
            left = min(limit - len(found), 1000)
            page = client.jobs(
                state or (),
                label or (),
                search=search,
                owner=owner,
                sweep=sweep,
                sort=sort,
                after=after,
                limit=left,
            )
            found += page.jobs
            best |= page.best
            if not (after := page.cursor) or len(found) >= limit:
                break
    if as_json:
        terminal.print_json({"jobs": found, "cursor": after, "total": page.total, "best": best})
    elif not found:
        filtered = state or label or search or sweep or owner
        terminal.note("No job matches." if filtered else "No jobs yet. Try `trainshed run CONFIG`.")
    else:
        views.print_jobs(found, best, sort)
        _say_if_cut(len(found), page.total)


@commands.command()
def sweeps(
    state: _States = None,
    mine: _Mine = False,
    owner: _Owner = None,
    limit: _Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List sweeps, the newest first."""
    from trainshed_client.cli import leaderboard, terminal

    with connect() as client:
        owner = client.users.me().name if mine else owner
        page = client.sweeps.list(state or (), owner=owner, limit=limit)
    if as_json:
        terminal.print_json(page)
    elif page.sweeps:
        leaderboard.print_sweeps(page.sweeps)
        _say_if_cut(len(page.sweeps), page.total)
    else:
        terminal.note(
            "No sweep matches." if state or owner else "No sweeps yet. Add `sweep` to a config."
        )


@commands.command()
def trials(
    sweep: Annotated[str, typer.Argument(metavar="SWEEP", help="An id, its start, or a name.")],
    state: _States = None,
    limit: _Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List a sweep's trials, the best first."""
    from trainshed_client.cli import leaderboard, terminal
    from trainshed_core.schemas.sweeps import Sweep

    with connect() as client:
        if not isinstance(found := find(client, sweep), Sweep):
            raise Invalid.of({"SWEEP": f"{found.id} is a job; `trainshed sweeps` lists the sweeps"})
        ranked = client.sweeps.trials(found, state or (), sort="best", limit=limit)
    if as_json:
        terminal.print_json({"trials": ranked})
    else:
        terminal.print_table(*leaderboard.columns_of(found, ranked), wrap="")
        total = sum(count for each, count in found.counts.items() if not state or each in state)
        _say_if_cut(len(ranked), total)


@commands.command()
def show(
    job: JobName,
    config: Annotated[bool, typer.Option("--config", help="Print only its config.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a job's state, results and timeline, or a sweep's leaderboard."""
    from trainshed_client.cli import leaderboard, terminal, views
    from trainshed_core.schemas.sweeps import Sweep

    with connect() as client:
        found = find(client, job)
        if config or (as_json and isinstance(found, Sweep)):
            terminal.print_json(found.config if config else found)
            return
        if isinstance(found, Sweep):
            leaderboard.print_summary(terminal.console(), client, found, with_importance=True)
            return
        provenance = client.provenance(found)
        if as_json:
            terminal.print_json(found.model_dump(mode="json") | {"provenance": provenance})
            return
        pages = [client.timeline(found)]
        while pages[-1].more:
            pages.append(client.timeline(found, after=pages[-1].cursor))
        timeline = [entry for page in pages for entry in page.timeline]
        kept = client.epochs(found), client.checkpoints(found), client.artifacts(found)
    console = terminal.console()
    console.print(views.state_line(found), soft_wrap=True)
    if found.error:
        console.print(views.failure(found.error, whole=True), end="\n\n", soft_wrap=True)
    records = views.job_records(found, *kept, timeline, provenance)
    console.print(views.job_facts(found, provenance), *records, sep="\n")


@commands.command()
def watch(job: JobName, as_json: AsJson = False) -> None:
    """Show a job's progress or a sweep's leaderboard until it ends. Ctrl-C leaves it running."""
    from trainshed_client.cli import running

    with running.session(as_json, lazy=True) as session:
        session.finish(session.watch(find(session.client, job), tail=_WATCHED_LINES))


@commands.command()
def logs(
    job: JobName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends.")
    ] = False,
    tail: Annotated[
        int | None,
        typer.Option("--tail", "-n", metavar="N", min=0, help="Only the last N lines."),
    ] = None,
    rank: Rank = None,
    attempt: Annotated[int | None, typer.Option(metavar="N", help="Only this attempt.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a job's output."""
    from trainshed_client.cli import running, terminal
    from trainshed_client.cli.live import has_ranks, log_text
    from trainshed_core.schemas.events import MAX_PAGE
    from trainshed_core.schemas.logs import LogLine

    def write(lines: list[LogLine]) -> None:
        if as_json:
            for line in lines:
                terminal.print_json(line, indent=None)
        else:
            sys.stdout.write(log_text(lines, rank is None and has_ranks(found)))
        sys.stdout.flush()

    with running.session(lazy=True) as session:
        client = session.client
        found = find_job(client, job)
        page = client.logs(found, rank=rank, attempt=attempt, tail=tail, limit=MAX_PAGE)
        if page.dropped and tail is None:
            terminal.note(
                f"The oldest {page.dropped:,} lines are gone: the output passed its limit."
            )
        write(page.lines)
        while page.more:
            page = client.logs(found, rank=rank, attempt=attempt, after=page.cursor, limit=MAX_PAGE)
            write(page.lines)
        if follow:
            session.check_can_end(found)
            for line in client.follow_logs(found, after=page.cursor, rank=rank, attempt=attempt):
                write([line])


@commands.command()
def history(
    jobs: JobNames,
    name: Annotated[str, typer.Option(metavar="SERIES", help="What to show.")] = "loss",
    operation: Annotated[
        str | None,
        typer.Option(metavar="OP", help="training, validation, evaluation or inference."),
    ] = None,
    rank: Rank = None,
    start: Annotated[int | None, typer.Option(metavar="N", help="The first iteration.")] = None,
    end: Annotated[int | None, typer.Option(metavar="N", help="The last iteration.")] = None,
    points: Annotated[
        int | None, typer.Option(metavar="N", help="The most points; more are put in buckets.")
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Use a logarithmic scale.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save it as .csv or .parquet."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Plot a job's loss or another series, or compare several jobs'."""
    from trainshed_client.cli import curves

    with connect() as client:
        chosen = curves.choose(client, [find_job(client, job) for job in jobs], name, operation)
        query = {"rank": rank, "start": start, "end": end}
        if output:
            curves.save(client, chosen, output, points, query)
        elif as_json:
            curves.print_json(client, chosen, points, query)
        else:
            curves.draw(client, chosen, points, query, log)


@commands.command()
def export(
    job: JobName,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .csv or .parquet file.")],
    name: Annotated[str | None, typer.Option(metavar="SERIES", help="Only this series.")] = None,
    rank: Rank = None,
) -> None:
    """Save every event of a job, with its At."""
    from trainshed_client.cli.running import say_saved

    with connect() as client:
        say_saved([client.export_events(find_job(client, job), file, name=name, rank=rank)])


@commands.command()
def download(
    job: JobName,
    artifact: Annotated[
        str | None,
        typer.Argument(metavar="ARTIFACT", help="Only this artifact, or model.safetensors."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A folder (default: the job's id), or a .safetensors file for only the model.",
        ),
    ] = None,
    checkpoint: CheckpointName = None,
    model_format: Annotated[
        Literal["safetensors", "pretrained"],
        typer.Option("--format", help="pretrained: only a folder that from_pretrained loads."),
    ] = "safetensors",
    inputs: Annotated[
        bool, typer.Option("--inputs", help="Save its code, data and config, to run it again.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Save a job's model, history and artifacts."""
    from trainshed_client.cli import running, saving, terminal

    if inputs and (artifact or checkpoint or model_format == "pretrained"):
        raise Invalid.of({"--inputs": "it takes no ARTIFACT, --checkpoint or --format"})
    with running.session(as_json, lazy=True) as session:
        client = session.client
        found = find_job(client, job)
        if inputs:
            files = client.download_inputs(found, output or Path(found.id))
        elif model_format == "pretrained":
            if artifact:
                raise Invalid.of({"--format": "pretrained is a whole folder; leave out ARTIFACT"})
            files = client.download_pretrained(found, output or Path(found.id), checkpoint)
        elif artifact:
            files = [saving.save_artifact(client, found, artifact, output or Path(), checkpoint)]
        elif output and output.suffix == ".safetensors":
            files = [client.download_model(found, output, checkpoint)]
        else:
            files = saving.save_job(client, found, output or Path(found.id), checkpoint)
        if as_json:
            terminal.print_json({"files": files})
        else:
            running.say_saved(files)
            if inputs:
                terminal.note(f"Run it again with: trainshed run {shlex.quote(str(files[0]))}")


def _say_if_cut(shown: int, total: int) -> None:
    from trainshed_client.cli.terminal import note

    if shown < total:
        note(f"These are {shown:,} of {total:,}; --limit shows more.")
