"""Scales the learning rate when a metric stalls, by the rule of torch's `ReduceLROnPlateau`."""

import math

from trainshed.listener import Run
from trainshed.listeners.watcher import Watcher, mode_of
from trainshed_core.at import At
from trainshed_core.config import JobConfig
from trainshed_core.config.listeners import ReduceOnPlateauConfig


class ReduceOnPlateau(Watcher):
    """The loop keeps the scaled rate across restarts; `scale` only holds it above `min_scale`."""

    remembered = ("best", "stalled", "cooling", "scale")

    def __init__(self, config: ReduceOnPlateauConfig, job: JobConfig, field: str) -> None:
        super().__init__(config, field)
        self._config = config
        self.mode = mode_of(config, job, field)
        self.best = math.inf if self.mode == "min" else -math.inf
        self.stalled = 0
        self.cooling = 0
        self.scale = 1.0

    def observe(self, run: Run, at: At, value: float) -> None:
        config = self._config
        if self._improves(value):
            self.best, self.stalled = value, 0
        else:
            self.stalled += 1
        if self.cooling:
            self.cooling, self.stalled = self.cooling - 1, 0
        if self.stalled <= config.patience:
            return

        self.cooling, self.stalled = config.cooldown, 0
        scale = max(self.scale * config.factor, config.min_scale)
        if 0 < scale < self.scale:
            run.scale_learning_rate(scale / self.scale)
            self.scale = scale

    def _improves(self, value: float) -> bool:
        margin = self._config.threshold
        if self._config.threshold_mode == "rel" and math.isfinite(self.best):
            margin *= abs(self.best)
        return value < self.best - margin if self.mode == "min" else value > self.best + margin
