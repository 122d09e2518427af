"""One rank's attempt, from its spec to its outcome."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from trainshed.components.evaluators import build_evaluators
from trainshed.components.initializers import initialize
from trainshed.components.losses import build_loss
from trainshed.components.models import build_model, freeze
from trainshed.components.optimizers import plan_optimizer
from trainshed.data.base import Data
from trainshed.data.load import load_data
from trainshed.forks import exit_if_forked
from trainshed.listener import Listener
from trainshed.listeners.build import build_listeners
from trainshed.listeners.watcher import Watcher
from trainshed.training.checkpoints.best import Best
from trainshed.training.checkpoints.taking import Checkpointer
from trainshed.training.checkpoints.writer import Writer
from trainshed.training.failure import failure
from trainshed.training.forward import DummyBatches, Forward, explained, first_batch, layout_for
from trainshed.training.group import Group, join
from trainshed.training.inference import predict
from trainshed.training.kernels import tune_process
from trainshed.training.loop import Loop, finished
from trainshed.training.optimizing import OptimizerStep
from trainshed.training.origin import CheckpointRestorer
from trainshed.training.passes import SuspendedMidwayError
from trainshed.training.randomness import seed_all
from trainshed.training.reporter import Reporter
from trainshed.training.run import RankRun
from trainshed.training.scoring import Validator
from trainshed.training.sync.base import Buffers, Sync
from trainshed.training.sync.choose import choose_sync, shards
from trainshed.training.update import Update
from trainshed.usercode import add_code, with_folders
from trainshed_core.at import Operation
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec, Finished, Link, Outcome, Suspended


def run_attempt(spec: AttemptSpec, link: Link) -> None:
    """Run this rank's part of the job in this process. The last message sent is an `Outcome`."""
    reporter = Reporter(link)
    writer = Writer(reporter, spec)
    pid = os.getpid()
    attempt: _Attempt | None = None
    try:
        attempt = _Attempt(spec, reporter, writer)
        outcome: Outcome = attempt.run_to_end()
        writer.wait()
        reporter.close()
    except BaseException as error:  # Job code may call sys.exit, too.
        exit_if_forked(pid, error)
        at = attempt.run.at if attempt and attempt.run else None
        outcome = failure(error, at, has_worked=attempt is not None and attempt.has_worked())
        for finish in (writer.wait, reporter.close):
            with suppress(Exception):  # The first fault is the one to report.
                finish()
    with suppress(OSError):  # With the link gone there is nobody left to tell.
        link.send(outcome)


class _Attempt:
    """Builds the job's parts in the order that they need each other."""

    def __init__(self, spec: AttemptSpec, reporter: Reporter, writer: Writer) -> None:
        self._spec, self._reporter, self._writer = spec, reporter, writer
        self._config = JobConfig.model_validate(with_folders(spec.config, Path(spec.cache_dir)))
        self._origin = CheckpointRestorer(spec, self._config)
        self.run: RankRun | None = None

    def has_worked(self) -> bool:
        """Whether the job's config, code and data have been seen to work together."""
        if self._config.operation == "training":
            return self._origin.has_trained
        return bool(self.run and self.run.at.frame and self.run.at.frame.iteration > 0)

    def run_to_end(self) -> Finished | Suspended:
        spec, config = self._spec, self._config
        if self._origin.position.finished:
            return finished(self._origin.position)
        group = join(spec, config.stall_timeout_seconds or math.inf)
        tune_process(config, group.device)
        Path(spec.artifact_dir).mkdir(parents=True, exist_ok=True)
        if config.code is not None:
            add_code(config.code, Path(spec.cache_dir))
        # Each factory draws what it would in a script that seeds the generators and then calls it.
        seed_all(config.seed, group.device)
        data = load_data(config, self._origin.fitted, Path(spec.cache_dir))
        self._writer.record_inputs()
        seed_all(config.seed, group.device)
        listeners = build_listeners(config)
        seed_all(config.seed, group.device)
        model = self._build_model(data, group)
        operate = self._train if config.operation == "training" else self._apply
        return operate(model, data, listeners, group)

    def _build_model(self, data: Data, group: Group) -> nn.Module:
        model = build_model(self._config, data.info)
        feed = data.train or data.validation or data.predict
        if feed and any(map(nn.parameter.is_lazy, model.parameters())):
            batch = first_batch(feed, layout_for(self._config, group, training=False))
            if batch is not None:
                with torch.no_grad(), explained("model", batch):
                    model.to(group.device).eval()(*batch.args, **batch.kwargs)
        initialize(model, self._config)
        loaded = self._origin.load_weights(model, data.fitted, group.rank)
        # A model that is to be sharded may not fit one device whole. Sharding moves it in parts.
        if not (self._config.operation == "training" and shards(self._config, group)):
            model.to(group.device)
        if not loaded:  # A factory may draw from a generator that is not seeded.
            group.broadcast([*model.parameters(), *Buffers(model)()])
        return model

    def _train(
        self, model: nn.Module, data: Data, listeners: list[Listener], group: Group
    ) -> Finished | Suspended:
        config, origin = self._config, self._origin
        assert data.train is not None
        if data.validation is None:
            _do_without_validation(config, listeners)
        enter_training_mode = freeze(model, config)
        total_iterations = origin.position.total_iterations(config, data.train.rows)
        plan = plan_optimizer(config, model, total_iterations)
        sync = choose_sync(model, group, config, plan, listeners)
        optimizing = OptimizerStep(plan, sync, config)
        run = self._new_run(model, listeners, sync)
        run.optimizer, run.total_iterations = optimizing.optimizer, total_iterations
        origin.restore(run, optimizing)

        forward = Forward(run, build_loss(config, model, data.info, group.device))
        layout = layout_for(config, group, training=True)
        update = Update(run, forward, optimizing, DummyBatches(sync, data.train, layout))
        evaluators = build_evaluators(config, data.info, group.device)
        scoring = Validator(run, forward, data.validation, evaluators) if data.validation else None
        best, folder = Best(run), Path(self._spec.work_dir)
        checkpoints = Checkpointer(run, optimizing, best, self._writer, data.fitted, folder)
        loop = Loop(run, data.train, layout, update, scoring, checkpoints, enter_training_mode)
        self._ready(run)
        return loop.train()

    def _apply(
        self, model: nn.Module, data: Data, listeners: list[Listener], group: Group
    ) -> Finished | Suspended:
        """Evaluate or predict. Neither keeps a checkpoint, so a suspended one starts again."""
        config, operation = self._config, Operation(self._config.operation)
        listeners = [listener for listener in listeners if operation in listener.operations]
        run = self._new_run(model, listeners, Sync(model, group))
        scoring = None
        if operation is Operation.EVALUATION:
            assert data.validation is not None
            forward = Forward(run, build_loss(config, model, data.info, group.device))
            evaluators = build_evaluators(config, data.info, group.device)
            scoring = Validator(run, forward, data.validation, evaluators)
        self._ready(run)
        at = run.at
        run.announce("on_train_start", at)
        try:
            if scoring:
                scoring.validate(at.iteration)
            else:
                predict(run, Forward(run, None), data)
        except SuspendedMidwayError:
            return Suspended()
        run.announce("on_train_end", at)
        run.report(1.0)
        return Finished(f"{operation} is complete")

    def _new_run(self, model: nn.Module, listeners: list[Listener], sync: Sync) -> RankRun:
        spec, position = self._spec, self._origin.position
        self.run = RankRun(spec, self._config, model, listeners, sync, self._reporter, position)
        return self.run

    def _ready(self, run: RankRun) -> None:
        self._origin.set_generators(run)
        run.report(None if self._config.operation == "training" else 0.0)
        self._reporter.flush()


def _do_without_validation(config: JobConfig, listeners: list[Listener]) -> None:
    """Whether a data factory gives validation rows is not known at submission."""
    if config.checkpoints.best:
        raise JobError("checkpoints.best: it needs data.validation or data.validation_fraction")
    for listener in listeners:
        if isinstance(listener, Watcher):
            listener.do_without_validation()
