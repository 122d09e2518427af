"""Puts the training loop's parts together, in the order that they need each other."""

from functools import partial

from trainshed.components.optimizers import plan_optimizers
from trainshed.listeners.watcher import Watcher
from trainshed.training.checkpoints.best import Best
from trainshed.training.checkpoints.checkpointer import Checkpointer
from trainshed.training.checkpoints.delivery import Delivery
from trainshed.training.checkpoints.restorer import CheckpointRestorer
from trainshed.training.checkpoints.staging import Stager
from trainshed.training.checkpoints.stateful import Entries, Entry, InFork
from trainshed.training.checkpoints.triggers import Triggers
from trainshed.training.checkpoints.writer import Writer
from trainshed.training.code_edits import CodeEdits
from trainshed.training.ema import Ema
from trainshed.training.job_code import JobCode
from trainshed.training.loop import Loop
from trainshed.training.loss_record import LossRecord
from trainshed.training.modes import Modes
from trainshed.training.module_state import ModuleState
from trainshed.training.optimizers import Optimizers
from trainshed.training.rank import Rank
from trainshed.training.reducers.choose import Reducers
from trainshed.training.reducers.local_steps import LocalSteps
from trainshed.training.replicas import Replicas
from trainshed.training.setup import Job
from trainshed.training.steps import DefaultStep, OwnStep, StepParts
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec


def build_loop(spec: AttemptSpec, rank: Rank, restorer: CheckpointRestorer, writer: Writer) -> Loop:
    """With each part in the state that the attempt starts from. Every rank must call it."""
    job, state, run = rank.job, restorer.state, rank.hooks.run
    if job.data.validation is None:
        _do_without_validation(job)
    parts = _StatefulParts(spec, rank, restorer)
    entries = parts.entries()
    restorer.restore(entries)

    triggers = Triggers(job.config.checkpoints, state, rank.signals, writer, job.modules, run.rank)
    checkpointer = Checkpointer(
        spec,
        job.config,
        state=state,
        modules=job.modules,
        entries=entries,
        delivery=parts.delivery,
        triggers=triggers,
        stager=parts.stager,
        collectives=rank.collectives,
        reporter=rank.reporter,
        writer=writer,
    )
    return Loop(
        config=job.config,
        state=state,
        modules=job.modules,
        modes=parts.modes,
        code_edits=parts.code_edits,
        batches=parts.batches,
        step=parts.step,
        optimizers=parts.optimizers,
        local_steps=parts.local_steps,
        losses=parts.losses,
        ema=parts.ema,
        validator=rank.build_validator(parts.forward),
        tasks=job.tasks,
        best=Best(job.config, state, run.latest),
        delivery=parts.delivery,
        triggers=triggers,
        checkpointer=checkpointer,
        replicas=parts.replicas,
        hooks=rank.hooks,
        signals=rank.signals,
        collectives=rank.collectives,
        reporter=rank.reporter,
    )


class _StatefulParts:
    """The parts that a checkpoint restores, and those that they are made of."""

    def __init__(self, spec: AttemptSpec, rank: Rank, restorer: CheckpointRestorer) -> None:
        job, hooks, run, collectives = rank.job, rank.hooks, rank.hooks.run, rank.collectives
        config, modules, state = job.config, job.modules, restorer.state
        self._rank = rank
        code = self._job_code = JobCode.of(config)
        self.batches = job.batches(job.data.train, collectives, training=True)
        run.total_iterations = state.total_iterations(config, self.batches.rows, self.batches.spec)

        self.local_steps = None
        if config.sync.every_iterations > 1:
            self.local_steps = LocalSteps(
                config.sync, modules, collectives, may_change=code.in_loop
            )
        # Apart, each rank's step and optimizers are those of a job on one device.
        self._in_step = collectives.alone() if self.local_steps else collectives
        self.optimizers = self._build_optimizers()
        self.ema = Ema(modules, config.ema.decay if config.ema else None)
        run.optimizers = {name: each.optimizer for name, each in self.optimizers.by_name.items()}
        run.averaged_weights = self.ema.applied

        self.forward, self.losses = job.forward(run.device), LossRecord(state, run)
        parts = StepParts(
            hooks, self.forward, self.optimizers, self.batches, self.losses, self._in_step
        )
        self.step = OwnStep(job.step, parts) if job.step else DefaultStep(parts)
        self.modes = Modes(modules.model)
        self.code_edits = CodeEdits(modules, run.optimizers) if code.anywhere else None
        self.replicas = Replicas(modules, collectives, may_change=code.anywhere)
        self.stager = Stager(spec)
        self.delivery = Delivery(
            modules.model,
            self.ema,
            self.replicas,
            self.stager,
            job.data.fitted,
            may_be_edited=hooks.job_code_has(
                "on_validation_start", "on_validation_end", "on_epoch_end", "on_train_end"
            ),
            restored=restorer.delivered_weights,
        )

    def _build_optimizers(self) -> Optimizers:
        job, hooks = self._rank.job, self._rank.hooks
        config, modules = job.config, job.modules
        plans = plan_optimizers(config, modules.named_parameters(), hooks.run.total_iterations)
        reducers = Reducers(
            modules.model,
            self._in_step,
            job.sharded,
            self._job_code,
            reads_gradients=bool(hooks.find("on_before_update")),
            scales_loss=config.precision == "fp16",
        )
        signals = None if self.local_steps else self._rank.signals
        return Optimizers(plans, modules, reducers, job.precision, signals)

    def entries(self) -> Entries:
        rank = self._rank
        entries: Entries = {"modes": Entry(self.modes, per_rank=True)}
        if self.code_edits:
            module_state = ModuleState(
                rank.job.modules, rank.hooks.run.optimizers, rank.collectives.device
            )
            entries["module_state"] = Entry(module_state, per_rank=True, in_fork=InFork.SAME_RECIPE)
            entries["code_edits"] = Entry(self.code_edits, per_rank=True, for_new_ranks=False)
        if isinstance(self.step, OwnStep):
            entries["step"] = Entry(self.step, per_rank=True, in_fork=InFork.SAME_RECIPE)
        entries |= {
            "optimizers": Entry(
                self.optimizers,
                per_rank=self.local_steps is not None,
                in_fork=InFork.ALWAYS,
                load_in_fork=partial(self.optimizers.load_state_dict, fork=True),
            ),
            "ema": Entry(self.ema, per_rank=False, in_fork=InFork.ALWAYS),
            "delivery": Entry(self.delivery, per_rank=False),
            "data": Entry(self.batches, per_rank=True),
            "hooks": Entry(rank.hooks, per_rank=True),
            "series": Entry(rank.reporter, per_rank=True, for_new_ranks=False),
        }
        if self.local_steps:
            entries["local_steps"] = Entry(self.local_steps, per_rank=False, in_fork=InFork.ALWAYS)
        return entries


def _do_without_validation(job: Job) -> None:
    """Whether a data factory gives validation rows is not known at submission."""
    if job.config.checkpoints.best:
        raise JobError("checkpoints.best: it needs data.validation or data.validation_fraction")
    for listener in job.listeners:
        if isinstance(listener, Watcher):
            listener.do_without_validation()
