"""Sets a model's first weights."""

from collections.abc import Callable
from typing import Any, assert_never

import torch
from torch import nn
from torch.nn import init

from trainshed.components.globs import winners
from trainshed.usercode import call_factory
from trainshed_core.config import JobConfig, initializers
from trainshed_core.errors import JobError

Fill = Callable[[str, torch.Tensor], Any]
_NEED_A_MATRIX = (initializers.Xavier, initializers.Kaiming, initializers.Orthogonal)


@torch.no_grad()
def initialize(model: nn.Module, config: JobConfig) -> None:
    """Apply the config's `initializer`, in the model's order of parameters."""
    for name, fill in fills_of(model, config).items():
        fill(name, model.get_parameter(name))


def fills_of(model: nn.Module, config: JobConfig) -> dict[str, Fill]:
    """For each parameter that the config's `initializer` covers, what sets it."""
    if config.initializer is None:
        return {}
    if isinstance(config.initializer, list):
        rules = {f"initializer.{i}": rule for i, rule in enumerate(config.initializer)}
    else:
        rules = {"initializer": config.initializer}

    parameters = dict(model.named_parameters())
    patterns = [rule.match for rule in rules.values() if rule.match]
    won = winners(patterns, list(parameters), "initializer")
    fills: dict[str, Fill] = {}
    for field, rule in rules.items():
        names = [name for name in parameters if won.get(name) == rule.match]
        if _takes_only_matrices(rule):
            names = [name for name in names if parameters[name].ndim > 1]
        if rule.match and not names:
            raise JobError(
                f'{field}: `{rule.type}` needs a matrix, and "{rule.match}" has only vectors; '
                "use `zeros`, `constant` or `normal` for those"
            )
        fills |= dict.fromkeys(names, _fill_of(rule, field))

    return {name: fills[name] for name in parameters if name in fills}


def _takes_only_matrices(rule: initializers.Initializer) -> bool:
    if isinstance(rule, initializers.PythonInitializer):
        return False
    return rule.match is None or isinstance(rule, _NEED_A_MATRIX)


def _fill_of(rule: initializers.Initializer, field: str) -> Fill:
    if isinstance(rule, initializers.PythonInitializer):
        function: Fill = call_factory(rule, field)
        if not callable(function):
            raise JobError(
                f"{field}: {rule.factory} returned a {type(function).__name__}; it must return "
                "a function (name, tensor) -> None"
            )
        return function

    match rule:
        case initializers.Zeros():
            return lambda _, tensor: init.zeros_(tensor)
        case initializers.Ones():
            return lambda _, tensor: init.ones_(tensor)
        case initializers.Constant():
            return lambda _, tensor: init.constant_(tensor, rule.value)
        case initializers.Uniform():
            return lambda _, tensor: init.uniform_(tensor, rule.a, rule.b)
        case initializers.Normal():
            return lambda _, tensor: init.normal_(tensor, rule.mean, rule.std)
        case initializers.TruncatedNormal():
            return lambda _, tensor: init.trunc_normal_(tensor, rule.mean, rule.std, rule.a, rule.b)
        case initializers.Xavier():
            xavier = init.xavier_uniform_ if rule.distribution == "uniform" else init.xavier_normal_
            return lambda _, tensor: xavier(tensor, rule.gain)
        case initializers.Kaiming():
            he = init.kaiming_uniform_ if rule.distribution == "uniform" else init.kaiming_normal_
            return lambda _, tensor: he(tensor, rule.a, rule.mode, rule.nonlinearity)
        case initializers.Orthogonal():
            return lambda _, tensor: init.orthogonal_(tensor, rule.gain)
        case _:
            assert_never(rule)
