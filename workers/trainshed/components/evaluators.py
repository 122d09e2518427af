"""Builds the job's evaluators, and says which way each series is better."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainshed.components.base import Evaluator
from trainshed.components.metrics import PythonMetric
from trainshed.components.outputs import predictions_of
from trainshed.components.scorers import SCORERS, Scorer
from trainshed.data.base import Batch
from trainshed.task import Task
from trainshed.task.resolver import TaskResolver
from trainshed_core.config import JobConfig, losses
from trainshed_core.config.evaluators import PythonEvaluator
from trainshed_core.errors import JobError
from trainshed_core.results import mode_of


def build_evaluators(
    config: JobConfig, tasks: TaskResolver, device: torch.device
) -> list[Evaluator]:
    built: list[Evaluator] = []
    for index, each in enumerate(config.evaluators):
        field = f"evaluators.{index}"
        metric: PythonMetric | _BuiltInMetric
        if isinstance(each, PythonEvaluator):
            metric = PythonMetric(each, field, device)
        else:
            scorer = SCORERS[each.type](each, losses.main_loss(config.loss), field)
            metric = _BuiltInMetric(each.series, scorer)
        if metric.scores is not None:
            tasks.expect_classes(metric.scores)
        built.append(_TaskEvaluator(each.series, metric, tasks, device))
    return built


def higher_is_better(config: JobConfig, series: str, field: str = "checkpoints.best") -> bool:
    """Which way `series` is better, for the part of the config at `field` that has no `mode`."""
    if mode := mode_of(config.model_dump(mode="json"), series):
        return mode == "max"
    for index, each in enumerate(config.evaluators):
        if isinstance(each, PythonEvaluator) and each.series in (series, series.rpartition("/")[0]):
            metric = PythonMetric(each, f"evaluators.{index}", torch.device("cpu"))
            if metric.higher_is_better is not None:
                return metric.higher_is_better
    raise JobError(
        f'{field}.mode: nothing says whether a higher or a lower "{series}" is better; set `mode` '
        "to `max` or `min`"
    )


class _TaskEvaluator:
    """Feeds a metric with the job's task, and with numbers in the data's own units."""

    def __init__(
        self,
        name: str,
        metric: "PythonMetric | _BuiltInMetric",
        tasks: TaskResolver,
        device: torch.device,
    ) -> None:
        self.name = name
        self._metric, self._tasks = metric, tasks
        self._scaling: Tensor | None = None
        scaling = tasks.info.target_scaling
        if scaling and (any(scaling[0]) or set(scaling[1]) != {1}):
            self._scaling = torch.tensor(scaling, dtype=torch.float64, device=device)

    def reset(self) -> None:
        self._metric.reset()

    @torch.no_grad()
    def update(self, output: Any, batch: Batch) -> None:
        task = self._tasks.resolve(output, batch)
        if self._scaling is not None:
            output = _in_own_units(predictions_of(output, batch), self._scaling)
            batch = replace(batch, target=_in_own_units(batch.target, self._scaling))
        self._metric.update(output, batch, task)

    def state(self) -> dict[str, Any]:
        return self._metric.state()

    @torch.no_grad()
    def compute(self, states: Sequence[dict[str, Any]]) -> dict[str, float]:
        return self._metric.compute(states)


class _BuiltInMetric:
    def __init__(self, name: str, scorer: Scorer) -> None:
        self._name, self._scorer, self.scores = name, scorer, scorer.scores
        self._tallies: list[Tensor] = []

    def reset(self) -> None:
        self._tallies = []

    def update(self, output: Any, batch: Batch, task: Task) -> None:
        self._tallies.append(self._scorer.tally(predictions_of(output, batch), batch, task))
        if not self._scorer.keeps_rows:
            self._tallies = [self._joined(self._tallies)]

    def state(self) -> dict[str, Any]:
        return {"tally": self._joined(self._tallies).cpu()} if self._tallies else {}

    def compute(self, states: Sequence[dict[str, Any]]) -> dict[str, float]:
        tallies = [state["tally"] for state in states if state]
        return {
            self._name: float(self._scorer.value(self._joined(tallies))) if tallies else math.nan
        }

    def _joined(self, tallies: list[Tensor]) -> Tensor:
        if len({tally.shape[1:] for tally in tallies}) > 1:
            raise JobError(
                f"{self._scorer.field}: the model's outputs differ in width from batch to batch; "
                "if each of them is a yes or no of the same kind, set `task.kind: binary`"
            )
        return torch.cat(tallies) if self._scorer.keeps_rows else sum(tallies[1:], tallies[0])


def _in_own_units(values: Tensor, scaling: Tensor) -> Tensor:
    """Undo the data's standardisation. Each target may have several values, as quantiles do."""
    mean, deviation = scaling[0, :, None], scaling[1, :, None]
    if values.shape[1:].numel() % len(mean):
        return values  # The scorer will say that the shapes differ.
    by_target = values.reshape(len(values), len(mean), -1)
    return (by_target * deviation + mean).reshape(values.shape)
