"""What job code imports. Importing it loads neither torch, Ray nor SQL."""

from trainshed.listener import Listener, Run
from trainshed.listeners.loss_monitor import LossMonitor
from trainshed.step import Step
from trainshed_core.at import At, Frame, Operation
from trainshed_core.errors import JobError

__all__ = ["At", "Frame", "JobError", "Listener", "LossMonitor", "Operation", "Run", "Step"]
