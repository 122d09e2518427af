"""Builds the job's loss, and puts composite ones together."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainshed.components import criteria, targets
from trainshed.components.base import Loss, Scalar, Term
from trainshed.components.criteria import Criterion
from trainshed.components.globs import matching
from trainshed.components.outputs import describe, fields_of
from trainshed.components.returned import ModelLoss, PythonLoss
from trainshed.data.base import Batch
from trainshed.task import Task
from trainshed.task.resolver import TaskResolver
from trainshed_core.config import JobConfig, losses
from trainshed_core.config.base import Python
from trainshed_core.errors import JobError, did_you_mean

_DEFAULTS: dict[str, losses.SingleLoss] = {
    "model": losses.ModelLoss(type="model"),
    "cross_entropy": losses.CrossEntropy(type="cross_entropy"),
    "bce_with_logits": losses.BceWithLogits(type="bce_with_logits"),
    "mse": losses.Mse(type="mse"),
}


def build_loss(
    config: JobConfig, model: nn.Module, tasks: TaskResolver, device: torch.device
) -> Loss:
    if isinstance(config.loss, losses.Composite):
        return _Composite(config, config.loss, model, tasks, device)
    return _Single(config.loss, tasks, device)


def _criterion(config: losses.SingleLoss, field: str, device: torch.device) -> Criterion:
    match config:
        case losses.CrossEntropy():
            return criteria.CrossEntropy(config, field, device)
        case losses.BceWithLogits():
            return criteria.BceWithLogits(config, field, device)
        case losses.Mse():
            return criteria.Distance(field, functional.mse_loss)
        case losses.L1():
            return criteria.Distance(field, functional.l1_loss)
        case losses.Huber():
            return criteria.Distance(field, partial(functional.huber_loss, delta=config.delta))
        case losses.Hinge():
            return criteria.Hinge(config, field)
        case losses.Quantile():
            return criteria.Quantile(config, field, device)
        case losses.ModelLoss():
            return ModelLoss(field)
        case Python():
            return PythonLoss(config, field, device)
        case _:
            assert_never(config)


class _Single:
    """The configured loss, or else the one that the task calls for."""

    def __init__(
        self, config: losses.SingleLoss | None, tasks: TaskResolver, device: torch.device
    ) -> None:
        self._tasks, self._device = tasks, device
        self._criterion = _criterion(config, "loss", device) if config else None
        self.module = self._criterion.module if self._criterion else None
        if isinstance(self._criterion, PythonLoss):
            tasks.expect_loss(self._criterion.function)

    def terms(self, output: Any, batch: Batch) -> dict[str, Term]:
        task = self._tasks.resolve(output, batch)
        if self._criterion is None:
            self._criterion = self._default(task)
        return self._criterion.terms(output, batch, task)

    def weights_ahead(self, batch: Batch) -> list[Scalar] | None:
        return None

    def _default(self, task: Task) -> Criterion:
        if task.loss is None:
            raise JobError(
                "loss: the model returns a number that may be its loss, or else a part of one or "
                "the prediction for one row. Set `loss: {type: model}` if it is its loss, or name "
                "another loss"
            )
        return _criterion(_DEFAULTS[task.loss], "loss", self._device)


class _DataTerm:
    """A term of a composite loss that looks at its own part of the output and the target."""

    def __init__(
        self,
        config: losses.CompositeTerm,
        criterion: Criterion,
        field: str,
        tasks: TaskResolver,
        ignore_index: int | None,
    ) -> None:
        """`ignore_index` is the job's, which the term's own comes before."""
        self.config = config
        self._criterion, self._field, self._tasks = criterion, field, tasks
        own = getattr(config.loss, "ignore_index", targets.MASKED)
        self._ignore_index = (
            ignore_index if own == targets.MASKED and ignore_index is not None else own
        )
        if isinstance(criterion, PythonLoss):
            tasks.expect_loss(criterion.function, config)

    def weight(self, batch: Batch) -> Scalar:
        own = self._own(batch)
        return self._criterion.weight(own, self._task(None, own))

    def term(self, output: Any, batch: Batch) -> Term:
        if self.config.output is not None:
            output = _part(output, self.config.output, f"{self._field}.output")
        own = self._own(batch)
        first, *others = self._criterion.terms(output, own, self._task(output, own)).values()
        total = sum((other.total for other in others if other.coefficient), first.total)
        return Term(total, first.weight, self.config.weight)

    def _task(self, output: Any, batch: Batch) -> Task:
        task = self._tasks.resolve(output, batch, self.config)
        if task.ignore_index == self._ignore_index:
            return task
        return replace(task, ignore_index=self._ignore_index)

    def _own(self, batch: Batch) -> Batch:
        key = self.config.target
        if key is None:
            return batch
        source = batch.kwargs if key in batch.kwargs or batch.target is None else batch.target
        return replace(batch, target=_part(source, key, f"{self._field}.target"))


class _Penalty:
    def __init__(self, config: losses.Penalty, model: nn.Module, field: str) -> None:
        parameters = dict(model.named_parameters())
        if config.match is None:
            names = [name for name, p in parameters.items() if p.ndim > 1 and p.requires_grad]
        else:
            names = matching(config.match, list(parameters), f"{field}.match")
        if not names:
            raise JobError(f"{field}: no weight matrix is trained; name parameters with `match`")
        self._parameters = [parameters[name] for name in names]
        self._measure = torch.abs if config.type == "l1_penalty" else torch.square

    def value(self) -> Tensor:
        return torch.stack([self._measure(each).sum() for each in self._parameters]).sum()


class _Composite:
    """The terms that look at data come first. Penalties borrow the first one's denominator."""

    def __init__(
        self,
        job: JobConfig,
        config: losses.Composite,
        model: nn.Module,
        tasks: TaskResolver,
        device: torch.device,
    ) -> None:
        self._tasks = tasks
        self._data: list[_DataTerm] = []
        self._penalties: list[tuple[losses.CompositeTerm, _Penalty]] = []
        modules = nn.ModuleList()
        for index, term in enumerate(config.terms):
            field = f"loss.terms.{index}"
            if isinstance(term.loss, losses.Penalty):
                self._penalties.append((term, _Penalty(term.loss, model, f"{field}.loss")))
            else:
                criterion = _criterion(term.loss, f"{field}.loss", device)
                self._data.append(_DataTerm(term, criterion, field, tasks, job.task.ignore_index))
                if criterion.module is not None:
                    modules.append(criterion.module)
        self.module: nn.Module | None = modules if len(modules) else None

    def terms(self, output: Any, batch: Batch) -> dict[str, Term]:
        self._tasks.resolve(output, batch)  # From the whole output, before any term sees a part.
        terms = {each.config.name: each.term(output, batch) for each in self._data}
        if len(self._data) > 1:
            for each in self._data:
                _reweigh(terms[each.config.name], each.weight(batch))
        weight = next(iter(terms.values())).weight
        for config, penalty in self._penalties:
            terms[config.name] = Term(penalty.value() * weight, weight, config.weight)
        return terms

    def weights_ahead(self, batch: Batch) -> list[Scalar] | None:
        if len(self._data) == 1:
            return None
        weights = [each.weight(batch) for each in self._data]
        return weights + weights[:1] * len(self._penalties)


def _reweigh(term: Term, announced: Scalar) -> None:
    """Keep the term's mean, over the weight that the loop was told before the forward pass.

    The two differ where the job's code returns a `loss_weight`, which cannot be known ahead.
    """
    if isinstance(term.weight, Tensor):
        term.total = term.total * (announced / torch.where(term.weight > 0, term.weight, 1))
    elif term.weight and (isinstance(announced, Tensor) or announced != term.weight):
        term.total = term.total * (announced / term.weight)
    term.weight = announced


def _part(whole: Any, key: int | str, field: str) -> Any:
    fields: Mapping[Any, Any] = fields_of(whole)
    if key in fields:
        return fields[key]
    if isinstance(key, int) and isinstance(whole, tuple | list) and key < len(whole):
        return whole[key]
    near = did_you_mean(str(key), map(str, fields))
    raise JobError(f"{field}: there is no part {key!r} in {describe(whole)}{near}")
