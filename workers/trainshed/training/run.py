"""The `Run` that job code is given."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn, SupportsFloat

import torch
from torch import nn

from trainshed.data.base import Batch
from trainshed.listener import Loss, UpdateTime, Weighted
from trainshed.training.collectives import FAILING, Collectives
from trainshed.training.reporter import Reporter
from trainshed.training.signals import Signals
from trainshed.training.state import TrainState
from trainshed.training.sums import ratio
from trainshed_core.at import At, Frame, Operation
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec

_MAX_REASON = 1000


class RankRun:
    """Implements `trainshed.Run`, which documents it. The loop sets the attributes as it goes."""

    def __init__(
        self,
        spec: AttemptSpec,
        config: JobConfig,
        model: nn.Module,
        collectives: Collectives,
        signals: Signals,
        reporter: Reporter,
        state: TrainState,
    ) -> None:
        self._collectives, self._signals = collectives, signals
        self._reporter, self._state = reporter, state
        self._thread = threading.get_native_id()
        self.job_id, self.attempt, self.config = spec.job_id, spec.attempt, config
        self.rank, self.world_size, self.device = spec.rank, spec.world_size, collectives.device
        self.artifact_dir = Path(spec.artifact_dir)
        self._model = model
        self.optimizers: Mapping[str, torch.optim.Optimizer] = {}
        self.total_iterations: int | None = None
        self.batches: Sequence[Batch] = ()
        self.output: Any = None
        self.local_losses: Mapping[str, Weighted] = {}
        self.settled_loss: tuple[At, float] | None = None
        self.update_time = UpdateTime(0, 0.0, 0.0, 0.0)

        self.at = self.place(state.iteration, Operation(config.operation))
        self.muted = False
        """Whether what is logged now is dropped, as it comes from rows that do not count."""
        self.on_optimize: Callable[[str, Loss, SupportsFloat | None, bool], float] | None = None
        self.averaged_weights: Callable[[], AbstractContextManager[None]] = nullcontext

    def place(self, iteration: int, operation: Operation, frame: Frame | None = None) -> At:
        return At(self._state.epoch, iteration, self.rank, self._thread, frame, operation)

    @property
    def model(self) -> nn.Module:
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        if model is not self._model:
            raise JobError(
                "run.model: the job would go on with the model that its factory made. Change that "
                "one in place, for example with run.model.load_state_dict"
            )

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        return next(iter(self.optimizers.values()), None)

    @property
    def batch(self) -> Batch | None:
        return self.batches[-1] if self.batches else None

    @property
    def loss(self) -> float:
        return float(self._state.loss)

    @property
    def local_loss(self) -> float:
        return float(self.local_losses["loss"].value) if "loss" in self.local_losses else math.nan

    @property
    def epoch_loss(self) -> Weighted:
        weight = self._state.epoch_weight
        return Weighted(ratio(self._state.epoch_total, weight), weight)

    @property
    def metrics(self) -> Mapping[str, float]:
        return MappingProxyType(self._state.metrics)

    def log(self, name: str, value: SupportsFloat, weight: SupportsFloat = 1.0) -> None:
        if not self.muted:
            self._reporter.log(name, value, weight, self.at)

    def log_image(self, name: str, image: Any, caption: str = "") -> None:
        if not self.muted:
            self._reporter.log_image(name, image, caption, self.at)

    def log_text(self, name: str, text: str) -> None:
        if not self.muted:
            self._reporter.log_text(name, text, self.at)

    def optimize(
        self,
        name: str,
        loss: Loss,
        weight: SupportsFloat | None = None,
        *,
        retain_graph: bool = False,
    ) -> Any:
        if self.on_optimize is None:
            raise JobError("run.optimize: only the train_step of the config's `step` may call it")
        return self.on_optimize(name, loss, weight, retain_graph)

    def latest(self, name: str, operation: Operation) -> float | None:
        self._collectives.check_in(f'run.latest("{name}")')
        series = self._reporter.series.get((name, operation))
        mine = series.iteration if series else -1
        newest = max(self._collectives.gather_number(mine))
        if newest < 0:
            return None
        sums = series.sums() if series and mine == newest else (0.0, 0.0, 0.0, 0)
        weighted, weight, total, count = self._collectives.sum(sums)
        return weighted / weight if weight and count > 1 else total / count

    def sum_over_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.as_tensor(tensor)
        self._collectives.check_in(f"run.sum_over_ranks of {tensor.dtype}{list(tensor.shape)}")
        return self._collectives.sum_tensor(tensor)

    def scale_learning_rate(self, factor: float) -> None:
        if not 0 <= (factor := float(factor)) < math.inf:
            raise JobError(f"run.scale_learning_rate({factor}): the factor must be finite and >= 0")
        self._collectives.check_in(f"run.scale_learning_rate({factor})")
        self._state.listener_scale *= factor

    def stop(self, reason: str = "stopped by a listener") -> None:
        self._signals.ask_to_stop(str(reason)[:_MAX_REASON])

    def fail(self, message: str, at: At | None = None) -> NoReturn:
        self.at = at or self.at
        self._reporter.flush()
        # The first failure ends the gang, so no rank fails before all have sent their events.
        self._collectives.check_in(FAILING)
        raise JobError(message)
