"""Builds a job's listeners from its config."""

import re
from difflib import get_close_matches
from inspect import getmembers
from typing import assert_never

from trainshed.listener import Listener
from trainshed.listeners.convergence import Convergence
from trainshed.listeners.divergence_check import DivergenceCheck
from trainshed.listeners.early_stopping import EarlyStopping
from trainshed.listeners.gradient_stats import GradientStats
from trainshed.listeners.loss_monitor import LossMonitor
from trainshed.listeners.memory import Memory
from trainshed.listeners.reduce_on_plateau import ReduceOnPlateau
from trainshed.listeners.time_limit import TimeLimit
from trainshed.listeners.timing import Timing
from trainshed.usercode import call_factory
from trainshed_core.config import JobConfig, listeners
from trainshed_core.config.base import Python
from trainshed_core.errors import JobError

_DEFAULTS = (
    listeners.LossMonitorConfig(),
    listeners.DivergenceCheckConfig(),
    listeners.TimingConfig(),
)
_HOOKS = [name for name in vars(Listener) if name.startswith("on_")]
_LIKE_A_HOOK = re.compile(r"on_((\w+_)?(start|begin|end|finish|update|step)s?|(before|after)_\w+)")


def build_listeners(config: JobConfig) -> list[Listener]:
    """The default listeners that the config does not list, then its own, in order.

    The loss monitor comes first wherever it is listed: a loss must be logged before anything
    fails the job over it or reads its series.
    """
    listed = {each.type for each in config.listeners}
    wanted: list[tuple[listeners.ListenerConfig, str]] = [
        *((each, "listeners") for each in _DEFAULTS if each.type not in listed),
        *((each, f"listeners.{index}") for index, each in enumerate(config.listeners)),
    ]
    wanted.sort(key=lambda pair: pair[0].type != "loss_monitor")
    return [_build(each, config, field) for each, field in wanted if _applies(each, config)]


def _applies(listener: listeners.ListenerConfig, config: JobConfig) -> bool:
    if isinstance(listener, listeners.DivergenceCheckConfig | listeners.TimingConfig):
        return listener.enabled
    # Evaluation and inference inherit their config from training, and have nothing to steer.
    return config.operation == "training" or not isinstance(listener, listeners.Watching)


def _build(listener: listeners.ListenerConfig, config: JobConfig, field: str) -> Listener:
    match listener:
        case listeners.LossMonitorConfig():
            return LossMonitor(listener)
        case listeners.DivergenceCheckConfig():
            return DivergenceCheck()
        case listeners.TimingConfig():
            return Timing()
        case listeners.EarlyStoppingConfig():
            return EarlyStopping(listener, config, field)
        case listeners.ConvergenceConfig():
            return Convergence(listener, field)
        case listeners.ReduceOnPlateauConfig():
            return ReduceOnPlateau(listener, config, field)
        case listeners.TimeLimitConfig():
            return TimeLimit(listener)
        case listeners.MemoryConfig():
            return Memory(listener)
        case listeners.GradientStatsConfig():
            return GradientStats(listener)
        case Python():
            built = call_factory(listener, field)
            if not isinstance(built, Listener):
                raise JobError(
                    f"{field}: {listener.factory} returned a {type(built).__name__}; it must "
                    "return an instance of a subclass of trainshed.Listener"
                )
            _check_hooks(built, field)
            return built
        case _:
            assert_never(listener)


def _check_hooks(listener: Listener, field: str) -> None:
    """A misspelt hook, or one of another library's, would silently never be called."""
    for name, _ in getmembers(type(listener), callable):
        misspelt = name.startswith("on_") and get_close_matches(name, _HOOKS, cutoff=0.85)
        if name not in _HOOKS and (misspelt or _LIKE_A_HOOK.fullmatch(name)):
            raise JobError(
                f'{field}: "{name}" is no hook, so the loop would never call it. The hooks '
                f"are {', '.join(_HOOKS)}. If it is a helper, begin its name with _"
            )
