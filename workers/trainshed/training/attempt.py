"""One rank's attempt, from its spec to its outcome."""

import os
from contextlib import suppress
from pathlib import Path

from trainshed.forks import exit_if_forked
from trainshed.script.runner import run_script
from trainshed.training.assembly import build_loop
from trainshed.training.checkpoints.restorer import CheckpointRestorer
from trainshed.training.checkpoints.writer import Writer
from trainshed.training.collectives import join
from trainshed.training.failure import failure
from trainshed.training.hooks import Hooks
from trainshed.training.inference import predict
from trainshed.training.kernels import tune_process
from trainshed.training.loop import finished
from trainshed.training.passes import SuspendedMidwayError
from trainshed.training.rank import Rank
from trainshed.training.reporter import Reporter
from trainshed.training.run import RankRun
from trainshed.training.setup import build_job
from trainshed.training.signals import Signals
from trainshed.usercode import add_code, with_folders
from trainshed_core.at import Operation
from trainshed_core.config import JobConfig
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
    """Sets the rank up, and then trains, evaluates or predicts."""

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
        collectives = join(spec, config)
        tune_process(config, collectives.device)
        Path(spec.artifact_dir).mkdir(parents=True, exist_ok=True)
        if config.code is not None:
            add_code(config.code, Path(spec.cache_dir))
        job = build_job(config, self._restorer, collectives, Path(spec.cache_dir))
        self._writer.record_inputs()

        operation, model = Operation(config.operation), job.modules.model
        training = operation is Operation.TRAINING
        listeners = [each for each in job.listeners if training or operation in each.operations]
        signals = Signals(self._reporter.link, collectives, state, spec.scale_changes)
        run = RankRun(spec, config, model, collectives, signals, self._reporter, state)
        self.hooks = Hooks(run, listeners, signals)
        rank = Rank(job, self.hooks, signals, collectives, self._reporter)
        outcome = self._train(rank) if training else self._apply(rank)
        collectives.finish()
        return outcome

    def _train(self, rank: Rank) -> Finished | Suspended:
        loop = build_loop(self._spec, rank, self._restorer, self._writer)
        self._restorer.set_generators(rank.collectives.device)
        loop.report()
        self._reporter.flush()
        return loop.train()

    def _apply(self, rank: Rank) -> Finished | Suspended:
        """Evaluate or predict. Neither keeps a checkpoint, so a suspended one starts again."""
        job, hooks = rank.job, rank.hooks
        run, at = hooks.run, hooks.run.at
        forward = job.forward(run.device)
        validator = rank.build_validator(forward) if job.loss else None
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
                rows = rank.build_pass(job.data.predict, forward, at.operation)
                predict(run, rows, job.data, job.tasks, rank.collectives)
        except SuspendedMidwayError:
            return Suspended()
        hooks.call_hook("on_train_end", at)
        self._reporter.progress = Progress(at, 1.0, None)
        return Finished(f"{at.operation} is complete")
