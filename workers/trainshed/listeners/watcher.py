"""What the listeners that follow a metric share."""

from typing import Any, Literal

from trainshed.components.evaluators import higher_is_better
from trainshed.listener import Listener, Run
from trainshed_core.at import At, Operation
from trainshed_core.config import JobConfig
from trainshed_core.config.listeners import Improving, Watching
from trainshed_core.errors import JobError, did_you_mean


def mode_of(config: Improving, job: JobConfig, field: str) -> Literal["min", "max"]:
    return config.mode or ("max" if higher_is_better(job, config.metric, field) else "min")


class Watcher(Listener):
    """Hands each new value of a series to `observe`, the same on every rank."""

    remembered: tuple[str, ...] = ()
    """The attributes that a checkpoint keeps."""

    def __init__(self, config: Watching, field: str) -> None:
        self.operation = Operation(config.operation)
        # The last batch's loss is mostly noise, so the epoch's mean stands for it.
        noisy = self.operation is Operation.TRAINING and config.metric == "loss"
        self.metric = "epoch_loss" if noisy else config.metric
        self._field = field

    def observe(self, run: Run, at: At, value: float) -> None:
        raise NotImplementedError

    @property
    def unit(self) -> str:
        """What patience is counted in."""
        return "epochs" if self.operation is Operation.TRAINING else "validations"

    def on_validation_end(self, run: Run, at: At) -> None:
        if self.operation is Operation.TRAINING_VALIDATION:
            value = run.metrics.get(self.metric)
            self.observe(run, at, self._latest(run) if value is None else value)

    def on_epoch_end(self, run: Run, at: At) -> None:
        # With no weight, the epoch was stopped before its first update.
        if self.operation is Operation.TRAINING and float(run.epoch_loss.weight) > 0:
            self.observe(run, at, self._latest(run))

    def do_without_validation(self) -> None:
        """Refuse a job that has no validation data, if the series would come from there."""
        if self.operation is Operation.TRAINING_VALIDATION:
            raise JobError(
                f'{self._field}.metric: "{self.metric}" is never logged, as the job has no '
                "validation data; add some, or set `operation: training`"
            )

    def _latest(self, run: Run) -> float:
        series = self.metric
        value = run.latest(series, self.operation)
        if value is None:
            known = sorted(run.metrics) if self.unit == "validations" else ["epoch_loss"]
            raise JobError(
                f'{self._field}.metric: the job has not logged "{series}" in {self.operation}'
                f"{did_you_mean(series, known) or '.'} It has {', '.join(known)}. A listener of "
                "your own that logs the series must come earlier in `listeners`"
            )
        return value

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.remembered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
