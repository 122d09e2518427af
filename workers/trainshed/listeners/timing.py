"""Logs how fast the job runs, and where each rank's time goes."""

from trainshed.listener import Listener, Run
from trainshed_core.at import At

PERIOD_SECONDS = 1.0
ADVICE_SECONDS = 2.0
"""How long a job must have spent in sync before its log says what to do about that."""


class Timing(Listener):
    """Logs means over the updates since it last logged: about once a second, and at epoch end.

    `samples_per_second` is the whole job's rate as this rank sees it. It includes the listeners'
    time, and leaves out validation and checkpoints.
    """

    def __init__(self) -> None:
        self._uncounted = self._has_advised = False
        self._all_seconds = self._all_sync = 0.0
        self._reset()

    def on_batch_start(self, run: Run, at: At) -> None:
        self._count(run)

    def on_batch_end(self, run: Run, at: At) -> None:
        # This update is counted later, when its time includes the listeners that follow this one.
        self._uncounted = True
        if self._data + self._compute + self._sync >= PERIOD_SECONDS:
            self._log(run)

    def on_epoch_end(self, run: Run, at: At) -> None:
        self._count(run)
        self._log(run)

    def _count(self, run: Run) -> None:
        if self._uncounted:
            rows, data, compute, sync = run.update_time
            self._updates += 1
            self._rows += rows
            self._data += data
            self._compute += compute
            self._sync += sync
            self._uncounted = False

    def _log(self, run: Run) -> None:
        seconds = self._data + self._compute + self._sync
        if seconds > 0:
            if self._rows:
                run.log("samples_per_second", self._rows / seconds, seconds)
            run.log("time/data", self._data / self._updates, self._updates)
            run.log("time/compute", self._compute / self._updates, self._updates)
            run.log("time/sync", self._sync / self._updates, self._updates)
            self._advise(run, seconds)
        self._reset()

    def _advise(self, run: Run, seconds: float) -> None:
        self._all_seconds += seconds
        self._all_sync += self._sync
        share = self._all_sync / self._all_seconds
        if (
            run.rank == 0
            and share > 0.5
            and self._all_sync >= ADVICE_SECONDS
            and not self._has_advised
        ):
            self._has_advised = True
            every = run.config.sync.every_iterations
            print(
                f"Rank 0 spends {share:.0%} of its time waiting for the others. Unless one of them "
                f"is slow, the network is: set sync.every_iterations to {max(32, 4 * every)}, and "
                "the ranks will meet that seldom."
            )

    def _reset(self) -> None:
        self._updates = self._rows = 0
        self._data = self._compute = self._sync = 0.0
