"""Fails a job whose loss is no longer a number."""

import math

from trainshed.listener import DIVERGENCE_REMEDY, Listener, Run
from trainshed_core.at import At


class DivergenceCheck(Listener):
    """The loss that it reads is the whole job's, so all ranks fail together."""

    def __init__(self) -> None:
        self._unread: At | None = None

    def on_batch_end(self, run: Run, at: At) -> None:
        self._unread = at
        if settled := run.settled_loss:
            self._check(run, *settled)

    def on_validation_start(self, run: Run, at: At) -> None:
        self._catch_up(run)

    def on_epoch_end(self, run: Run, at: At) -> None:
        self._catch_up(run)

    def _catch_up(self, run: Run) -> None:
        """On a GPU the settled loss is one update late, and here no further update will come."""
        if self._unread:
            self._check(run, self._unread, run.loss)

    def _check(self, run: Run, at: At, loss: float) -> None:
        if not math.isfinite(loss):
            value = "NaN" if math.isnan(loss) else "infinite"
            run.fail(
                f"training diverged: the loss is {value} at iteration {at.iteration}. "
                + DIVERGENCE_REMEDY,
                at,
            )
