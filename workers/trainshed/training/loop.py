"""The training loop."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from time import perf_counter

from trainshed import generators
from trainshed.data.base import LocalBatch
from trainshed.listener import DIVERGENCE_REMEDY, UpdateTime
from trainshed.task.resolver import TaskResolver
from trainshed.training.batches import Batches
from trainshed.training.checkpoints.best import Best
from trainshed.training.checkpoints.checkpointer import Checkpointer
from trainshed.training.checkpoints.delivery import Delivery
from trainshed.training.checkpoints.triggers import Triggers
from trainshed.training.code_edits import CodeEdits
from trainshed.training.collectives import Collectives
from trainshed.training.ema import Ema
from trainshed.training.hooks import Hooks
from trainshed.training.job_code import JobCode
from trainshed.training.loss_record import LossRecord
from trainshed.training.modes import Modes
from trainshed.training.modules import JobModules
from trainshed.training.optimizers import Optimizers
from trainshed.training.passes import SuspendedMidwayError
from trainshed.training.reducers.local_steps import LocalSteps
from trainshed.training.replicas import Replicas
from trainshed.training.reporter import Reporter
from trainshed.training.signals import Signals
from trainshed.training.state import TrainState
from trainshed.training.steps import TrainStep
from trainshed.training.validation import Validator
from trainshed_core.at import At, Operation
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import Finished, Progress, Suspended


def finished(state: TrainState) -> Finished:
    return Finished(state.stop_reason or f"completed {state.iteration:,} iterations")


@dataclass(kw_only=True)
class Loop:
    """Advances the train state, calls the hooks, and times the updates.

    Each move follows from the state alone, so a restored job needs no path of its own.
    """

    config: JobConfig
    state: TrainState
    modules: JobModules
    modes: Modes
    code_edits: CodeEdits | None
    """None for a job with no code of its own."""
    batches: Batches
    step: TrainStep
    optimizers: Optimizers
    local_steps: LocalSteps | None
    """None where the ranks share every gradient."""
    losses: LossRecord
    ema: Ema
    validator: Validator | None
    tasks: TaskResolver
    best: Best
    delivery: Delivery
    triggers: Triggers
    checkpointer: Checkpointer
    replicas: Replicas
    hooks: Hooks
    signals: Signals
    collectives: Collectives
    reporter: Reporter

    def __post_init__(self) -> None:
        self._run = self.hooks.run
        self.optimizers.before_updates.append(self.ema.before_update)
        if self.local_steps:
            self.optimizers.before_updates.append(self.local_steps.before_update)
        self._on_batch_start = self.hooks.find("on_batch_start", Operation.TRAINING)
        self._on_batch_end = self.hooks.find("on_batch_end", Operation.TRAINING)
        # A stop that waited for the next gradients would cost one update too many.
        stops_late = self.config.step or self.hooks.job_code_has("on_before_update", "on_batch_end")
        self._syncs_after_batch = bool(stops_late) and self.local_steps is None
        self._epoch: Iterator[LocalBatch] | None = None
        self._first_iteration, self._resumed = self.state.iteration, self.state.started

    def train(self) -> Finished | Suspended:
        state, config = self.state, self.config
        if state.started:
            self._resume()
        else:
            self._start()
        self._restart_clock()
        while True:
            ending = state.ending(config)
            validate = self.validator is not None and state.validation_due(config)
            end_epoch = state.in_epoch and (state.epoch_spent or ending)
            if self._is_apart() and (ending or validate or self._round_is_over()):
                self._join()
                continue
            if ending and not (validate or end_epoch):
                return self._finish()
            if self.signals.suspending and not self._is_apart():
                return self._suspend()
            if validate:
                self._validate()
            elif end_epoch:
                self._end_epoch()
            elif self.triggers.due and not self._is_apart():
                self._checkpoint()
            elif state.in_epoch:
                self._update()
            else:
                self._start_epoch()

    def _start(self) -> None:
        if self.validator:
            self._sanity_check(self.validator)
        self.state.started = True
        self.hooks.call_hook("on_train_start", self._coming())
        self.modes.keep_for_all_epochs()

    def _resume(self) -> None:
        with generators.preserved(self._run.device):
            self.hooks.call(self.hooks.find("on_resume"))
        if self.code_edits:
            self.code_edits.look()

    def _validating(self) -> AbstractContextManager[None]:
        return self.code_edits.validating() if self.code_edits else nullcontext()

    def _sanity_check(self, validator: Validator) -> None:
        if JobCode.of(self.config).anywhere:
            with self.modules.untouched():
                validator.sanity_check()
        else:
            self.modes.start_validation()
            validator.sanity_check()
            self.modes.end_validation()

    def _start_epoch(self) -> None:
        if self.state.epoch_spent:
            self.state.next_epoch()
        self.state.in_epoch = True
        self.modes.start_epoch()
        self.hooks.call_hook("on_epoch_start", self._coming())

    def _update(self) -> None:
        run, state = self._run, self.state
        at = run.at = self._coming()
        started = perf_counter()
        if (local := self._next_batch()) is None:
            return
        data_seconds = perf_counter() - started

        run.batches = local.batches
        self.hooks.call(self._on_batch_start)
        self.optimizers.start_update(
            at.iteration, self.signals.scale_for(at) * state.listener_scale
        )
        self.step(local)
        if is_first := state.iteration == self._first_iteration:
            if self.code_edits:  # Only now, since the model may make some of them itself.
                self.code_edits.expect_back()
            self.checkpointer.prepare(self.optimizers.tensors())
        if self.local_steps:
            self.local_steps.updates_apart += 1
        else:
            self.replicas.sync_buffers()
            self.ema.after_updates(1)
        self.delivery.forget()
        state.iteration += 1
        state.rows += local.global_rows
        state.epoch_spent = local.last

        for series, rate in self.optimizers.rates_used().items():
            if at.rank == 0:
                run.log(series, rate)
        run.update_time = self._time_so_far(local, data_seconds)
        self.hooks.call(self._on_batch_end)
        run.batches, run.output = (), None
        if self._syncs_after_batch:
            self.signals.sync("the end of on_batch_end")
        run.update_time = self._time_so_far(local, data_seconds)
        self._restart_clock()
        self.triggers.after_update()
        self.report()
        if is_first:
            self.reporter.hurry()

    def _next_batch(self) -> LocalBatch | None:
        state = self.state
        if self._epoch is None:
            self._epoch = self.batches.of_epoch(state.epoch, state.rows)
        local = next(self._epoch, None)
        if local is None:
            if state.rows == 0:
                raise JobError(f"data.train: it has no rows in epoch {state.epoch}")
            state.epoch_spent = True  # A fork's data may be shorter than its parent's.
        return local

    def _is_apart(self) -> bool:
        """Whether the ranks' weights differ. Checkpoints and signals then wait for the join."""
        return self.local_steps is not None and self.local_steps.updates_apart > 0

    def _round_is_over(self) -> bool:
        counts = self.config.sync.every_iterations, self.config.checkpoints.keep_every
        return any(count and self.state.iteration % count == 0 for count in counts)

    def _join(self) -> None:
        assert self.local_steps is not None
        updates = self.local_steps.updates_apart
        self.signals.sync("a join")
        self.local_steps.join()
        self.replicas.sync_buffers()
        self.ema.after_updates(updates)
        self.losses.share(self.collectives)

    def _validate(self) -> None:
        state, validator = self.state, self.validator
        assert validator is not None
        at = self._run.place(self._last().iteration, validator.operation)
        # A validation that is given up for a suspend starts again after its start hook.
        with self._clock_stopped(), suppress(SuspendedMidwayError):
            self.modes.start_validation()
            if not state.in_validation:
                state.in_validation = True
                self.delivery.before_validation()
                self.hooks.call_hook("on_validation_start", at)
            self.replicas.check()
            # Weights that a listener has swapped in must not be stored as those that train.
            swapped = self.delivery.has_been_edited()
            with self.ema.applied():
                with self._validating():
                    scores = validator.score(at, may_suspend=not swapped)
                self.replicas.sync_buffers()
                self.delivery.keep_validated()
            state.metrics = scores.metrics
            state.in_validation, state.validated = False, state.iteration
            validator.log(scores)
            self.hooks.call_hook("on_validation_end", at)
            self.modes.end_validation()
            self.triggers.is_best |= self.best.improved(Operation.TRAINING_VALIDATION)

    def _end_epoch(self) -> None:
        self._epoch = None
        self.state.in_epoch = False
        if self._is_apart():
            self.collectives.check_in("the end of an epoch")
            self.losses.share(self.collectives)
        self.triggers.before_epoch_end()
        self.hooks.call_hook("on_epoch_end", self._last())
        if self.state.rows:
            self.triggers.is_best |= self.best.improved(Operation.TRAINING)

    def _checkpoint(self, *, even_if_diverged: bool = False) -> bool:
        with self._clock_stopped():
            self.replicas.check()
            if self.validator is None:  # A validation compares them too.
                self.tasks.check_ranks(self.collectives.gather)
            return self.checkpointer.take(self._last(), even_if_diverged=even_if_diverged)

    def _suspend(self) -> Suspended:
        # Before its first update a job has nothing to keep, and no update to name a checkpoint by.
        if self._resumed or self.state.iteration > self._first_iteration:
            self._checkpoint()
        return Suspended()

    def _finish(self) -> Finished:
        state = self.state
        if self.triggers.is_best and self.best.chooses_model and self._may_edit_at_end():
            self._checkpoint()  # Edited weights must not take the place of better ones.
        state.stop_reason = finished(state).reason
        self.hooks.call_hook("on_train_end", self._last())
        if self.validator and self.delivery.has_been_edited():
            self._score_edited_weights(self.validator)
        state.finished = True
        # Whoever turns the check off gets the model, whatever it holds.
        checks = [each.enabled for each in self.config.listeners if each.type == "divergence_check"]
        if not self._checkpoint(even_if_diverged=not all(checks)):
            self._run.fail(
                "training diverged: the last update left NaN or infinite weights. "
                + DIVERGENCE_REMEDY
            )
        self.report()
        return finished(state)

    def _may_edit_at_end(self) -> bool:
        return self.hooks.job_code_has("on_train_end") or self.delivery.has_been_edited()

    def _score_edited_weights(self, validator: Validator) -> None:
        """The job ends with weights that listeners have changed since the last validation."""
        self.delivery.forget()
        at = self._run.at
        self._run.muted = True
        with self.modules.untouched(), self.ema.applied(), self._validating():
            self.modules.model.eval()
            scores = validator.score(
                at.copy(operation=validator.operation), quiet=True, may_suspend=False
            )
        self.state.metrics = scores.metrics
        self.triggers.is_best |= self.best.improved_by_rescoring()
        self._run.at, self._run.muted = at, False

    def report(self) -> None:
        """Tell the service where the rank has got to."""
        total = self._run.total_iterations
        done = min(self.state.iteration / total, 1.0) if total else None
        self.reporter.progress = Progress(self._run.at, done, total)

    def _restart_clock(self) -> None:
        self._began, self._waited = perf_counter(), self.collectives.waiting.seconds

    def _time_so_far(self, local: LocalBatch, data_seconds: float) -> UpdateTime:
        """Since the last update ended, so that no listener's time goes uncounted."""
        sync_seconds = self.collectives.waiting.seconds - self._waited
        compute_seconds = perf_counter() - self._began - data_seconds - sync_seconds
        return UpdateTime(local.global_rows, data_seconds, max(compute_seconds, 0.0), sync_seconds)

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        began, waited = perf_counter(), self.collectives.waiting.seconds
        yield
        self._began += perf_counter() - began
        self._waited += self.collectives.waiting.seconds - waited

    def _coming(self) -> At:
        return self._run.place(self.state.iteration, Operation.TRAINING)

    def _last(self) -> At:
        return self._run.place(max(self.state.iteration - 1, 0), Operation.TRAINING)
