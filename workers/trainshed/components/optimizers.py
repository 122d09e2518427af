"""Groups the parameters by their schedules, and makes the optimizer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from trainshed.components.base import OptimizerPlan, ParameterGroup
from trainshed.components.globs import matching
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
_NOT_FOR_TORCH = {"type", "learning_rate", "weight_decay", "clip_norm", "clip_value", "parameters"}

SOLE_OPTIMIZER = "optimizer"
"""The name of the optimizer of a job that has no `optimizers`."""


def plan_optimizers(
    config: JobConfig, parameters: Mapping[str, nn.Parameter], total_iterations: int | None
) -> dict[str, OptimizerPlan]:
    """The plan of each of the job's optimizers, by name."""
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise JobError("model: it has no parameter that requires a gradient, so nothing to train")
    if config.optimizers is None:
        chosen = config.optimizer or Adam(type="adam")
        plan = _plan(chosen, parameters, total_iterations, "optimizer", "learning_rate")
        return {SOLE_OPTIMIZER: plan}
    return {
        name: _plan(
            each, parameters, total_iterations, f"optimizers.{name}", f"learning_rate/{name}"
        )
        for name, each in config.optimizers.items()
    }


def _plan(
    chosen: OptimizerConfig,
    parameters: Mapping[str, nn.Parameter],
    length: int | None,
    field: str,
    series: str,
) -> OptimizerPlan:
    names = list(parameters)
    if chosen.parameters is not None:
        globs = chosen.parameters
        matched = {name for glob in globs for name in matching(glob, names, f"{field}.parameters")}
        names = [name for name in names if name in matched]
        if not any(parameters[name].requires_grad for name in names):
            raise JobError(f"{field}.parameters: all that they match is frozen; nothing to train")
    groups = _groups(chosen, names, length, field, series)
    group_of = {name: group for group in groups for name in group.names}
    return OptimizerPlan(
        field=field,
        names={name: group_of[name] for name in names},
        groups=groups,
        create=partial(_create, chosen, field),
        built_in=not isinstance(chosen, PythonOptimizer),
        clip_norm=chosen.clip_norm,
        clip_value=chosen.clip_value,
    )


def _groups(
    chosen: OptimizerConfig, names: list[str], length: int | None, field: str, series: str
) -> tuple[ParameterGroup, ...]:
    def tracks(tracker: TrackerConfig | None, key: str) -> list[Track] | list[None]:
        return [None] if tracker is None else build_tracks(tracker, names, length, f"{field}.{key}")

    rates = tracks(chosen.learning_rate, "learning_rate")
    decays = tracks(chosen.weight_decay, "weight_decay")
    decay_of = {name: i for i, each in enumerate(decays) if each for name in each.names}

    groups = []
    for rate in rates:
        by_decay: dict[int, list[str]] = {}
        for name in rate.names if rate else names:
            by_decay.setdefault(decay_of.get(name, 0), []).append(name)
        own_series = "/".join((series, *(rate.patterns if rate else ())))
        for index, members in by_decay.items():
            decay = decays[index]
            groups.append(
                ParameterGroup(
                    names=tuple(members),
                    series=own_series[:MAX_SERIES_NAME],
                    learning_rate=rate.schedule if rate else None,
                    weight_decay=decay.schedule if decay else None,
                )
            )
    return tuple(groups)


def _create(
    chosen: OptimizerConfig,
    field: str,
    tensors: list[dict[str, torch.Tensor]],
    planned: list[ParameterGroup],
    fuse: bool,
) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {**_first_values(plan), "params": list(own.values())}
        for plan, own in zip(planned, tensors, strict=True)
    ]
    if isinstance(chosen, PythonOptimizer):
        return _from_factory(chosen, field, groups)

    # The first group's values are also the defaults, which a group that is added later takes.
    arguments = chosen.model_dump(exclude=_NOT_FOR_TORCH) | _first_values(planned[0])
    if fuse and _can_fuse(chosen, [tensor for own in tensors for tensor in own.values()]):
        arguments["fused"] = True
    optimizer: torch.optim.Optimizer = _OPTIMIZERS[chosen.type](groups, **arguments)
    prepare_state(optimizer)
    return optimizer


def prepare_state(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD fails where a parameter gets its first gradient later than the others.

    Without dampening, a momentum of zeros gives the same first step as none.
    """
    if type(optimizer) is torch.optim.SGD and optimizer.defaults["fused"]:
        for group in optimizer.param_groups:
            if group["momentum"] and not group["dampening"]:
                for parameter in group["params"]:
                    if "momentum_buffer" not in optimizer.state[parameter]:
                        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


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


def _from_factory(
    chosen: PythonOptimizer, field: str, groups: list[dict[str, Any]]
) -> torch.optim.Optimizer:
    optimizer = call_factory(chosen, field, groups)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise JobError(
            f"{field}: {chosen.factory} returned a {type(optimizer).__name__}; it must return "
            "a torch.optim.Optimizer"
        )
    return optimizer
