"""Brings each sweep's jobs in line with its plan.

It runs in the API's process and makes ordinary jobs, so a fault here restarts no job. The rows are
the only truth: each step is one transaction, and a new reconciler goes on from any of them.
"""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainshed_core.config.problems import ConfigError
from trainshed_core.config.trials import trial_values
from trainshed_core.schemas.jobs import ACTIVE, ENDED, State
from trainshed_core.schemas.sweeps import SWEEP_ID_PREFIX, TrialState
from trainshed_service import submission
from trainshed_service.backend import Backend
from trainshed_service.errors import Conflict, DiskFull, Invalid, NotFound, Unavailable
from trainshed_service.housekeeping import empty_trash, remove_leftovers
from trainshed_service.store.trials import GOING, NewTrial, OpenTrial, Standing, has_one_start
from trainshed_service.sweeps import policy, values

if TYPE_CHECKING:
    from trainshed_service.sweeps.search import Search

logger = logging.getLogger(__name__)

PASS_SECONDS = 1
"""The time between passes over all sweeps. A change to one starts a pass over it at once."""
WATCHED_SECONDS = 60
"""For so long a trial that may be pruned delivers its events at once. Later a second is little."""
MAX_FAULTS = 3
"""So many passes in a row that end in an unexpected error fail the sweep."""
_NAME_LENGTH = 190


class Reconciler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._store = backend.store
        self._searches: dict[str, Search] = {}
        self._faults: Counter[str] = Counter()
        self._sweep_of: dict[str, str] = {}
        """The sweep of each open trial's job."""
        self._patient: set[str] = set()
        """Running sweeps that do not prune, which need to hear at once only of a trial's end."""

    async def run(self) -> None:
        """Until it is cancelled."""
        loop = asyncio.get_running_loop()
        changed: set[str] = set()
        woken = asyncio.Event()

        def on_change(changed_id: str) -> None:
            if changed_id in self._sweep_of or changed_id.startswith(SWEEP_ID_PREFIX):
                changed.add(changed_id)
                woken.set()

        self._backend.changes.subscribe(on_change)
        full_pass_due = 0.0
        while True:
            which = list(changed)
            changed.clear()
            woken.clear()
            if loop.time() >= full_pass_due:
                full_pass_due = loop.time() + PASS_SECONDS
                await asyncio.to_thread(self.reconcile)
            else:
                await asyncio.to_thread(self.follow_changes, which)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(full_pass_due):
                    await woken.wait()

    def follow_changes(self, changed_ids: list[str]) -> None:
        """A pass over the sweeps for which a change to these jobs or sweeps cannot wait."""
        sweep_of = {each: self._sweep_of.get(each, each) for each in changed_ids}
        # Most changes are a trial's events and checkpoints, and one row tells that cheaply.
        patient = [each for each in changed_ids if self._sweep_of.get(each) in self._patient]
        if patient:
            with suppress(Unavailable):
                for job in self._store.attempts.open_jobs(patient):
                    del sweep_of[job.id]
        self.reconcile([s for s in set(sweep_of.values()) if s.startswith(SWEEP_ID_PREFIX)])

    def reconcile(self, sweep_ids: list[str] | None = None) -> None:
        """One pass over these sweeps, or over all that need one. It blocks."""
        if sweep_ids is None:
            try:
                sweep_ids = self._store.trials.needy_sweeps()
            except Unavailable:
                return
            self._searches = {k: v for k, v in self._searches.items() if k in sweep_ids}
            self._sweep_of = {k: v for k, v in self._sweep_of.items() if v in sweep_ids}
            self._patient.intersection_update(sweep_ids)
        for sweep_id in sweep_ids:
            try:
                self._reconcile(sweep_id)
                del self._faults[sweep_id]
            except Exception as error:
                self._searches.pop(sweep_id, None)  # It may know of something that was not stored.
                if not isinstance(error, Conflict | NotFound | Unavailable | DiskFull):
                    self._on_fault(sweep_id, error)

    def _reconcile(self, sweep_id: str) -> None:
        sweep = self._store.trials.standing(sweep_id)
        if sweep.state == State.RUNNING and not sweep.settings.prune:
            self._patient.add(sweep_id)
        for trial in sweep.open:
            self._follow(sweep, trial)
        if ended := [trial for trial in sweep.open if trial.job_state in ENDED]:
            for trial in ended:
                self._settle(sweep, trial)
            sweep = self._store.trials.standing(sweep_id)
            if any(trial.job_state in ENDED for trial in sweep.open):
                return  # Another has just ended, which starts the next pass.
        if sweep.pausing:
            for job_id in self._store.sweeps.go_on_pausing(sweep_id):
                self._backend.scheduler.wake(job_id)
        room = policy.room_for(sweep.devices, self._backend.scheduler.cluster, sweep.max_devices)
        plan = policy.plan(sweep, room)
        try:
            self._submit_next(sweep, plan.start)
        except OSError as error:  # A fault of the machine ends no sweep, as it ends no job.
            self._searches.pop(sweep_id, None)
            why = error.strerror or type(error).__name__
            plan = policy.Plan(State.RUNNING, f"waiting for the storage: {why}")
        if ended:
            empty_trash(self._store, self._backend.storage)
            remove_leftovers(self._store, self._backend.storage)
        if (plan.state, plan.reason) != (sweep.state, sweep.reason):
            self._store.trials.move(sweep, plan.state, plan.reason)

    def _follow(self, sweep: Standing, trial: OpenTrial) -> None:
        """Store an open trial's value so far, and let the pruner judge what it has logged."""
        if trial.job_id is None:
            return
        self._sweep_of[trial.job_id] = sweep.id
        settings, is_active = sweep.settings, trial.job_state in ACTIVE
        has_ended = trial.job_state in ENDED
        changes: dict[str, Any] = {}
        stop_reason = None
        is_judged = (is_active or has_ended) and trial.stop_reason is None
        if settings.prune and is_judged and (search := self._search(sweep)):
            if is_active and trial.run_seconds < WATCHED_SECONDS:
                self._backend.scheduler.watch(trial.job_id)
            reports, changes = values.new_reports(self._store, settings, trial)
            if (step := search.report(trial.number, reports)) and is_active:
                stop_reason = f"pruned: its {settings.metric} was behind the others' at step {step}"
        if (
            not has_ended
            and (value := values.value_so_far(self._store, settings, trial)) != trial.value
        ):
            changes["value"] = value
        if changes:
            self._store.trials.note(sweep, trial.number, stop_reason, **changes)
        if stop_reason:
            self._backend.scheduler.wake(trial.job_id)

    def _settle(self, sweep: Standing, trial: OpenTrial) -> None:
        outcome = values.outcome(self._store, sweep.settings, trial)
        self._store.trials.settle(sweep, trial.number, outcome.state, outcome.reason, outcome.value)
        self._sweep_of.pop(trial.job_id or "", None)
        search = self._searches.get(sweep.id)
        if search and not search.finish(trial.number, outcome.state, outcome.value):
            del self._searches[sweep.id]

    def _submit_next(self, sweep: Standing, count: int) -> None:
        for number in range(sweep.submitted, sweep.submitted + count):
            self._submit(sweep, number)
            if has_one_start(sweep.config):  # The first trial's job has pinned the checkpoint.
                sweep = replace(sweep, config=self._store.trials.standing(sweep.id).config)

    def _submit(self, sweep: Standing, number: int) -> None:
        search = self._search(sweep)
        if search and sweep.settings.sampler != "grid":
            parameters = search.suggest(number)
        else:
            parameters = sweep.settings.grid_point(number)
            if search:
                search.add(number, parameters)
        trial = NewTrial(sweep.id, number, parameters)
        name = f"{sweep.name[:_NAME_LENGTH] or 'trial'}-{number}"
        try:
            config = trial_values(sweep.config | {"name": name}, parameters)
            job = submission.submit_trial(self._backend, config, trial, sweep.owner)
        except (ConfigError, Invalid, Conflict) as error:
            # Where the conflict is that the sweep takes no such trial, this raises it again.
            self._store.trials.refuse(trial, str(error))
            if search:
                search.finish(number, TrialState.FAILED, None)
        else:
            self._sweep_of[job.id] = sweep.id
            self._backend.scheduler.wake(job.id)

    def _search(self, sweep: Standing) -> "Search | None":
        """The sweep's study; None if it has ended, or is a grid that does not prune."""
        if sweep.state in ENDED or (sweep.settings.sampler == "grid" and not sweep.settings.prune):
            self._searches.pop(sweep.id, None)
            return None
        from trainshed_service.sweeps.search import Search

        search = self._searches.get(sweep.id)
        # A trial that it does not hold open had failed, and was resumed.
        if not search or search.is_full or not all(search.is_open(t.number) for t in sweep.open):
            search = Search(sweep.settings, self._store.trials.remembered(sweep))
            self._searches[sweep.id] = search
        return search

    def _on_fault(self, sweep_id: str, error: Exception) -> None:
        self._faults[sweep_id] += 1
        if self._faults[sweep_id] <= MAX_FAULTS:
            logger.error("sweep %s cannot go on", sweep_id, exc_info=error)
        if self._faults[sweep_id] >= MAX_FAULTS:
            reason = f"the sweep cannot go on: {type(error).__name__}: {error}"[:500]
            with suppress(Exception):  # The next pass tries again.
                sweep = self._store.trials.standing(sweep_id)
                if sweep.state in GOING:
                    self._store.trials.move(sweep, State.FAILED, reason)
