"""The calls that are alike for jobs and sweeps. Each is safe to repeat after a lost answer."""

import secrets
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from trainshed_client.errors import Conflict, Invalid, NotFound
from trainshed_client.polling import Steered
from trainshed_client.transport import Transport
from trainshed_client.uploading import OnProgress, send
from trainshed_core.schemas.jobs import State
from trainshed_core.schemas.sweeps import Sweep

if TYPE_CHECKING:
    from trainshed_client.draft import ConfigSource

JSON = {"Content-Type": "application/json"}

_OUTCOMES = {
    "cancel": {State.CANCELLED},
    "pause": {State.PAUSED},
    "resume": set(State) - {State.PAUSED, State.CANCELLED},
}


def submit(
    transport: Transport,
    model: type[Steered],
    path: str,
    config: "ConfigSource",
    overrides: Mapping[str, Any] | None,
    dry_run: bool,
    idempotency_key: str | None,
    on_progress: OnProgress | None,
) -> Steered:
    # Imported here because it builds every config model, which only a submission needs.
    from trainshed_client.draft import Draft
    from trainshed_client.git import git_headers

    draft = Draft.of(config, overrides)
    if draft.is_sweep and model is not Sweep:
        raise Invalid.of({"sweep": "makes this a sweep's config; give it to client.sweeps.submit"})
    draft.check()  # Before any upload, which may take long.
    if dry_run:
        body = draft.json(lambda parcel: str(parcel.path))
    else:
        body = draft.json(lambda parcel: send(transport, parcel, on_progress).ref)
    headers = {**JSON, "Idempotency-Key": idempotency_key or secrets.token_hex(16)}
    if not dry_run:
        headers |= git_headers(draft)
    query = {"dry_run": dry_run or None}
    return transport.call(model, "POST", path, query, body=lambda: body, headers=headers)


def steer(transport: Transport, model: type[Steered], path: str, action: str) -> Steered:
    try:
        return transport.call(model, "POST", f"{path}/{action}")
    except Conflict as error:
        if error.repeated:
            now = transport.call(model, "GET", path)
            if now.state in _OUTCOMES[action]:
                return now
        raise


def delete(transport: Transport, path: str) -> None:
    try:
        transport.request("DELETE", path)
    except NotFound as error:
        if not error.repeated:
            raise


def path_of(kind: str, its_id: str, below: str = "") -> str:
    if not its_id.strip("."):  # In a URL, it would name another route.
        raise Invalid.of({kind: f'"{its_id}" is not the id of a {kind}'})
    return f"/v1/{kind}s/{quote(its_id, safe='')}/{below}".removesuffix("/")


def several(values: str | Collection[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)
