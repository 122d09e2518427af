"""The commands that run a service or a node, and describe them."""

import typer

from trainshed_client import full_package
from trainshed_client.cli.options import AsJson, connect

commands = typer.Typer()

_HANDED_OVER = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
"""The service reads the options itself, --help too."""


@commands.command(context_settings=_HANDED_OVER)
def serve(context: typer.Context) -> None:
    """Run the service and its dashboard."""
    full_package.become_service("serve", context.args)


@commands.command(context_settings=_HANDED_OVER)
def node(context: typer.Context) -> None:
    """Join this machine to a Ray cluster, or start one."""
    full_package.become_service("node", context.args)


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
    from trainshed_core.home import login_link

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
