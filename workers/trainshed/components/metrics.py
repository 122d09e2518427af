"""A `python` evaluator: a torchmetrics `Metric`, fed by the task and merged over the ranks here.

Torchmetrics' own sync aborts the process when a rank has had no rows. Only its public names are
used. It is imported when a job has such an evaluator, since that may load `transformers` too.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainshed.components import targets
from trainshed.components.outputs import describe, find_predictions, predictions_of, with_row_axis
from trainshed.components.readings import SKIPPED, class_rows, of_positive_class
from trainshed.data.base import Batch
from trainshed.task import OF_CLASSES, Task
from trainshed.usercode import call_factory
from trainshed_core.config.evaluators import PythonEvaluator
from trainshed_core.errors import JobError

if TYPE_CHECKING:
    from torchmetrics import Metric

_SAME_FOR_EITHER_CLASS = {
    *("BinaryAccuracy", "BinaryAUROC", "BinaryCohenKappa"),
    *("BinaryHammingDistance", "BinaryMatthewsCorrCoef"),
}


class PythonMetric:
    def __init__(self, config: PythonEvaluator, field: str, device: torch.device) -> None:
        from torchmetrics import Metric

        metric = call_factory(config, field)
        if not isinstance(metric, Metric):
            raise JobError(
                f"{field}: {config.factory} returned a {type(metric).__name__}; it must return a "
                "torchmetrics Metric"
            )
        self._name, self._field, self._unused = config.series, field, metric
        self._device = device
        self._running: Metric | None = None
        self.higher_is_better = metric.higher_is_better
        self._reader = _reader_of(metric)
        updater = type(self._reader).update
        self._family = updater.__module__.split(".")[1] if _is_stock(self._reader) else None
        kinds = (kind for kind in OF_CLASSES if updater.__qualname__.lower().startswith(kind))
        self.scores = next(kinds, None) if self._family == "classification" else None
        """The kind of task, if this is one of torchmetrics' own metrics for classes."""

    def reset(self) -> None:
        self._running = None

    def update(self, output: Any, batch: Batch, task: Task) -> None:
        predictions, target = self._arguments(output, batch, task)
        # A batch of masked labels leaves nothing, which some metrics cannot take.
        if isinstance(predictions, Tensor) and not predictions.numel():
            return
        if self._running is None:
            self._running = self._new().to(self._device)
        self._running.update(predictions, target)

    def state(self) -> dict[str, Any]:
        if self._running is None:
            return {}
        return {
            f"{path}.{name}": value.cpu() if isinstance(value, Tensor) else [*map(_on_cpu, value)]
            for path, part in _parts(self._running)
            for name, value in part.metric_state.items()
        }

    def compute(self, states: Sequence[dict[str, Any]]) -> dict[str, float]:
        if not (states := [state for state in states if state]):
            return {self._name: math.nan}
        metric = self._new().cpu()
        for path, part in _parts(metric):
            _merge(part, {n: [state[f"{path}.{n}"] for state in states] for n in part.metric_state})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*was called before the ``update`` method")
            return dict(_series(self._name, metric.compute()))

    def _new(self) -> "Metric":
        metric = self._unused.clone()
        for _, part in _parts(metric):
            part.distributed_available_fn = lambda: False
        return metric

    def _arguments(self, output: Any, batch: Batch, task: Task) -> tuple[Any, Any]:
        if self.scores is not None:
            return self._of_classes(targets.widened(predictions_of(output, batch)), batch, task)
        predictions, target = find_predictions(output), batch.target
        if isinstance(target, Tensor):
            target = task.output_targets(task.labels(batch, self._field))
        if predictions is None:
            return output, target
        predictions = targets.widened(predictions)
        if self._family == "regression" and isinstance(target, Tensor):
            predictions = with_row_axis(predictions, batch)
            target = targets.shaped_like(predictions, target, self._field)
            if predictions.shape[1:] == (1,):
                return predictions[:, 0], target[:, 0]
        return predictions, target

    def _of_classes(self, predictions: Tensor, batch: Batch, task: Task) -> tuple[Tensor, Tensor]:
        """Probabilities, or torchmetrics would guess for each batch whether it has logits."""
        field, reader = self._field, self._reader
        name = type(reader).__name__
        by_row = "ExactMatch" in name or getattr(reader, "multidim_average", "") == "samplewise"
        if self.scores == "multiclass":
            if task.kind == "binary":
                chances, truth = of_positive_class(
                    predictions, batch, task.with_any_positive(), field
                )
                chances, truth = chances[truth != SKIPPED], truth[truth != SKIPPED]
                pairs = torch.stack([1 - chances, chances], dim=1)
                return (pairs, truth) if task.output_class else (pairs.flip(1), 1 - truth)
            if by_row and predictions.ndim > 2:
                scores, labels = predictions.movedim(task.axis(field), 1), task.labels(batch, field)
            else:
                scores, labels = class_rows(predictions, batch, task, field)
            if task.outputs == "numbers":
                return scores.softmax(1), labels
            return task.probabilities(scores, field), labels
        if name in _SAME_FOR_EITHER_CLASS and getattr(reader, "threshold", 0.5) == 0.5:
            task = task.with_any_positive()
        chances, truth = of_positive_class(predictions, batch, task, field)
        ignore_index = getattr(reader, "ignore_index", None)
        if self.scores == "binary" and not by_row:
            return chances[truth != SKIPPED], truth[truth != SKIPPED]
        if ignore_index is not None:
            truth = torch.where(truth == SKIPPED, ignore_index, truth)
        if not by_row:
            return chances, truth
        if self.scores == "binary":
            return chances.reshape(batch.rows, -1), truth.reshape(batch.rows, -1)
        shape = batch.rows, -1, chances.shape[1]
        return chances.reshape(shape).mT, truth.reshape(shape).mT


def _parts(metric: "Metric") -> Iterator[tuple[str, "Metric"]]:
    """The metric and those that it wraps, each with its path."""
    from torchmetrics import Metric

    return ((path, part) for path, part in metric.named_modules() if isinstance(part, Metric))


def _is_stock(metric: "Metric") -> bool:
    return type(metric).update.__module__.startswith("torchmetrics.")


def _reader_of(metric: "Metric") -> "Metric":
    """The metric whose `update` reads the arguments, inside torchmetrics' own wrappers."""
    inner = [part for path, part in _parts(metric) if path]
    return _reader_of(inner[0]) if inner and _is_stock(metric) else metric


def _merge(metric: "Metric", states: dict[str, list[Any]]) -> None:
    """Give a new metric the state of all ranks, by the rules that it gave to `add_state`."""
    joined: dict[str, Any] = {}
    gathered = {}
    for name, parts in states.items():
        default = getattr(metric, name)
        if isinstance(default, list):
            joined[name] = [item for part in parts for item in part]
        elif len(parts) == 1:
            joined[name] = parts[0]
        elif default.numel() == 0:  # It grows with each batch.
            joined[name] = torch.cat(parts)
        else:
            gathered[id(default)] = parts
    if gathered:
        # `sync` reduces what this function "gathers" for each of the metric's tensors.
        metric.sync(lambda t, group: gathered.get(id(t), [t]), distributed_available=lambda: True)
        joined = metric.metric_state | joined
        metric.unsync()
    for name, value in joined.items():
        setattr(metric, name, value)


def _on_cpu(item: Any) -> Any:
    return item.cpu() if isinstance(item, Tensor) else item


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
