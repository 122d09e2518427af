"""The commands about users and tokens, and logging in."""

import os
import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainshed_client.cli.options import AsJson, connect
from trainshed_client.errors import Invalid, Unauthorized

if TYPE_CHECKING:
    from trainshed_core.schemas.users import User, UserUsage

commands = typer.Typer()
user = typer.Typer(no_args_is_help=True, help="Add, list, change and remove users. For admins.")
token = typer.Typer(no_args_is_help=True, help="Make, list and revoke your tokens.")
commands.add_typer(user, name="user")
commands.add_typer(token, name="token")

UserName = Annotated[str, typer.Argument(metavar="NAME")]
Role = Annotated[
    str | None, typer.Option("--role", metavar="ROLE", help="viewer, member or admin.")
]
MaxDevices = Annotated[
    str | None, typer.Option(metavar="N", help="The most devices at once, or `none`.")
]
MaxPriority = Annotated[
    str | None,
    typer.Option(metavar="N", help="The highest priority, or `none`. A new member's is 0."),
]
Whose = Annotated[
    str | None, typer.Option("--user", metavar="NAME", help="Another user's. For admins.")
]


@commands.command()
def login(url: Annotated[str, typer.Argument(metavar="URL", help="The service's.")]) -> None:
    """Use this service from now on. It asks for your token, or reads it from standard input."""
    from urllib.parse import parse_qs

    from trainshed_client.address import save_login
    from trainshed_client.cli import terminal
    from trainshed_client.client import Client

    [secret, *_] = parse_qs(url.partition("#")[2]).get("token", [""])
    if not secret and sys.stdin.isatty():
        secret = typer.prompt("Token", hide_input=True, err=True)
    secret = (secret or sys.stdin.readline()).strip() or os.getenv("TRAINSHED_TOKEN", "").strip()
    if not secret:
        raise Invalid.of({"": "no token was given; an admin gets one from `trainshed user add`"})
    with Client(url, secret) as client:
        try:
            me = client.users.me()
        except Unauthorized as error:
            remedy = "copy it again, or have an admin run `trainshed token create --user NAME`"
            error.problem["detail"] = f"{client.url} does not accept this token; {remedy}"
            raise
        save_login(client.url, secret)
        terminal.note(f"Logged in to {client.url} as {me.name} ({me.role}).")
    if overriding := [name for name in ("TRAINSHED_URL", "TRAINSHED_TOKEN") if os.getenv(name)]:
        terminal.note(f"Unset {' and '.join(overriding)}: a variable comes before a login.")


@commands.command()
def logout() -> None:
    """Forget the service and token of `login`. The token stays valid."""
    from trainshed_client.address import local_home

    local_home().login_file.unlink(missing_ok=True)


@commands.command()
def whoami(as_json: AsJson = False) -> None:
    """Show your name and role, and the service."""
    from trainshed_client.cli import terminal

    with connect() as client:
        me, url = client.users.me(), client.url
    if as_json:
        terminal.print_json(me)
    else:
        terminal.console().print(terminal.text(f"{me.name} ({me.role}) on {url}"))


@commands.command()
def usage(as_json: AsJson = False) -> None:
    """Show each user's device-hours and limits."""
    from trainshed_client.cli import terminal

    with connect() as client:
        found = client.users.usage()
    if as_json:
        terminal.print_json({"users": found})
    else:
        terminal.print_table(["NAME", *_USAGE], [[u.name, *_usage(u)] for u in found], "NAME")


@user.command("add")
def add_user(
    name: UserName,
    role: Role = "member",
    max_devices: MaxDevices = None,
    max_priority: MaxPriority = None,
    as_json: AsJson = False,
) -> None:
    """Add a user, by default a member, and print their first token."""
    limits = _limits(max_devices=max_devices, max_priority=max_priority)
    with connect() as client:
        added = client.users.add(name, role or "member", **limits)
    note = f"Added {added.name} ({added.role}). They give this token to `trainshed login URL`."
    _print_secret(added, note, as_json)


@user.command("list")
def list_users(as_json: AsJson = False) -> None:
    """List the users, with their limits and device-hours."""
    from trainshed_client.cli import terminal

    with connect() as client:
        found = client.users.list()
    if as_json:
        terminal.print_json({"users": found})
    elif found:
        _print_users(found)
    else:
        terminal.note("No users yet. Try `trainshed user add NAME`.")


@user.command("update")
def update_user(
    name: UserName,
    role: Role = None,
    max_devices: MaxDevices = None,
    max_priority: MaxPriority = None,
    as_json: AsJson = False,
) -> None:
    """Change a user's role or limits."""
    from trainshed_client.cli import terminal

    changes = _limits(max_devices=max_devices, max_priority=max_priority)
    changes |= {"role": role} if role else {}
    if not changes:
        raise Invalid.of({"": "nothing to change; give --role, --max-devices or --max-priority"})
    with connect() as client:
        changed = client.users.update(name, **changes)
    if as_json:
        terminal.print_json(changed)
    else:
        _print_users([changed])


@user.command("remove")
def remove_user(name: UserName) -> None:
    """Remove a user and revoke their tokens. Their jobs stay."""
    from trainshed_client.cli import terminal

    with connect() as client:
        client.users.remove(name)
    terminal.note(f"Removed {name}. `trainshed jobs --owner {name}` lists their jobs, which stay.")


@token.command("create")
def create_token(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="What it is for.")] = "",
    days: Annotated[
        float | None, typer.Option(metavar="N", min=0, max=36_000, help="Until it expires.")
    ] = None,
    whose: Whose = None,
    as_json: AsJson = False,
) -> None:
    """Make a token, and print it."""
    expires_at = None if days is None else datetime.now(UTC) + timedelta(days=days)
    with connect() as client:
        made = client.tokens.create(name, expires_at, user=whose)
    _print_secret(made, f"Made token {made.id} for {made.user}.", as_json)


@token.command("list")
def list_tokens(whose: Whose = None, as_json: AsJson = False) -> None:
    """List your tokens."""
    from trainshed_client.cli import terminal
    from trainshed_client.cli.text import local_time

    with connect() as client:
        found = client.tokens.list(whose)
    if as_json:
        terminal.print_json({"tokens": found})
    elif found:
        rows = [
            [
                t.id,
                t.name,
                local_time(t.created_at),
                local_time(t.expires_at) if t.expires_at else "",
            ]
            for t in found
        ]
        terminal.print_table(["ID", "NAME", "MADE", "EXPIRES"], rows, "NAME")
    else:
        terminal.note("No tokens. Try `trainshed token create NAME`.")


@token.command("revoke")
def revoke_token(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="From `trainshed token list`.")],
) -> None:
    """Revoke a token. Its next request fails."""
    from trainshed_client.cli import terminal

    with connect() as client:
        client.tokens.revoke(token_id)
    terminal.note(f"Revoked {token_id}.")


def _limits(**given: str | None) -> dict[str, Any]:
    limits = {}
    for name, text in given.items():
        if text is not None:
            try:
                limits[name] = None if text.lower() == "none" else int(text)
            except ValueError:
                option = f"--{name.replace('_', '-')}"
                raise Invalid.of({option: f'give a whole number or `none`, not "{text}"'}) from None
    return limits


def _print_secret(made: Any, note: str, as_json: bool) -> None:
    """Standard output gets the token alone, so that a script can take it."""
    from trainshed_client.cli import terminal

    if as_json:
        terminal.print_json(made)
    else:
        terminal.note(f"{note} It is shown only now:")
        print(made.token)


_USAGE = ["DEVICES", "DEVICE-HOURS", "LATELY", "MAX DEVICES", "MAX PRIORITY"]


def _usage(each: "UserUsage") -> list[object]:
    hours = [f"{value:,.2f}" for value in (each.device_hours, each.recent_device_hours)]
    limits = ["" if limit is None else limit for limit in (each.max_devices, each.max_priority)]
    return [each.devices, *hours, *limits]


def _print_users(users: Sequence["User"]) -> None:
    from trainshed_client.cli import terminal

    rows = [[each.name, each.role, *_usage(each)] for each in users]
    terminal.print_table(["NAME", "ROLE", *_USAGE], rows, "NAME")
