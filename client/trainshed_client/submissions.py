"""The calls that are alike for jobs and sweeps. Each is safe to repeat after a lost answer."""

import secrets
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Generic

from trainshed_client.errors import Conflict, Invalid
from trainshed_client.polling import Poll, Steered
from trainshed_client.transport import Transport, path_of
from trainshed_client.uploading import OnProgress, send
from trainshed_core.schemas.jobs import ENDED, State
from trainshed_core.schemas.sweeps import Sweep

if TYPE_CHECKING:
    from trainshed_client.draft import ConfigSource

_OUTCOMES = {
    "cancel": {State.CANCELLED},
    "pause": {State.PAUSED},
    "resume": set(State) - {State.PAUSED, State.CANCELLED},
}


class Submissions(Generic[Steered]):
    """The base of `Client` and `Sweeps`. Its `job` is a job or a sweep, or the id of one."""

    def __init__(self, model: type[Steered], transport: Transport, outage_seconds: float) -> None:
        self._model: type[Steered] = model
        self._kind = model.__name__.lower()
        self._transport = transport
        self.outage_seconds = outage_seconds

    def submit(
        self,
        config: "ConfigSource",
        overrides: Mapping[str, Any] | None = None,
        *,
        dry_run: bool = False,
        idempotency_key: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> Steered:
        """Queue a config from a dict, a `JobConfig` or a file, and upload its local files.

        `overrides` sets values by dotted key. A dry run uploads and queues nothing.
        """
        # Imported here because it builds every config model, which only a submission needs.
        from trainshed_client.draft import Draft
        from trainshed_client.git import git_headers

        draft = Draft.of(config, overrides)
        if draft.is_sweep and self._model is not Sweep:
            remedy = "give it to client.sweeps.submit"
            raise Invalid.of({"sweep": f"makes this a sweep's config; {remedy}"})
        draft.check()  # Before any upload, which may take long.
        headers = {"Idempotency-Key": idempotency_key or secrets.token_hex(16)}
        if dry_run:
            body = draft.json(lambda parcel: str(parcel.path))
        else:
            body = draft.json(lambda parcel: send(self._transport, parcel, on_progress).ref)
            headers |= git_headers(draft)
        path, query = f"/v1/{self._kind}s", {"dry_run": dry_run or None}
        return self._transport.call(self._model, "POST", path, query, json=body, headers=headers)

    def wait(
        self, job: Steered | str, timeout: float | None = None, *, until: str | Collection[str] = ()
    ) -> Steered:
        """Gives it once it has ended, in whichever way, or is in one of the states `until`."""
        return self._poll(job, timeout).until(ENDED | set(map(State, several(until))))

    def cancel(self, job: Steered | str) -> Steered:
        return self._steer(job, "cancel")

    def pause(self, job: Steered | str) -> Steered:
        """It reads `paused` only once what was running has taken its checkpoint."""
        return self._steer(job, "pause")

    def resume(self, job: Steered | str) -> Steered:
        return self._steer(job, "resume")

    def delete(self, job: Steered | str) -> None:
        """Remove one that has ended, with all its data. A sweep's trials go with it."""
        self._transport.delete(self._path(job))

    def _read(self, job: Steered | str) -> Steered:
        return self._transport.call(self._model, "GET", self._path(job))

    def _update(self, job: Steered | str, **values: Any) -> Steered:
        changes = {key: value for key, value in values.items() if value is not None}
        return self._transport.call(self._model, "PATCH", self._path(job), json=changes)

    def _steer(self, job: Steered | str, action: str) -> Steered:
        try:
            return self._transport.call(self._model, "POST", self._path(job, action))
        except Conflict as error:
            if error.repeated and (now := self._read(job)).state in _OUTCOMES[action]:
                return now
            raise

    def _poll(self, job: Steered | str, timeout: float | None) -> Poll[Steered]:
        return Poll(self._transport, lambda: self._read(job), timeout, self.outage_seconds)

    def _path(self, job: Steered | str, below: str = "") -> str:
        return path_of(self._kind, job if isinstance(job, str) else job.id, below)


def several(values: str | Collection[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)
