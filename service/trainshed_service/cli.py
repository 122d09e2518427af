"""The service's commands. `trainshed serve` and `trainshed node` hand over to these."""

import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from pydantic import ValidationError

from trainshed_core.errors import CannotStart, Problem, in_one_line
from trainshed_core.home import DEFAULT_PORT
from trainshed_service.settings import Settings

_BAD_INPUT = 2

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.command()
def serve(
    home: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds the token and all data. Default: ~/.trainshed."),
    ] = None,
    host: Annotated[
        str | None, typer.Option(metavar="H", help="The address to listen on. Default: 127.0.0.1.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", help=f"0 takes a free one. Default: {DEFAULT_PORT}.")
    ] = None,
    database_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="PostgreSQL or SQLite. Default: SQLite in the home."),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="A", help="host:port of a Ray head. Default: a local Ray of its own."),
    ] = None,
    storage_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A folder or fsspec URL for files. Default: the home."),
    ] = None,
    cpus: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many cores its own Ray hands out. Default: all."),
    ] = None,
    allow_unfenced_members: Annotated[
        bool | None,
        typer.Option(
            "--allow-unfenced-members",
            help="Have members whose jobs cannot be fenced.",
        ),
    ] = None,
) -> None:
    """Run the service and its dashboard.

    Each option is also a variable, such as TRAINSHED_DATABASE_URL. So are TRAINSHED_TOKEN and
    TRAINSHED_READ_TOKEN.
    """
    flags = {name: value for name, value in locals().items() if value is not None}
    try:
        settings = Settings(**flags)
    except ValidationError as error:
        problems = []
        for fault in error.errors():
            name = str(fault["loc"][0])
            given = f"--{name.replace('_', '-')}" if name in flags else f"TRAINSHED_{name.upper()}"
            problems.append(Problem(given, fault["msg"]))
        _fail(in_one_line(problems), _BAD_INPUT)

    from trainshed_service.fencing import hide_from_command_line
    from trainshed_service.serve import serve

    if database_url and not database_url.startswith("sqlite"):
        hide_from_command_line(database_url)
    serve(settings)


@app.command()
def node(
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="A", envvar="TRAINSHED_RAY_ADDRESS", help="host:port of the head."),
    ] = None,
    head: Annotated[bool, typer.Option("--head", help="Start a new cluster.")] = False,
    port: Annotated[
        int, typer.Option(metavar="N", min=1, max=65535, help="The port that a head listens on.")
    ] = 6379,
    cpus: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, envvar="TRAINSHED_CPUS", help="Cores to offer. Default: all."
        ),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="GPUs to offer. Default: all.")
    ] = None,
    node_ip: Annotated[
        str | None, typer.Option(metavar="IP", help="The address that the other nodes reach it at.")
    ] = None,
) -> None:
    """Join this machine to a Ray cluster, or start one."""
    if not head and not ray_address:
        _fail("give --ray-address HOST:PORT to join a cluster, or --head to start one", _BAD_INPUT)

    from trainshed_service.scheduler.node import run_node

    address = None if head else ray_address
    sys.exit(run_node(address, head=head, port=port, cpus=cpus, gpus=gpus, node_ip=node_ip))


def _fail(message: str, code: int) -> NoReturn:
    print("error:", message, file=sys.stderr)
    sys.exit(code)


def main(arguments: list[str]) -> None:
    try:
        app(arguments or ["serve"], prog_name="trainshed")
    except CannotStart as error:
        _fail(str(error), 1)
