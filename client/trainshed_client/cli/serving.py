"""The commands that run a service or a node, and describe them."""

from pathlib import Path
from typing import Annotated

import typer

from trainshed_client.cli.options import AsJson, connect
from trainshed_client.errors import Invalid, TrainshedError
from trainshed_core.errors import CannotStart
from trainshed_core.home import DEFAULT_PORT, login_link

commands = typer.Typer()


@commands.command()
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
) -> None:
    """Run the service and its dashboard.

    Each option is also a variable, such as TRAINSHED_DATABASE_URL. So are TRAINSHED_TOKEN and
    TRAINSHED_READ_TOKEN.
    """
    flags = {name: value for name, value in locals().items() if value is not None}
    from pydantic import ValidationError

    from trainshed_service.settings import Settings

    try:
        settings = Settings(**flags)
    except ValidationError as error:
        faults = {str(fault["loc"][0]): fault["msg"] for fault in error.errors()}
        raise Invalid.of(
            {
                f"--{name.replace('_', '-')}" if name in flags else f"TRAINSHED_{name.upper()}": why
                for name, why in faults.items()
            }
        ) from None

    from trainshed_service.serve import serve

    try:
        serve(settings)
    except CannotStart as error:
        raise TrainshedError(str(error)) from None


@commands.command()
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
        raise Invalid.of(
            {"": "give --ray-address HOST:PORT to join a cluster, or --head to start one"}
        )

    from trainshed_service.scheduler.node import run_node

    try:
        address = None if head else ray_address
        code = run_node(address, head=head, port=port, cpus=cpus, gpus=gpus, node_ip=node_ip)
    except CannotStart as error:
        raise TrainshedError(str(error)) from None
    raise typer.Exit(code)


@commands.command()
def cluster(as_json: AsJson = False) -> None:
    """Show the nodes, the devices and who holds them."""
    from trainshed_client.cli import terminal, views

    with connect(needs_scheduler=True) as client:
        found = client.cluster()
    if as_json:
        terminal.print_json(found)
    else:
        terminal.console().print(*views.cluster_tables(found), sep="\n")


@commands.command()
def dashboard() -> None:
    """Print a link that logs in to the dashboard. It holds your token."""
    from trainshed_client.address import Finder

    with connect(needs_scheduler=True) as client:
        client.whoami()
    address = Finder().find()
    print(login_link(address.url, address.token or ""))


@commands.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from trainshed_client.cli.terminal import print_json
    from trainshed_core.config.json_schema import schema_document

    print_json(schema_document())
