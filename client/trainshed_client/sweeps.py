"""`client.sweeps`: a method for each call about sweeps."""

from collections.abc import Collection

from trainshed_client.submissions import Submissions, several
from trainshed_client.tables import Trials
from trainshed_core.schemas.sweeps import Importance, Sweep, SweepPage, TrialPage

SweepRef = Sweep | str

_PAGE = 1000


class Sweeps(Submissions[Sweep]):
    """A `sweep` argument is a `Sweep` or its id. Each trial's `job` is an ordinary job's id."""

    def get(self, sweep: SweepRef) -> Sweep:
        return self._read(sweep)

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
        query = {"state": several(state), "search": search, "owner": owner, **paging}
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
            query = {"state": several(state), "sort": sort, "after": after, "limit": size}
            page = self._transport.call(TrialPage, "GET", self._path(sweep, "trials"), query)
            found += page.trials
            if not (after := page.cursor):
                break
        return found

    def importance(self, sweep: SweepRef) -> dict[str, float]:
        """Each parameter's share in reaching the best values. Empty with too few trials."""
        return self._transport.call(Importance, "GET", self._path(sweep, "importance")).importance

    def update(
        self, sweep: SweepRef, *, trials: int | None = None, parallel: int | None = None
    ) -> Sweep:
        """Change what is not None. More trials make a sweep that has succeeded go on."""
        return self._update(sweep, trials=trials, parallel=parallel)
