"""`client.sweeps`: a method for each call about sweeps."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from trainshed_client import calls
from trainshed_client.polling import Poll
from trainshed_client.tables import Trials
from trainshed_client.transport import Transport
from trainshed_client.uploading import OnProgress
from trainshed_core.schemas.jobs import ENDED, State
from trainshed_core.schemas.sweeps import Importance, Sweep, SweepPage, TrialPage

if TYPE_CHECKING:
    from trainshed_client.draft import ConfigSource

SweepRef = Sweep | str

_PAGE = 1000


class Sweeps:
    """A `sweep` argument is a `Sweep` or its id. Each trial's `job` is an ordinary job's id."""

    def __init__(self, transport: Transport, outage_seconds: float) -> None:
        self._transport = transport
        self._outage_seconds = outage_seconds

    def submit(
        self,
        config: "ConfigSource",
        overrides: Mapping[str, Any] | None = None,
        *,
        dry_run: bool = False,
        idempotency_key: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> Sweep:
        """Start a sweep from a config with a `sweep` key. The arguments are `Client.submit`'s."""
        options = dry_run, idempotency_key, on_progress
        return calls.submit(self._transport, Sweep, "/v1/sweeps", config, overrides, *options)

    def get(self, sweep: SweepRef) -> Sweep:
        return self._transport.call(Sweep, "GET", _path(sweep))

    def list(
        self,
        state: str | Collection[str] = (),
        *,
        search: str | None = None,
        owner: str | None = None,
        after: str | None = None,
        before: str | None = None,
        limit: int | None = None,
    ) -> SweepPage:
        """The newest sweeps in any of the states."""
        paging = {"after": after, "before": before, "limit": limit}
        query = {"state": calls.several(state), "search": search, "owner": owner, **paging}
        return self._transport.call(SweepPage, "GET", "/v1/sweeps", query)

    def trials(
        self,
        sweep: SweepRef,
        state: str | Collection[str] = (),
        *,
        sort: str | None = None,
        limit: int | None = None,
    ) -> Trials:
        """All its trials in any of the states, or the first `limit`. `sort="best"` ranks them."""
        found, after = Trials(), None
        while limit is None or len(found) < limit:
            size = _PAGE if limit is None else min(limit - len(found), _PAGE)
            query = {"state": calls.several(state), "sort": sort, "after": after, "limit": size}
            page = self._transport.call(TrialPage, "GET", _path(sweep, "trials"), query)
            found += page.trials
            if not (after := page.cursor):
                break
        return found

    def importance(self, sweep: SweepRef) -> dict[str, float]:
        """Each parameter's share in reaching the best values. Empty with too few trials."""
        return self._transport.call(Importance, "GET", _path(sweep, "importance")).importance

    def wait(
        self, sweep: SweepRef, timeout: float | None = None, *, until: str | Collection[str] = ()
    ) -> Sweep:
        """The sweep once it has ended, in whichever way, or is in one of the states `until`."""
        poll = Poll(self._transport, lambda: self.get(sweep), timeout, self._outage_seconds)
        return poll.until(ENDED | set(map(State, calls.several(until))))

    def cancel(self, sweep: SweepRef) -> Sweep:
        return calls.steer(self._transport, Sweep, _path(sweep), "cancel")

    def pause(self, sweep: SweepRef) -> Sweep:
        """It reads `paused` only once its running trials have taken their checkpoints."""
        return calls.steer(self._transport, Sweep, _path(sweep), "pause")

    def resume(self, sweep: SweepRef) -> Sweep:
        return calls.steer(self._transport, Sweep, _path(sweep), "resume")

    def update(
        self, sweep: SweepRef, *, trials: int | None = None, parallel: int | None = None
    ) -> Sweep:
        """Change what is not None. More trials make a sweep that has succeeded go on."""
        body = to_json({"trials": trials, "parallel": parallel})
        return self._transport.call(
            Sweep, "PATCH", _path(sweep), body=lambda: body, headers=calls.JSON
        )

    def delete(self, sweep: SweepRef) -> None:
        """Remove an ended sweep with its trials' jobs and all their data."""
        calls.delete(self._transport, _path(sweep))


def _path(sweep: SweepRef, below: str = "") -> str:
    return calls.path_of("sweep", sweep.id if isinstance(sweep, Sweep) else sweep, below)
