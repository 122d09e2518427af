"""The commands that change a job or a sweep."""

from typing import Annotated

import typer

from trainshed_client.cli.exits import report
from trainshed_client.cli.options import AsJson, JobName, JobNames, calls_for, connect, find
from trainshed_client.errors import Conflict, Invalid, NotFound, Unauthorized

commands = typer.Typer()


@commands.command()
def pause(jobs: JobNames, as_json: AsJson = False) -> None:
    """Checkpoint jobs and free their devices."""
    _for_each(jobs, "pause", as_json)


@commands.command()
def resume(jobs: JobNames, as_json: AsJson = False) -> None:
    """Queue paused or failed jobs again."""
    _for_each(jobs, "resume", as_json)


@commands.command()
def cancel(jobs: JobNames, as_json: AsJson = False) -> None:
    """End jobs now. What they have stored is kept."""
    _for_each(jobs, "cancel", as_json)


@commands.command()
def delete(jobs: JobNames, as_json: AsJson = False) -> None:
    """Remove ended jobs with all their data."""
    _for_each(jobs, "delete", as_json)


@commands.command()
def update(
    job: JobName,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="A new name.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Add or change a label.")
    ] = None,
    remove_label: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Remove a label.")
    ] = None,
    priority: Annotated[int | None, typer.Option(metavar="N", help="Higher runs first.")] = None,
    learning_rate_scale: Annotated[
        float | None,
        typer.Option(metavar="X", help="Multiply the config's learning rate by this from now on."),
    ] = None,
    trials: Annotated[int | None, typer.Option(metavar="N", help="A sweep's trials.")] = None,
    parallel: Annotated[
        int | None, typer.Option(metavar="N", help="The most of a sweep's trials at once.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change a job's name, labels, priority or learning rate, or a sweep's size."""
    from trainshed_client.cli import leaderboard, terminal, views
    from trainshed_core.schemas.jobs import Job
    from trainshed_core.schemas.sweeps import Sweep

    of_job = any(v is not None for v in (name, label, remove_label, priority, learning_rate_scale))
    of_sweep = trials is not None or parallel is not None
    if not (of_job or of_sweep):
        raise Invalid.of({"": "nothing to change; `trainshed update --help` lists what can be"})
    if bad := [pair for pair in label or [] if "=" not in pair]:
        raise Invalid.of({"--label": f'write KEY=VALUE, not "{bad[0]}"'})
    with connect() as client:
        found = find(client, job, to_change=True)
        changed: Job | Sweep
        is_misplaced = of_job if isinstance(found, Sweep) else of_sweep
        if is_misplaced:
            raise Invalid.of({"": "a sweep takes --trials and --parallel, and a job the others"})
        if isinstance(found, Sweep):
            changed = client.sweeps.update(found, trials=trials, parallel=parallel)
            details = leaderboard.sweep_facts(changed)
        else:
            labels = {k: v for k, v in found.labels.items() if k not in (remove_label or [])}
            labels.update(pair.partition("=")[::2] for pair in label or [])
            changed = client.update(
                found,
                name=name,
                labels=labels if label or remove_label else None,
                priority=priority,
                learning_rate_scale=learning_rate_scale,
            )
            details = views.job_facts(changed)
    if as_json:
        terminal.print_json(changed)
    else:
        terminal.console().print(views.state_line(changed), details)


def _for_each(names: list[str], action: str, as_json: bool) -> None:
    """One job's refusal does not keep the others from their turn."""
    from trainshed_client.cli import terminal, views

    code = 0
    with connect(needs_scheduler=action == "resume") as client:
        for name in names:
            try:
                job = find(client, name, to_change=True)
                changed = getattr(calls_for(client, job), action)(job)
            except (NotFound, Conflict, Invalid, Unauthorized) as error:
                code = report(error)
                continue
            if as_json:
                terminal.print_json(changed or {"id": job.id, "deleted": True}, indent=None)
            else:
                gone = terminal.text(f"{views.title(job)} deleted")
                terminal.console().print(views.state_line(changed) if changed else gone)
    raise typer.Exit(code)
