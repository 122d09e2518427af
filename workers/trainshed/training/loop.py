"""The training loop."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter

from trainshed.data.base import BatchingSpec, BatchSource, LocalBatch
from trainshed.listeners.divergence_check import REMEDY, DivergenceCheck
from trainshed.training.checkpoints.taking import Checkpointer
from trainshed.training.passes import SuspendedMidwayError
from trainshed.training.position import TrainState
from trainshed.training.run import RankRun
from trainshed.training.scoring import Validator
from trainshed.training.update import Update
from trainshed_core.at import At, Operation
from trainshed_core.errors import JobError
from trainshed_core.protocol import Finished, Suspended


def finished(position: TrainState) -> Finished:
    reason = position.stop_reason or f"completed {position.iteration:,} iterations"
    return Finished(reason, prefer_best=position.stopped_early)


class Loop:
    """Each move follows from the position alone, so a restored job needs no path of its own."""

    def __init__(
        self,
        run: RankRun,
        feed: BatchSource,
        layout: BatchingSpec,
        update: Update,
        scoring: Validator | None,
        checkpoints: Checkpointer,
        enter_training_mode: Callable[[], None],
    ) -> None:
        self._run, self._feed, self._layout = run, feed, layout
        self._update, self._scoring, self._checkpoints = update, scoring, checkpoints
        self._enter_training_mode = enter_training_mode
        self._shares: Iterator[LocalBatch] | None = None
        self._first_iteration = run.position.iteration
        self._resumed = run.position.started

    def train(self) -> Finished | Suspended:
        run, position, config = self._run, self._run.position, self._run.config
        if self._scoring and not position.started:
            self._scoring.rehearse()
        self._enter_training_mode()
        if not position.started:
            position.started = True
            run.announce("on_train_start", self._coming())

        while True:
            ending = position.ending(config)
            validate = self._scoring is not None and position.validation_due(config)
            end_epoch = position.in_epoch and (position.epoch_spent or ending)
            if ending and not (validate or end_epoch):
                return self._finish()
            if run.control.suspending:
                return self._suspend()
            if validate:
                self._validate()
            elif end_epoch:
                self._end_epoch()
            elif self._checkpoints.due:
                self._checkpoints.take()
            elif position.in_epoch:
                self._next_update()
            else:
                self._start_epoch()

    def _start_epoch(self) -> None:
        position = self._run.position
        if position.epoch_spent:
            position.next_epoch()
        position.in_epoch = True
        self._run.announce("on_epoch_start", self._coming())

    def _next_update(self) -> None:
        run, position = self._run, self._run.position
        started = perf_counter()
        run.at = self._coming()
        if self._shares is None:
            self._shares = self._feed.local_batches(self._layout, position.epoch, position.rows)
        share = next(self._shares, None)
        if share is None:
            if position.rows == 0:
                raise JobError(f"data.train: it has no rows in epoch {position.epoch}")
            position.epoch_spent = True  # A fork's data may be shorter than its parent's.
            return
        self._update(share, perf_counter() - started)
        self._checkpoints.after_update()
        if position.iteration == self._first_iteration + 1:
            run.reporter.hurry()

    def _validate(self) -> None:
        assert self._scoring is not None
        with suppress(SuspendedMidwayError):
            self._scoring.validate(self._last().iteration)
            self._checkpoints.after_validation()
        self._enter_training_mode()

    def _end_epoch(self) -> None:
        self._shares = None
        self._run.position.in_epoch = False
        self._checkpoints.before_epoch_end()
        self._run.announce("on_epoch_end", self._last())
        self._checkpoints.after_epoch_end()

    def _suspend(self) -> Suspended:
        # Before its first update a job has nothing to keep, and no update to name a checkpoint by.
        if self._resumed or self._run.position.iteration > self._first_iteration:
            self._checkpoints.take()
        return Suspended()

    def _finish(self) -> Finished:
        run, position = self._run, self._run.position
        position.stopped_early = self._checkpoints.best.stopped_early()
        position.stop_reason = finished(position).reason
        run.announce("on_train_end", self._last())
        position.finished = True
        # Whoever turns the check off gets the model, whatever it holds.
        checked = any(isinstance(x, DivergenceCheck) for x in run.listeners)
        if not self._checkpoints.take(even_if_diverged=not checked):
            run.fail(f"training diverged: the last update left NaN or infinite weights. {REMEDY}")
        run.report()
        return finished(position)

    def _coming(self) -> At:
        return self._run.place(self._run.position.iteration, Operation.TRAINING)

    def _last(self) -> At:
        return self._run.place(max(self._run.position.iteration - 1, 0), Operation.TRAINING)
