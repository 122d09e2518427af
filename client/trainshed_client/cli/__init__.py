"""The `trainshed` command.

Each command imports what it needs when it runs, so that `--help` loads nothing but Typer.
"""

import io
import sys
from typing import Annotated

import typer

from trainshed_client import full_package
from trainshed_client.cli import accounts, inspecting, serving, starting, steering
from trainshed_client.cli.exits import report
from trainshed_client.errors import TrainshedError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for group in (starting, inspecting, steering, accounts, serving):
    app.add_typer(group.commands)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        package = "trainshed" if full_package.is_installed() else "trainshed-client"
        print(package, version(package))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train models on a Trainshed service. To begin: `trainshed init`, `trainshed run config.yaml`.

    Commands call TRAINSHED_URL with TRAINSHED_TOKEN, else the service of `trainshed login`, else
    the one that runs from the home folder (TRAINSHED_HOME, by default ~/.trainshed).
    """


def main(arguments: list[str] | None = None) -> None:
    # httpx would otherwise load its own command line, which takes half of its import time.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(arguments, prog_name="trainshed")
    except (TrainshedError, OSError) as error:
        sys.exit(report(error))
