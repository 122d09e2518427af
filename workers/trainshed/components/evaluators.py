"""Evaluators: torchmetrics' metrics, whose states are merged here rather than by torchmetrics.

Its own sync aborts the process when a rank has had no rows.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainshed.components import targets
from trainshed.components.base import Evaluator
from trainshed.components.metrics import Metric, dim_zero_cat
from trainshed.components.outputs import describe, find_predictions, is_causal, predictions_of
from trainshed.components.scorers import Problem, Reading, Scorer, Task, build_scorer
from trainshed.data.base import Batch, DataInfo
from trainshed.usercode import call_factory
from trainshed_core.config import JobConfig
from trainshed_core.config.evaluators import PythonEvaluator
from trainshed_core.errors import JobError

_PROBLEM = "problem"


def build_evaluators(config: JobConfig, info: DataInfo, device: torch.device) -> list[Evaluator]:
    """Each is sized by the first output that it sees."""
    built: list[Evaluator] = []
    for index, each in enumerate(config.evaluators):
        field = f"evaluators.{index}"
        if isinstance(each, PythonEvaluator):
            scorer: Scorer = _PythonScorer(each, field)
        else:
            scorer = build_scorer(each, config.loss, field)
        built.append(MetricEvaluator(each.series, scorer, info, device))
    return built


def higher_is_better(config: JobConfig, series: str) -> bool:
    """The direction of the evaluator that logs `series`. Any other series is taken for a loss."""
    for index, each in enumerate(config.evaluators):
        if each.series in (series, series.rpartition("/")[0]):
            if isinstance(each, PythonEvaluator):
                return _PythonScorer(each, f"evaluators.{index}").higher_is_better
            return each.higher_is_better
    return False


class MetricEvaluator:
    def __init__(self, name: str, scorer: Scorer, info: DataInfo, device: torch.device) -> None:
        self.name = name
        self._scorer = scorer
        self._device = device
        self._scaling: Tensor | None = None
        if info.target_scaling:
            self._scaling = torch.tensor(info.target_scaling, dtype=torch.float64, device=device)
        self._running: tuple[Problem, Metric] | None = None

    def reset(self) -> None:
        self._running = None

    @torch.no_grad()
    def update(self, output: Any, batch: Batch) -> None:
        if self._scaling is not None:
            output = _in_own_units(predictions_of(output), self._scaling)
            batch = replace(batch, target=_in_own_units(batch.target, self._scaling))
        problem, arguments = self._scorer.read(output, batch)
        if self._running is None:
            self._running = problem, self._new_metric(problem).to(self._device)
        # A batch of masked labels leaves nothing, which some metrics cannot take.
        if not isinstance(arguments[0], Tensor) or arguments[0].numel():
            self._running[1].update(*arguments)

    def state(self) -> dict[str, Any]:
        if self._running is None or not self._running[1].update_called:
            return {}
        problem, metric = self._running
        state: dict[str, Any] = {_PROBLEM: torch.tensor(problem)}
        for key, owner, name in _slots(metric):
            value = getattr(owner, name)
            if isinstance(value, list) and value and owner._reductions[name] is dim_zero_cat:
                value = [dim_zero_cat(value)]
            state[key] = value.cpu() if isinstance(value, Tensor) else list(map(_on_cpu, value))
        return state

    @torch.no_grad()
    def compute(self, states: Sequence[dict[str, Any]]) -> dict[str, float]:
        states = [state for state in states if state]
        if not states:
            return {self.name: math.nan}
        task, size = states[0][_PROBLEM].tolist()
        metric = self._new_metric(Problem(Task(task), size))
        for key, owner, name in _slots(metric):
            setattr(owner, name, _merged([state[key] for state in states], owner._reductions[name]))
            owner._update_count = 1
        return dict(_series(self.name, self._scorer.value(metric)))

    def _new_metric(self, problem: Problem) -> Metric:
        metric = self._scorer.metric(problem)
        for part in metric.modules():
            if isinstance(part, Metric):
                part.distributed_available_fn = lambda: False
        return metric


class _PythonScorer(Scorer):
    def __init__(self, config: PythonEvaluator, field: str) -> None:
        metric = call_factory(config, field)
        if not isinstance(metric, Metric):
            raise JobError(
                f"{field}: {config.factory} returned a {type(metric).__name__}; it must return a "
                "torchmetrics Metric"
            )
        super().__init__(field)
        self.higher_is_better = bool(metric.higher_is_better)
        self._unused = metric

    def read(self, output: Any, batch: Batch) -> Reading:
        predictions = find_predictions(output)
        target = batch.target
        if is_causal(output):
            target = targets.labels_of(batch, self.field, True, targets.MASKED)
        given = output if predictions is None else targets.widened(predictions)
        return Problem(Task.NUMBERS, 0), (given, target)

    def metric(self, problem: Problem) -> Metric:
        return self._unused.clone()


def _in_own_units(values: Tensor, scaling: Tensor) -> Tensor:
    """Undo the data's standardisation. Each target may have several values, as quantiles do."""
    mean, deviation = scaling[0, :, None], scaling[1, :, None]
    if values.shape[1:].numel() % len(mean):
        return values  # The scorer will say that the shapes differ.
    by_target = values.reshape(len(values), len(mean), -1)
    return (by_target * deviation + mean).reshape(values.shape)


def _slots(metric: Metric) -> Iterator[tuple[str, Metric, str]]:
    """Each state of the metric and of those that it wraps: a unique key, its owner and its name."""
    for path, owner in metric.named_modules():
        if isinstance(owner, Metric):
            for name in owner.metric_state:
                yield f"{path}.{name}", owner, name


def _on_cpu(item: Any) -> Any:
    return item.cpu() if isinstance(item, Tensor) else item


def _merged(parts: list[Any], reduce: Callable[[Any], Any] | str | None) -> Any:
    """One state from every rank's, by the rule that the metric gave for it."""
    if isinstance(parts[0], list):
        joined = [item for part in parts for item in part]
        return reduce(joined) if callable(reduce) and reduce is not dim_zero_cat else joined
    if len(parts) == 1:
        return parts[0]
    if reduce is dim_zero_cat:
        return dim_zero_cat(parts)
    stacked = torch.stack(parts)
    return reduce(stacked) if callable(reduce) else stacked


def _series(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """One series for one number, and `name/key` or `name/index` for each of many."""
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _series(f"{name}/{key}", item)
    elif hasattr(value, "__float__"):
        yield name, float(value)
    else:
        raise JobError(f'evaluators: "{name}" computed {describe(value)}; it must give numbers')
