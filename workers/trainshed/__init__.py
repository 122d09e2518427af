"""What job code imports. Importing it loads neither torch, Ray nor SQL."""

import importlib
from types import ModuleType

from trainshed.listener import Listener, Run
from trainshed.listeners.loss_monitor import LossMonitor
from trainshed.loading import load
from trainshed.script.calls import (
    checkpoint,
    checkpoint_due,
    log,
    log_image,
    log_text,
    restored,
    set_total_iterations,
)
from trainshed.step import Step
from trainshed_core.at import At, Frame, Operation
from trainshed_core.errors import JobError

__all__ = [
    "At",
    "Frame",
    "JobError",
    "Listener",
    "LossMonitor",
    "Operation",
    "Run",
    "Step",
    "checkpoint",
    "checkpoint_due",
    "load",
    "log",
    "log_image",
    "log_text",
    "restored",
    "set_total_iterations",
]


def __getattr__(name: str) -> ModuleType:
    """The callbacks' modules load their frameworks, so they are imported only when named."""
    if name in ("lightning", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
