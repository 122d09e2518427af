"""A pass over data that changes no weights, as validation, evaluation and inference make."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from trainshed.components.base import Term
from trainshed.data.base import Batch
from trainshed.training.batches import Batches
from trainshed.training.forward import Result
from trainshed.training.hooks import Hooks
from trainshed.training.reporter import Reporter
from trainshed.training.signals import Signals
from trainshed.training.sums import LossSums
from trainshed_core.at import At, Frame, Operation
from trainshed_core.protocol import Progress

SYNC_EVERY_BATCHES = 16
"""How often ranks that need nothing else from each other ask whether to suspend."""

Scored = tuple[Batch, Any, dict[str, Term]]
"""A micro-batch, the model's output for it, and the loss's terms."""


class SuspendedMidwayError(Exception):
    """The ranks agreed to give up the pass."""


class Pass:
    """Puts batches through the model in order, with batch hooks and progress."""

    def __init__(
        self,
        hooks: Hooks,
        forward: Callable[[Batch], Result],
        batches: Batches,
        operation: Operation,
        signals: Signals,
        reporter: Reporter,
    ) -> None:
        self._hooks, self._forward, self._batches = hooks, forward, batches
        self._signals, self._reporter, self.operation = signals, reporter, operation
        self._on_start = hooks.find("on_batch_start", operation)
        self._on_end = hooks.find("on_batch_end", operation)
        self._in_training = operation is Operation.TRAINING_VALIDATION
        self.places: range | None = None
        """`LocalBatch.places` of the batch at hand."""

    def results(
        self, at: At, limit: int | None = None, *, quiet: bool = False, may_suspend: bool = True
    ) -> Iterator[Scored | None]:
        """This rank's micro-batches, with a None after each global batch. `quiet` calls no hook."""
        run, hooks = self._hooks.run, self._hooks
        name = "validation" if self._in_training else "batch"
        # A validation that is given up is made again, and no listener may see a batch twice.
        if self._in_training and (self._on_start or self._on_end):
            may_suspend = False
        for index, local in enumerate(islice(self._batches.of_epoch(0), limit)):
            run.at = at.copy(frame=Frame(name, index))
            run.batches, self.places = local.batches, local.places
            hooks.call(() if quiet else self._on_start)
            sums = LossSums()
            dummies = self._batches.dummies(local)
            for batch in local.batches:
                run.output, terms = self._forward(batch)
                if terms and self._on_end:
                    sums.add(terms)
                yield batch, run.output, terms
            for batch in dummies:
                self._forward(batch)
            if self._on_end and not quiet:
                run.local_losses = sums.means() if sums.coefficients else {}
                hooks.call(self._on_end)
            run.batches, run.output = (), None
            yield None
            if not quiet:
                self._report(run.at, index + 1, limit)
            if (index + 1) % SYNC_EVERY_BATCHES == 0 and may_suspend and not local.last:
                self._signals.sync(f"{name} {index}")
                if self._signals.suspending:
                    raise SuspendedMidwayError
        run.at = at

    def _report(self, at: At, batches: int, limit: int | None) -> None:
        last = self._reporter.progress
        if self._in_training:  # Only the place moves on.
            self._reporter.progress = last and Progress(at, last.done, last.total_iterations)
            return
        rows = self._batches.rows
        total = limit if rows is None else self._batches.spec.batch_count(rows)
        total = total and min(total, limit or total)
        self._reporter.progress = Progress(at, batches / total if total else None, None)
