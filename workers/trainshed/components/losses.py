"""Builds the job's loss, and puts composite ones together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainshed.components import criteria, targets
from trainshed.components.base import Loss, Scalar, Term
from trainshed.components.criteria import Criterion
from trainshed.components.globs import matching
from trainshed.components.outputs import (
    describe,
    fields_of,
    find_losses,
    find_predictions,
    is_causal,
    predictions_of,
)
from trainshed.components.returned import ModelLoss, PythonLoss
from trainshed.data.base import Batch, DataInfo
from trainshed_core.config import JobConfig, losses
from trainshed_core.config.base import Python
from trainshed_core.errors import JobError, did_you_mean


def build_loss(config: JobConfig, model: nn.Module, info: DataInfo, device: torch.device) -> Loss:
    builder = _Builder(model, info, device)
    if config.loss is None:
        return _Default(builder)
    if isinstance(config.loss, losses.Composite):
        return _Composite(config.loss, builder)
    return builder.criterion(config.loss, "loss")


@dataclass(frozen=True, slots=True)
class _Builder:
    model: nn.Module
    info: DataInfo
    device: torch.device

    def criterion(self, config: losses.SingleLoss, field: str) -> Criterion:
        causal = any(map(is_causal, self.model.modules()))
        match config:
            case losses.CrossEntropy():
                # A composite's terms may each have classes of their own.
                classes = len(self.info.classes or ()) if field == "loss" else 0
                return criteria.CrossEntropy(config, field, classes, self.device, causal)
            case losses.BceWithLogits():
                return criteria.BceWithLogits(config, field, self.device)
            case losses.Mse():
                return criteria.Elementwise(field, partial(functional.mse_loss, reduction="sum"))
            case losses.L1():
                return criteria.Elementwise(field, partial(functional.l1_loss, reduction="sum"))
            case losses.Huber():
                huber = partial(functional.huber_loss, delta=config.delta, reduction="sum")
                return criteria.Elementwise(field, huber)
            case losses.Hinge():
                return criteria.Hinge(config, field)
            case losses.Quantile():
                return criteria.Quantile(config, field, self.device)
            case losses.ModelLoss():
                return ModelLoss(field, causal)
            case Python():
                return PythonLoss(config, field, self.device)
            case _:
                assert_never(config)


class _Default(Criterion):
    """Chooses the loss by the first output and target that it sees."""

    def __init__(self, builder: _Builder) -> None:
        super().__init__("loss")
        self._builder = builder
        self._chosen: Criterion | None = None

    def terms(self, output: Any, batch: Batch) -> dict[str, Term]:
        if self._chosen is None:
            self._chosen = self._builder.criterion(self._choose(output, batch), self.field)
        return self._chosen.terms(output, batch)

    def _choose(self, output: Any, batch: Batch) -> losses.SingleLoss:
        returned = find_losses(output)
        nothing_to_compare = batch.target is None or find_predictions(output) is None
        if "loss" in returned or (returned and nothing_to_compare):
            return losses.ModelLoss(type="model")
        target = targets.target_of(batch, self.field)
        has_classes = self._builder.info.classes is not None
        one_for_one = targets.fits(predictions_of(output), target)
        if one_for_one and has_classes and target.numel() == batch.rows:
            return losses.BceWithLogits(type="bce_with_logits")
        if has_classes or not (one_for_one or target.is_floating_point()):
            return losses.CrossEntropy(type="cross_entropy")
        return losses.Mse(type="mse")


class _DataTerm:
    """A term of a composite loss that looks at its own part of the output and the target."""

    def __init__(self, config: losses.CompositeTerm, criterion: Criterion, field: str) -> None:
        self.config = config
        self._criterion = criterion
        self._field = field

    def weight(self, batch: Batch) -> Scalar:
        return self._criterion.weight(self._own(batch))

    def term(self, output: Any, batch: Batch) -> Term:
        if self.config.output is not None:
            output = _part(output, self.config.output, f"{self._field}.output")
        first, *others = self._criterion.terms(output, self._own(batch)).values()
        total = sum((other.total for other in others if other.coefficient), first.total)
        return Term(total, first.weight, self.config.weight)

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

    def __init__(self, config: losses.Composite, builder: _Builder) -> None:
        self._data: list[_DataTerm] = []
        self._penalties: list[tuple[losses.CompositeTerm, _Penalty]] = []
        modules = nn.ModuleList()
        for index, term in enumerate(config.terms):
            field = f"loss.terms.{index}"
            if isinstance(term.loss, losses.Penalty):
                self._penalties.append((term, _Penalty(term.loss, builder.model, f"{field}.loss")))
            else:
                criterion = builder.criterion(term.loss, f"{field}.loss")
                self._data.append(_DataTerm(term, criterion, field))
                if criterion.module is not None:
                    modules.append(criterion.module)
        self.module: nn.Module | None = modules if len(modules) else None

    def terms(self, output: Any, batch: Batch) -> dict[str, Term]:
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
