"""The source of every job's loss events."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainshed.listener import Listener, Run
from trainshed_core.at import At

if TYPE_CHECKING:  # `import trainshed` reaches this module, and must stay quick.
    from trainshed_core.config.listeners import LossMonitorConfig


class LossMonitor(Listener):
    """Logs each rank's loss and its named terms on every update, and each epoch's weighted mean.

    With no config it prints nothing.
    """

    def __init__(self, config: LossMonitorConfig | None = None) -> None:
        self.print_every = config.print_every if config else 0

    def on_batch_end(self, run: Run, at: At) -> None:
        for name, (value, weight) in run.local_losses.items():
            run.log(name, value, weight)
        if self.print_every and at.rank == 0 and at.iteration % self.print_every == 0:
            print(f"epoch {at.epoch}, iteration {at.iteration}: loss {run.loss:.6g}")

    def on_validation_end(self, run: Run, at: At) -> None:
        if self.print_every and at.rank == 0:
            values = ", ".join(f"{name} {value:.6g}" for name, value in run.metrics.items())
            print(f"epoch {at.epoch}, iteration {at.iteration}: validation {values}")

    def on_epoch_end(self, run: Run, at: At) -> None:
        value, weight = run.epoch_loss
        if at.rank == 0 and float(weight) > 0:
            run.log("epoch_loss", value, weight)
