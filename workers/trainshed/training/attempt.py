"""One rank's attempt, from its spec to its outcome."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from trainshed.components.evaluators import build_evaluators
from trainshed.components.optimizers import plan_optimizers
from trainshed.forks import exit_if_forked
from trainshed.listeners.watcher import Watcher
from trainshed.script.runner import run_script
from trainshed.training.checkpoints.best import Best
from trainshed.training.checkpoints.checkpointer import Checkpointer
from trainshed.training.checkpoints.delivery import Delivery
from trainshed.training.checkpoints.restorer import CheckpointRestorer
from trainshed.training.checkpoints.staging import Stager
from trainshed.training.checkpoints.stateful import Entries, Entry, InFork
from trainshed.training.checkpoints.triggers import Triggers
from trainshed.training.checkpoints.writer import Writer
from trainshed.training.collectives import Collectives, join
from trainshed.training.ema import Ema
from trainshed.training.failure import failure
from trainshed.training.forward import Forward
from trainshed.training.hooks import Hooks
from trainshed.training.inference import predict
from trainshed.training.job_code import JobCode
from trainshed.training.kernels import tune_process
from trainshed.training.loop import Loop, finished
from trainshed.training.loss_record import LossRecord
from trainshed.training.modes import Modes
from trainshed.training.module_state import ModuleState
from trainshed.training.modules import has_forward
from trainshed.training.optimizers import Optimizers
from trainshed.training.passes import Pass, SuspendedMidwayError
from trainshed.training.reducers.choose import Reducers
from trainshed.training.reducers.local_steps import LocalSteps
from trainshed.training.replicas import Replicas
from trainshed.training.reporter import Reporter
from trainshed.training.run import RankRun
from trainshed.training.setup import Job, build_job
from trainshed.training.signals import Signals
from trainshed.training.steps import DefaultStep, OwnStep, TrainStep
from trainshed.training.validation import Validator, through_step, validates_itself
from trainshed.usercode import add_code, with_folders
from trainshed_core.at import Operation
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec, Finished, Link, Outcome, Progress, Suspended


def run_attempt(spec: AttemptSpec, link: Link) -> None:
    """Run this rank's part of the job in this process. The last message sent is an `Outcome`."""
    if spec.config.get("script"):
        run_script(spec, link)
        return
    reporter = Reporter(link)
    writer = Writer(reporter, spec)
    pid = os.getpid()
    attempt: _Attempt | None = None
    try:
        attempt = _Attempt(spec, reporter, writer)
        outcome: Outcome = attempt.run_to_end()
        writer.finish()
        reporter.close()
    except BaseException as error:  # Job code may call sys.exit, too.
        exit_if_forked(pid, error)
        hooks = attempt.hooks if attempt else None
        has_worked = attempt is not None and attempt.has_worked()
        outcome = failure(error, hooks.run.at if hooks else None, has_worked=has_worked)
        if hooks:
            hooks.tell_of(error)
        for finish in (writer.wait, reporter.close):
            with suppress(Exception):  # The first fault is the one to report.
                finish()
    with suppress(OSError):  # With the link gone there is nobody left to tell.
        link.send(outcome)


class _Attempt:
    """Puts the loop's parts together, in the order that they need each other."""

    def __init__(self, spec: AttemptSpec, reporter: Reporter, writer: Writer) -> None:
        self._spec, self._reporter, self._writer = spec, reporter, writer
        self._config = JobConfig.model_validate(with_folders(spec.config, Path(spec.cache_dir)))
        self._restorer = CheckpointRestorer(spec, self._config)
        self._state = self._restorer.state
        self.hooks: Hooks | None = None

    def has_worked(self) -> bool:
        """Whether the job's config, code and data have been seen to work together."""
        if self._config.operation == "training":
            return self._restorer.has_trained
        frame = self.hooks.run.at.frame if self.hooks else None
        return frame is not None and frame.iteration > 0

    def run_to_end(self) -> Finished | Suspended:
        spec, config, state = self._spec, self._config, self._state
        if state.finished:
            return finished(state)
        collectives = self._collectives = join(spec, config)
        tune_process(config, collectives.device)
        Path(spec.artifact_dir).mkdir(parents=True, exist_ok=True)
        if config.code is not None:
            add_code(config.code, Path(spec.cache_dir))
        job = build_job(config, self._restorer, collectives, Path(spec.cache_dir))
        self._writer.record_inputs()

        operation, model = Operation(config.operation), job.modules.model
        training = operation is Operation.TRAINING
        listeners = [each for each in job.listeners if training or operation in each.operations]
        signals = self._signals = Signals(
            self._reporter.link, collectives, state, spec.scale_changes
        )
        run = RankRun(spec, config, model, collectives, signals, self._reporter, state)
        hooks = self.hooks = Hooks(run, listeners, signals)
        outcome = self._build_loop(job, hooks).train() if training else self._apply(job, hooks)
        collectives.finish()
        return outcome

    def _build_loop(self, job: Job, hooks: Hooks) -> Loop:
        config, state, run, modules = self._config, self._state, hooks.run, job.modules
        collectives, signals, job_code = self._collectives, self._signals, JobCode.of(job.config)
        if job.data.validation is None:
            _do_without_validation(job)
        batches = job.batches(job.data.train, collectives, training=True)
        run.total_iterations = state.total_iterations(config, batches.rows, batches.spec)
        trains_apart = config.sync.every_iterations > 1
        # Apart, each rank's step and optimizers are those of a job on one device.
        in_step = collectives.alone() if trains_apart else collectives
        optimizers = self._build_optimizers(job, hooks, in_step, None if trains_apart else signals)
        ema = Ema(modules, config.ema.decay if config.ema else None)
        run.optimizers = {name: each.optimizer for name, each in optimizers.by_name.items()}
        run.averaged_weights = ema.applied

        forward = job.forward(run.device)
        losses = LossRecord(state, run)
        parts = hooks, forward, optimizers, batches, losses, in_step
        step: TrainStep = OwnStep(job.step, *parts) if job.step else DefaultStep(*parts)
        modes = Modes(modules.model)
        replicas = Replicas(modules, collectives, may_change=job_code.anywhere)
        edits = hooks.job_code_has(
            "on_validation_start", "on_validation_end", "on_epoch_end", "on_train_end"
        )
        stager = Stager(self._spec)
        delivery = Delivery(
            modules.model,
            ema,
            replicas,
            stager,
            job.data.fitted,
            may_be_edited=edits,
            restored=self._restorer.delivered_weights,
        )

        entries: Entries = {"modes": Entry(modes, per_rank=True)}
        if job_code.anywhere:
            entries["module_state"] = Entry(
                ModuleState(modules, run.device), per_rank=True, in_fork=InFork.SAME_RECIPE
            )
        if isinstance(step, OwnStep):
            entries["step"] = Entry(step, per_rank=True, in_fork=InFork.SAME_RECIPE)
        entries |= {
            "optimizers": Entry(
                optimizers,
                per_rank=trains_apart,
                in_fork=InFork.ALWAYS,
                load_in_fork=partial(optimizers.load_state_dict, fork=True),
            ),
            "ema": Entry(ema, per_rank=False, in_fork=InFork.ALWAYS),
            "delivery": Entry(delivery, per_rank=False),
            "data": Entry(batches, per_rank=True),
            "hooks": Entry(hooks, per_rank=True),
            "series": Entry(self._reporter, per_rank=True, for_new_ranks=False),
        }
        local_steps = None
        if trains_apart:
            local_steps = LocalSteps(config.sync, modules, collectives, may_change=job_code.in_loop)
            entries["local_steps"] = Entry(local_steps, per_rank=False, in_fork=InFork.ALWAYS)
        self._restorer.restore(entries)

        triggers = Triggers(config.checkpoints, state, signals, self._writer, modules, run.rank)
        loop = Loop(
            config=config,
            state=state,
            modules=modules,
            modes=modes,
            batches=batches,
            step=step,
            optimizers=optimizers,
            local_steps=local_steps,
            losses=losses,
            ema=ema,
            validator=self._build_validator(job, hooks, forward),
            tasks=job.tasks,
            best=Best(config, state, run.latest),
            delivery=delivery,
            triggers=triggers,
            checkpointer=Checkpointer(
                self._spec,
                config,
                state=state,
                modules=modules,
                entries=entries,
                delivery=delivery,
                triggers=triggers,
                stager=stager,
                collectives=collectives,
                reporter=self._reporter,
                writer=self._writer,
            ),
            replicas=replicas,
            hooks=hooks,
            signals=signals,
            collectives=collectives,
            reporter=self._reporter,
        )
        self._restorer.set_generators(run.device)
        loop.report()
        self._reporter.flush()
        return loop

    def _build_optimizers(
        self, job: Job, hooks: Hooks, collectives: Collectives, signals: Signals | None
    ) -> Optimizers:
        config, modules = job.config, job.modules
        plans = plan_optimizers(config, modules.named_parameters(), hooks.run.total_iterations)
        reducers = Reducers(
            modules.model,
            collectives,
            job.sharded,
            JobCode.of(config),
            reads_gradients=bool(hooks.find("on_before_update")),
            scales_loss=config.precision == "fp16",
        )
        return Optimizers(plans, modules, reducers, job.precision, signals)

    def _build_validator(self, job: Job, hooks: Hooks, forward: Forward) -> Validator | None:
        if job.data.validation is None:
            return None
        config, run = job.config, hooks.run
        training = config.operation == "training"
        operation = Operation.TRAINING_VALIDATION if training else Operation.EVALUATION
        own = job.step if validates_itself(job.step) else None
        if job.step and not own and not has_forward(run.model):
            raise JobError(
                "step: the job has validation data, and its model has no forward; give the step "
                "a validation_step(self, run, batch), or leave that data out"
            )
        batches = job.batches(job.data.validation, self._collectives)
        score = through_step(own, run, forward) if own else forward
        return Validator(
            run,
            Pass(hooks, score, batches, operation, self._signals, self._reporter),
            build_evaluators(config, job.tasks, run.device),
            job.tasks,
            self._collectives,
            sums_terms=own is None,
        )

    def _apply(self, job: Job, hooks: Hooks) -> Finished | Suspended:
        """Evaluate or predict. Neither keeps a checkpoint, so a suspended one starts again."""
        run, at = hooks.run, hooks.run.at
        forward = job.forward(run.device)
        validator = self._build_validator(job, hooks, forward) if job.loss else None
        self._restorer.set_generators(run.device)
        self._reporter.progress = Progress(at, 0.0, None)
        self._reporter.flush()
        run.model.eval()
        hooks.call_hook("on_train_start", at)
        try:
            if validator:
                hooks.call_hook("on_validation_start", at)
                scores = validator.score(at)
                self._state.metrics = scores.metrics
                validator.log(scores)
                hooks.call_hook("on_validation_end", at)
            else:
                batches = job.batches(job.data.predict, self._collectives)
                rows = Pass(hooks, forward, batches, at.operation, self._signals, self._reporter)
                predict(run, rows, job.data, job.tasks, self._collectives)
        except SuspendedMidwayError:
            return Suspended()
        hooks.call_hook("on_train_end", at)
        self._reporter.progress = Progress(at, 1.0, None)
        return Finished(f"{at.operation} is complete")


def _do_without_validation(job: Job) -> None:
    """Whether a data factory gives validation rows is not known at submission."""
    if job.config.checkpoints.best:
        raise JobError("checkpoints.best: it needs data.validation or data.validation_fraction")
    for listener in job.listeners:
        if isinstance(listener, Watcher):
            listener.do_without_validation()
