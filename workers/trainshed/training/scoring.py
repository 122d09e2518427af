"""Validation and evaluation."""

from collections.abc import Sequence

import torch

from trainshed.components.base import Evaluator
from trainshed.data.base import BatchSource
from trainshed.training import randomness
from trainshed.training.forward import Forward, explained
from trainshed.training.passes import Pass
from trainshed.training.run import RankRun
from trainshed.training.sums import LossSums
from trainshed_core.at import At, Operation
from trainshed_core.errors import JobError

_NO_ROWS = "data.validation: it has no rows; give some, or leave it out"


class Validator:
    """The whole job's loss and evaluators on the validation data."""

    def __init__(
        self, run: RankRun, forward: Forward, feed: BatchSource, evaluators: Sequence[Evaluator]
    ) -> None:
        self._run = run
        self._evaluators = evaluators
        training = run.config.operation == "training"
        self._operation = Operation.TRAINING_VALIDATION if training else Operation.EVALUATION
        self._pass = Pass(run, forward, feed, self._operation)

    @torch.no_grad()
    def rehearse(self) -> None:
        """Try one batch, so that a mismatch fails the job now rather than after its first epoch."""
        run, at = self._run, self._run.at
        shares = 0
        with randomness.preserved(run.device):
            for result in self._pass.results(at.copy(operation=self._operation), 1, quiet=True):
                if result is None:
                    shares += 1
                    continue
                batch, output, _ = result
                for evaluator in self._evaluators:
                    with explained(f'evaluator "{evaluator.name}"', batch):
                        evaluator.update(output, batch)
        if not shares:
            raise JobError(_NO_ROWS)
        run.at = at

    def validate(self, iteration: int) -> None:
        """Where it raises `SuspendedMidwayError`, all is as it was after the start hook."""
        run, position = self._run, self._run.position
        at = run.place(iteration, self._operation)
        run.model.eval()
        if not position.in_validation:
            position.in_validation = True
            run.announce("on_validation_start", at)
        local_losses = run.local_losses
        with randomness.preserved(run.device):
            position.metrics, weight = self._score(at)
        run.local_losses = local_losses
        position.in_validation, position.validated = False, position.iteration
        if run.rank == 0:
            for name, value in position.metrics.items():
                run.log(name, value, weight.get(name, 1.0))
        run.announce("on_validation_end", at)

    @torch.no_grad()
    def _score(self, at: At) -> tuple[dict[str, float], dict[str, float]]:
        """The metrics, and the weights of those that are losses."""
        run, sums = self._run, LossSums.zero({})
        for evaluator in self._evaluators:
            evaluator.reset()
        results = self._pass.results(at, run.config.validation.max_batches)
        for batch, output, terms in filter(None, results):
            sums.add(terms)
            for evaluator in self._evaluators:
                evaluator.update(output, batch)

        sums.agree_on_names(run.sync.group)
        if not sums.coefficients:
            raise JobError(_NO_ROWS)
        losses = sums.with_numbers(run.sync.sum([float(n) for n in sums.numbers()])).means()
        metrics = {name: float(loss.value) for name, loss in losses.items()}
        if self._evaluators:
            ranks = run.sync.group.gather([e.state() for e in self._evaluators], "evaluators")
            for evaluator, states in zip(self._evaluators, zip(*ranks, strict=True), strict=True):
                metrics |= evaluator.compute(states)
        return metrics, {name: float(loss.weight) for name, loss in losses.items()}
