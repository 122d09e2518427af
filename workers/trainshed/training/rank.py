"""What a rank has in every kind of job, and the passes over data that it makes of that."""

from collections.abc import Callable
from dataclasses import dataclass

from trainshed.components.evaluators import build_evaluators
from trainshed.data.base import Batch, BatchSource
from trainshed.training.collectives import Collectives
from trainshed.training.forward import Forward, Result
from trainshed.training.hooks import Hooks
from trainshed.training.modules import has_forward
from trainshed.training.passes import Pass
from trainshed.training.reporter import Reporter
from trainshed.training.setup import Job
from trainshed.training.signals import Signals
from trainshed.training.validation import Validator, through_step, validates_itself
from trainshed_core.at import Operation
from trainshed_core.errors import JobError


@dataclass(frozen=True, slots=True)
class Rank:
    job: Job
    hooks: Hooks
    signals: Signals
    collectives: Collectives
    reporter: Reporter

    def build_pass(
        self, source: BatchSource | None, forward: Callable[[Batch], Result], operation: Operation
    ) -> Pass:
        batches = self.job.batches(source, self.collectives)
        return Pass(self.hooks, forward, batches, operation, self.signals, self.reporter)

    def build_validator(self, forward: Forward) -> Validator | None:
        job, run = self.job, self.hooks.run
        if job.data.validation is None:
            return None
        training = job.config.operation == "training"
        operation = Operation.TRAINING_VALIDATION if training else Operation.EVALUATION
        own = job.step if validates_itself(job.step) else None
        if job.step and not own and not has_forward(run.model):
            raise JobError(
                "step: the job has validation data, and its model has no forward; give the step "
                "a validation_step(self, run, batch), or leave that data out"
            )
        score = through_step(own, run, forward) if own else forward
        return Validator(
            run,
            self.build_pass(job.data.validation, score, operation),
            build_evaluators(job.config, job.tasks, run.device),
            job.tasks,
            self.collectives,
            sums_terms=own is None,
        )
