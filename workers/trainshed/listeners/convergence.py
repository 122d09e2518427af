"""Ends a job whose metric has stopped changing."""

import math
import statistics

from trainshed.listener import Run
from trainshed.listeners.watcher import Watcher
from trainshed_core.at import At
from trainshed_core.config.listeners import ConvergenceConfig


class Convergence(Watcher):
    remembered = ("window",)

    def __init__(self, config: ConvergenceConfig, field: str) -> None:
        super().__init__(config, field)
        self._config = config
        self.window: list[float] = []
        """The newest value and the `patience` before it."""

    def observe(self, run: Run, at: At, value: float) -> None:
        config = self._config
        self.window = [*self.window[-config.patience :], value]
        if len(self.window) <= config.patience or not all(map(math.isfinite, self.window)):
            return
        change = abs(value - self.window[0])
        if change == 0 or change < config.tolerance * self._scale():
            run.stop(
                f"convergence: {self.metric} changed by {change:.3g} "
                f"in {config.patience} {self.unit}"
            )

    def _scale(self) -> float:
        if self._config.criterion == "absolute":
            return 1
        if self._config.criterion == "relative":
            return abs(self.window[0])
        return statistics.stdev(self.window)
