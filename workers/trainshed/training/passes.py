"""A pass over data that changes no weights, as validation, evaluation and inference make."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainshed.components.base import Term
from trainshed.data.base import Batch, BatchSource
from trainshed.training.forward import DummyBatches, Forward, layout_for
from trainshed.training.run import RankRun, hooks
from trainshed.training.sums import LossSums
from trainshed_core.at import At, Frame, Operation

AGREE_EVERY_BATCHES = 16
"""How often ranks that need nothing else from each other ask whether to suspend."""

Result = tuple[Batch, Any, dict[str, Term]]
"""A micro-batch, the model's output for it, and the loss's terms."""


class SuspendedMidwayError(Exception):
    """The ranks agreed to give up the pass."""


class Pass:
    """Puts a feed through the model in order, with batch hooks and progress."""

    def __init__(
        self, run: RankRun, forward: Forward, feed: BatchSource, operation: Operation
    ) -> None:
        self._run, self._forward, self._feed = run, forward, feed
        self._layout = layout_for(run.config, run.sync.group, training=False)
        self._filler = DummyBatches(run.sync, feed, self._layout)
        self._on_start = hooks(run.listeners, "on_batch_start", operation)
        self._on_end = hooks(run.listeners, "on_batch_end", operation)
        self._in_training = operation is Operation.TRAINING_VALIDATION
        # A validation that is given up is made again, and no listener may see a batch twice.
        self._may_suspend = not (self._in_training and (self._on_start or self._on_end))

    def results(
        self, at: At, limit: int | None = None, *, quiet: bool = False
    ) -> Iterator[Result | None]:
        """This rank's micro-batches, with a None after each global batch. `quiet` calls no hook."""
        run = self._run
        batches = self._count(limit)
        name = "validation" if self._in_training else "batch"
        run.model.eval()
        for index, share in enumerate(islice(self._feed.local_batches(self._layout, 0), limit)):
            run.at = at.copy(frame=Frame(name, index))
            run.batches = share.batches
            run.call(() if quiet else self._on_start)
            sums = LossSums.zero({})
            fillers = self._filler(share)
            for batch in share.batches:
                run.output, terms = self._forward(batch)
                if terms and self._on_end:
                    sums.add(terms)
                yield batch, run.output, terms
            for batch in fillers:
                self._forward(batch)
            if self._on_end and not quiet:
                run.local_losses = sums.means() if sums.coefficients else {}
                run.call(self._on_end)
            run.batches, run.output = (), None
            yield None
            if not quiet:
                run.report((index + 1) / batches if batches and not self._in_training else None)
            if (index + 1) % AGREE_EVERY_BATCHES == 0 and self._may_suspend and not share.last:
                run.control.agree()
                if run.control.suspending:
                    raise SuspendedMidwayError
        run.at = at

    def _count(self, limit: int | None) -> int | None:
        if self._feed.rows is None:
            return limit
        batches = math.ceil(self._feed.rows / self._layout.batch_size)
        return min(batches, limit or batches)
