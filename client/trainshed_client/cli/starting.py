"""The commands that make jobs."""

from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from trainshed_client.cli.options import (
    AsJson,
    CheckpointName,
    JobName,
    Sets,
    connect,
    find_job,
)
from trainshed_client.errors import Invalid

if TYPE_CHECKING:
    from trainshed_client.client import Client
    from trainshed_client.draft import Draft

commands = typer.Typer()

Program = Annotated[
    Path, typer.Argument(metavar="FILE", help="A YAML or JSON config, or a Python script.")
]
ScriptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[-- ARGS...]", help="The script's own arguments.")
]
DeviceCount = Annotated[int | None, typer.Option(metavar="N", help="How many devices to run on.")]
CodeFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The folder that a script runs in. Default: its own."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        metavar="NAME=PATTERN",
        help=r"Read a series from a script's output, as in 'loss=loss (\S+)'. Repeatable.",
    ),
]


class _TakesScript(TyperCommand):
    """An unknown option beside a script was most likely meant for the script."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = [word.partition("=")[0] for word in takewhile(lambda word: word != "--", args)]
        known = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        unknown = [word for word in own if word.startswith("--") and word not in known]
        if unknown and any(word.endswith(".py") for word in own):
            remedy = f"the script's own options go after `--`, as in: train.py -- {unknown[0]}"
            raise Invalid.of({unknown[0]: f"no such option; {remedy}"})
        return super().parse_args(ctx, args)


@commands.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put them.")] = Path(),
) -> None:
    """Write a starter config, model and data that train as they are."""
    import shlex

    from trainshed_client.cli.starter import write_starter
    from trainshed_client.cli.text import plain

    files = write_starter(folder)
    print(plain(f"Wrote {', '.join(map(str, files))}. Train with:"))
    print(plain(f"  trainshed run {shlex.quote(str(files[0]))}"))


@commands.command(cls=_TakesScript)
def run(
    file: Program,
    arguments: ScriptArguments = None,
    devices: DeviceCount = None,
    code: CodeFolder = None,
    metrics: Metrics = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="Save the model, history and artifacts."
        ),
    ] = None,
    sets: Sets = None,
    local: Annotated[
        bool,
        typer.Option("--local", help="Run it in this process, for debuggers and profilers."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Submit a job or a sweep and watch it to its end. Ctrl-C cancels it.

    It exits with 0 only if the job succeeds. With no service configured or running, it starts one
    for the length of the job.
    """
    from trainshed_client.cli import running, saving, terminal

    draft = _draft(file, arguments, devices, code, metrics, sets)
    if local and draft.is_sweep:
        raise Invalid.of({"--local": "it runs one job; add --set sweep=null to run this one once"})
    if local:
        from trainshed_client.cli.local import run_here

        raise typer.Exit(run_here(draft, file, output, as_json))
    draft.check()
    if output:
        saving.check_folder(output)
    with running.session(as_json) as session:
        job = session.run(draft)
        if output and job.state != "succeeded" and (earlier := saving.saved_job(output)):
            terminal.note(f"{output} keeps the results of job {earlier}.")
            output = None
        session.finish(job, saving.save(session.client, job, output) if output else [])


@commands.command(cls=_TakesScript)
def submit(
    file: Program,
    arguments: ScriptArguments = None,
    devices: DeviceCount = None,
    code: CodeFolder = None,
    metrics: Metrics = None,
    sets: Sets = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check it. Nothing is uploaded or queued.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Queue a job or a sweep and print its id."""
    from trainshed_client.cli import terminal

    draft = _draft(file, arguments, devices, code, metrics, sets)
    with connect(needs_scheduler=not dry_run) as client:
        if not dry_run:
            _queue(client, draft, as_json)
            return
        job = (client.sweeps if draft.is_sweep else client).submit(draft, dry_run=True)
    if as_json:
        terminal.print_json(job)
    else:
        print("The config is valid. Nothing was queued.")


@commands.command()
def evaluate(
    job: JobName,
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="Rows with targets. Default: the job's validation."),
    ] = None,
    checkpoint: CheckpointName = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Score a job's model."""
    from trainshed_client.cli import running
    from trainshed_client.cli.derived import derive

    with running.session(as_json) as session:
        source = find_job(session.client, job)
        draft = derive(source, "evaluation", checkpoint, sets, file=file)
        data = source.config["data"]
        has_rows = data["validation"] or data["validation_fraction"] or data["type"] == "python"
        if not (file or has_rows or sets):
            raise Invalid.of({"FILE": f"job {source.id} has no validation data; give a file"})
        session.finish(session.run(draft))


@commands.command()
def predict(
    job: JobName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows in the job's data format.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="PATH", help="A .csv file or a folder. Default: here."
        ),
    ] = Path(),
    checkpoint: CheckpointName = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Save a model's prediction for each row of a file."""
    from trainshed_client.cli import running, saving
    from trainshed_client.cli.derived import derive

    target = output / "predictions.csv" if saving.is_folder(output) else output
    if target.suffix.lower() not in saving.PREDICTION_SUFFIXES:
        raise Invalid.of({"--output": f"cannot write a {target.suffix} file; give a .csv"})
    if target.resolve() == Path(file).resolve():
        raise Invalid.of({"--output": f"the predictions would replace {file}; give another path"})
    with running.session(as_json) as session:
        source = find_job(session.client, job)
        done = session.run(derive(source, "inference", checkpoint, sets, file=file))
        predicted = session.client.job(done.id)
        session.finish(done, saving.save_predictions(session.client, predicted, output))


@commands.command()
def fork(
    job: JobName,
    checkpoint: CheckpointName = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Start at iteration 0 with a new optimizer.")
    ] = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Queue a job that goes on from another's checkpoint.

    It has that job's config but for what --set changes. To train a finished job for longer, raise
    its epochs or iterations.
    """
    from trainshed_client.cli.derived import derive

    with connect(needs_scheduler=True) as client:
        source = find_job(client, job)
        draft = derive(source, "training", checkpoint, sets, weights_only=weights_only)
        _queue(client, draft, as_json)


def _draft(
    file: Path,
    arguments: list[str] | None,
    devices: int | None,
    code: Path | None,
    metrics: list[str] | None,
    sets: list[str] | None,
) -> "Draft":
    from trainshed_client.draft import Draft, parse_overrides
    from trainshed_client.scripts import script_config

    count = {} if devices is None else {"devices.count": devices}
    overrides = count | parse_overrides(sets or [])
    if file.suffix == ".py":
        return Draft.of(script_config(file, code, arguments or [], metrics or []), overrides)
    for name, given in {"ARGS": arguments, "--code": code, "--metric": metrics}.items():
        if given:
            raise Invalid.of({name: f"only a .py file takes this; change {file} with --set"})
    return Draft.of(file, overrides)


def _queue(client: "Client", draft: "Draft", as_json: bool) -> None:
    from trainshed_client.cli import terminal
    from trainshed_client.cli.running import Session

    job = Session(client, as_json).submit(draft)
    if as_json:
        terminal.print_json(job)
        return
    print(job.id, flush=True)
    if terminal.console().is_terminal:
        terminal.note(f"Queued. Follow it with: trainshed watch {job.id}")
