"""Validation and evaluation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from trainshed import generators
from trainshed.components.base import Evaluator, Term
from trainshed.data.base import Batch
from trainshed.step import Step
from trainshed.task.resolver import TaskResolver
from trainshed.training.collectives import Collectives
from trainshed.training.forward import Forward, Result, explained
from trainshed.training.passes import Pass
from trainshed.training.run import RankRun
from trainshed.training.sums import LossSums, ratio
from trainshed_core.at import At
from trainshed_core.errors import JobError

_NO_ROWS = "data.validation: it has no rows; give some, or leave it out"


@dataclass(frozen=True, slots=True)
class Scores:
    metrics: dict[str, float]
    weights: dict[str, float]
    """The denominators of those that are means over rows or tokens."""


class Validator:
    """The whole job's loss and evaluators on the validation data. Every rank must call it."""

    def __init__(
        self,
        run: RankRun,
        batches: Pass,
        evaluators: Sequence[Evaluator],
        tasks: TaskResolver,
        collectives: Collectives,
        *,
        sums_terms: bool = True,
    ) -> None:
        """Without `sums_terms`, the terms are metrics of their own and no parts of a loss."""
        self._run, self._pass, self._evaluators = run, batches, evaluators
        self._collectives, self._sums_terms = collectives, sums_terms
        self._tasks, self._tasks_compared = tasks, False
        self.operation = batches.operation

    @torch.no_grad()
    def sanity_check(self) -> None:
        """Try one batch, so that a mismatch fails the job now rather than after its first epoch."""
        run, at = self._run, self._run.at
        run.model.eval()
        run.muted = True
        with generators.preserved(run.device):
            results = list(self._pass.results(at.copy(operation=self.operation), 1, quiet=True))
            for batch, output, _ in filter(None, results):
                for evaluator in self._evaluators:
                    with explained(f'evaluator "{evaluator.name}"', batch):
                        evaluator.update(output, batch)
        if not results:
            raise JobError(_NO_ROWS)
        run.at, run.muted = at, False

    @torch.no_grad()
    def score(self, at: At, *, quiet: bool = False, may_suspend: bool = True) -> Scores:
        """It leaves the random generators as they were. `quiet` calls no hook."""
        run, sums, rows = self._run, LossSums(), 0
        local_losses, limit = run.local_losses, run.config.validation.max_batches
        with generators.preserved(run.device):
            for evaluator in self._evaluators:
                evaluator.reset()
            results = self._pass.results(at, limit, quiet=quiet, may_suspend=may_suspend)
            for batch, output, terms in filter(None, results):
                rows += batch.rows
                sums.add(terms)
                for evaluator in self._evaluators:
                    evaluator.update(output, batch)
            run.local_losses = local_losses
            self._collectives.check_in("the end of a validation")
            return self._merge(sums, rows)

    def _merge(self, sums: LossSums, rows: int) -> Scores:
        if not self._tasks_compared:
            self._tasks.check_ranks(self._collectives.gather)
            self._tasks_compared = True
        sums.agree_on_names(self._collectives)
        *numbers, all_rows = self._collectives.sum([*map(float, sums.numbers()), rows])
        if not all_rows:
            raise JobError(_NO_ROWS)
        whole = sums.with_numbers(numbers)
        means: Mapping[str, Any]
        if self._sums_terms:
            means = whole.means()
        else:
            parts = zip(whole.coefficients, whole.totals, whole.weights, strict=True)
            means = {name: (ratio(total, weight), weight) for name, total, weight in parts}
        metrics = {name: float(value) for name, (value, _) in means.items()}
        if self._evaluators:
            ranks = self._collectives.gather([e.state() for e in self._evaluators], "evaluators")
            for evaluator, states in zip(self._evaluators, zip(*ranks, strict=True), strict=True):
                metrics |= evaluator.compute(states)
        return Scores(metrics, {name: float(weight) for name, (_, weight) in means.items()})

    def log(self, scores: Scores) -> None:
        if self._run.rank == 0:
            for name, value in scores.metrics.items():
                self._run.log(name, value, scores.weights.get(name, 1.0))


def validates_itself(step: Step | None) -> bool:
    return step is not None and type(step).validation_step is not Step.validation_step


def through_step(step: Step, run: RankRun, forward: Forward) -> Callable[[Batch], Result]:
    """What scores a batch by the step's `validation_step`."""

    def score(batch: Batch) -> Result:
        # Only evaluators need the task of what a step returns.
        watching = forward.tasks.watching() if run.config.evaluators else nullcontext()
        with forward.precision.autocast(), watching:
            output = step.validation_step(run, forward.in_memory_format(batch))
        if output is None:
            return None, {}
        named = output if isinstance(output, Mapping) else {"loss": output}
        weight = float(named.get("loss_weight", batch.rows))
        terms = {}
        for name, value in named.items():
            if name in ("logits", "loss_weight"):
                continue
            mean = torch.as_tensor(value) if isinstance(value, torch.Tensor | float | int) else None
            if mean is None or mean.numel() != 1:
                raise JobError(
                    f'step: "{name}" from validation_step is not one number; return means over '
                    "the batch, and the predictions for evaluators as `logits`"
                )
            terms[name] = Term(mean.double() * weight if weight else mean.new_zeros(()), weight)
        return output, terms

    return score
