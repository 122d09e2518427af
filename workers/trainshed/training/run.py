"""The `Run` that listeners are given, and the calling of their hooks."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn, SupportsFloat

import torch
from torch import nn

from trainshed.data.base import Batch
from trainshed.listener import Listener, Run, UpdateTime, Weighted
from trainshed.training.control import Control
from trainshed.training.position import TrainState
from trainshed.training.reporter import Reporter
from trainshed.training.sums import ratio
from trainshed.training.sync.base import Sync
from trainshed_core.at import At, Frame, Operation
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec, Progress

Hook = Callable[[Run, At], None]

_MAX_REASON = 1000


def hooks(
    listeners: Sequence[Listener], name: str, operation: Operation | None = None
) -> list[Hook]:
    """The listeners' methods of that name which do something, for `operation` if it is given."""
    found = [
        getattr(listener, name)
        for listener in listeners
        if operation is None or operation in listener.operations
    ]
    return [
        hook for hook in found if getattr(hook, "__func__", None) is not getattr(Listener, name)
    ]


class RankRun:
    """`trainshed.Run` documents what listeners may use. The rest is the loop's."""

    def __init__(
        self,
        spec: AttemptSpec,
        config: JobConfig,
        model: nn.Module,
        listeners: Sequence[Listener],
        sync: Sync,
        reporter: Reporter,
        position: TrainState,
    ) -> None:
        self.job_id, self.attempt, self.config = spec.job_id, spec.attempt, config
        self.rank, self.world_size, self.device = spec.rank, spec.world_size, sync.group.device
        self.artifact_dir = Path(spec.artifact_dir)
        self.model: Any = model
        self.optimizer: Any = None
        self.total_iterations: int | None = None
        self.batches: Sequence[Batch] = ()
        self.output: Any = None
        self.local_losses: Mapping[str, Weighted] = {}
        self.settled_loss: tuple[At, float] | None = None
        self.update_time = UpdateTime(0, 0.0, 0.0, 0.0)

        self.listeners = listeners
        self.sync = sync
        self.reporter = reporter
        self.position = position
        self.control = Control(reporter.link, sync, position, spec.scale_changes)
        self._thread = threading.get_native_id()
        self.at = self.place(position.iteration, Operation(config.operation))
        """Where the loop is: the tag of what is logged or raised now."""

    def place(self, iteration: int, operation: Operation, frame: Frame | None = None) -> At:
        return At(self.position.epoch, iteration, self.rank, self._thread, frame, operation)

    def call(self, hooks: Sequence[Hook]) -> None:
        for hook in hooks:
            hook(self, self.at)

    def announce(self, name: str, at: At) -> None:
        """Call a hook that is not a batch's, and learn whether any rank was stopped in it."""
        self.at = at
        self.call(hooks(self.listeners, name))
        self.control.agree()

    def report(self, done: float | None = None) -> None:
        """Say that the rank has got to `at`. In training, `done` follows from the position."""
        total = self.total_iterations
        if total and self.config.operation == "training":
            done = min(self.position.iteration / total, 1.0)
        self.reporter.progress = Progress(self.at, done, total)

    @property
    def batch(self) -> Batch | None:
        return self.batches[-1] if self.batches else None

    @property
    def loss(self) -> float:
        return float(self.position.loss)

    @property
    def local_loss(self) -> float:
        return float(self.local_losses["loss"].value) if self.local_losses else math.nan

    @property
    def epoch_loss(self) -> Weighted:
        weight = self.position.epoch_weight
        return Weighted(ratio(self.position.epoch_total, weight), weight)

    @property
    def metrics(self) -> Mapping[str, float]:
        return MappingProxyType(self.position.metrics)

    def log(self, name: str, value: SupportsFloat, weight: SupportsFloat = 1.0) -> None:
        self.reporter.log(name, value, weight, self.at)

    def latest(self, name: str, operation: Operation) -> float | None:
        series = self.reporter.series.get((name, operation))
        mine = series.iteration if series else -1
        newest = max(self.sync.sum(self.sync.group.one_hot(mine)))
        if newest < 0:
            return None
        sums = series.sums() if series and mine == newest else (0.0, 0.0, 0.0, 0)
        weighted, weight, total, count = self.sync.sum(sums)
        return weighted / weight if weight and count > 1 else total / count

    def sum_over_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.sync.group.sum_tensor(torch.as_tensor(tensor))

    def scale_learning_rate(self, factor: float) -> None:
        if not 0 <= (factor := float(factor)) < math.inf:
            raise JobError(f"run.scale_learning_rate({factor}): the factor must be finite and >= 0")
        self.position.listener_scale *= factor

    def stop(self, reason: str = "stopped by a listener") -> None:
        self.control.ask_to_stop(str(reason)[:_MAX_REASON])

    def fail(self, message: str, at: At | None = None) -> NoReturn:
        self.at = at or self.at
        self.reporter.flush()
        # The first failure ends the gang, so no rank fails before all have sent their events.
        self.sync.sum([0.0])
        raise JobError(message)
