"""Groups the parameters by their schedules, and makes the optimizer."""

from functools import partial
from typing import Any

import torch
from torch import nn

from trainshed.components.base import OptimizerPlan, ParameterGroup
from trainshed.components.trackers import Track, build_tracks
from trainshed.usercode import call_factory
from trainshed_core.config import JobConfig
from trainshed_core.config.optimizers import Adam, OptimizerConfig, PythonOptimizer, Sgd
from trainshed_core.config.trackers import TrackerConfig
from trainshed_core.errors import JobError
from trainshed_core.limits import MAX_SERIES_NAME

_OPTIMIZERS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
    "adadelta": torch.optim.Adadelta,
}
_FUSED_ON = {
    "sgd": ("cpu", "cuda"),
    "adam": ("cpu", "cuda"),
    "adamw": ("cpu", "cuda"),
    "adagrad": ("cpu",),
}
_NOT_FOR_TORCH = {"type", "learning_rate", "weight_decay", "clip_norm", "clip_value"}


def plan_optimizer(
    config: JobConfig, model: nn.Module, total_iterations: int | None
) -> OptimizerPlan:
    """The plan for the parameters that require gradients."""
    chosen = config.optimizer or Adam(type="adam")
    groups = _groups(chosen, model, total_iterations)
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    return OptimizerPlan(
        groups=groups,
        create=partial(_create, chosen, groups, sparse),
        elementwise=not isinstance(chosen, PythonOptimizer),
        clip_norm=chosen.clip_norm,
        clip_value=chosen.clip_value,
    )


def _groups(
    chosen: OptimizerConfig, model: nn.Module, length: int | None
) -> tuple[ParameterGroup, ...]:
    # Keys are checked against the frozen parameters too: one that names those is not misspelt.
    trained = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    if not any(trained.values()):
        raise JobError("model: it has no parameter that requires a gradient, so nothing to train")
    names = list(trained)

    def tracks(tracker: TrackerConfig | None, field: str) -> list[Track] | list[None]:
        return [None] if tracker is None else build_tracks(tracker, names, length, field)

    rates = tracks(chosen.learning_rate, "optimizer.learning_rate")
    decays = tracks(chosen.weight_decay, "optimizer.weight_decay")
    decay_of = {name: i for i, each in enumerate(decays) if each for name in each.names}

    groups = []
    for rate in rates:
        by_decay: dict[int, list[str]] = {}
        for name in rate.names if rate else names:
            if trained[name]:
                by_decay.setdefault(decay_of.get(name, 0), []).append(name)
        series = "/".join(("learning_rate", *(rate.patterns if rate else ())))
        for index, members in by_decay.items():
            decay = decays[index]
            groups.append(
                ParameterGroup(
                    names=tuple(members),
                    series=series[:MAX_SERIES_NAME],
                    learning_rate=rate.schedule if rate else None,
                    weight_decay=decay.schedule if decay else None,
                )
            )
    return tuple(groups)


def _create(
    chosen: OptimizerConfig,
    plan: tuple[ParameterGroup, ...],
    sparse: bool,
    groups: list[dict[str, Any]],
) -> torch.optim.Optimizer:
    groups = [_first_values(own) | group for own, group in zip(plan, groups, strict=True)]
    if isinstance(chosen, PythonOptimizer):
        return _from_factory(chosen, groups)

    parameters = [parameter for group in groups for parameter in group["params"]]
    arguments = chosen.model_dump(exclude=_NOT_FOR_TORCH)
    if not sparse and _can_fuse(chosen, parameters):
        arguments["fused"] = True
    optimizer: torch.optim.Optimizer = _OPTIMIZERS[chosen.type](groups, **arguments)
    if isinstance(chosen, Sgd) and chosen.momentum and "fused" in arguments:
        # The fused kernel fails where a parameter gets its first gradient later than the others.
        # Without dampening, a buffer of zeros gives the same first step as none.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _first_values(group: ParameterGroup) -> dict[str, float]:
    schedules = {"lr": group.learning_rate, "weight_decay": group.weight_decay}
    return {key: schedule(0) for key, schedule in schedules.items() if schedule}


def _can_fuse(chosen: OptimizerConfig, parameters: list[torch.Tensor]) -> bool:
    if isinstance(chosen, Sgd) and chosen.dampening:
        return False
    devices = _FUSED_ON.get(chosen.type, ())
    # Tensor subclasses, such as sharded ones, implement only Adam's fused kernels.
    any_class = chosen.type in ("adam", "adamw")
    return all(
        parameter.device.type in devices
        and parameter.is_floating_point()
        and (any_class or type(parameter) in (torch.Tensor, nn.Parameter))
        for parameter in parameters
    )


def _from_factory(chosen: PythonOptimizer, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    given = len(groups)
    optimizer = call_factory(chosen, "optimizer", groups)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise JobError(
            f"optimizer: {chosen.factory} returned a {type(optimizer).__name__}; it must return "
            "a torch.optim.Optimizer"
        )
    scheduled = chosen.learning_rate is not None or chosen.weight_decay is not None
    if scheduled and len(optimizer.param_groups) != given:
        raise JobError(
            f"optimizer: {chosen.factory} was given {given} parameter groups and made "
            f"{len(optimizer.param_groups)}; keep the groups as they are, or leave out "
            "`learning_rate` and `weight_decay`"
        )
    return optimizer
