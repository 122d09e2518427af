"""The whole job's loss in the last update and over the epoch."""

import math

import torch

from trainshed.listener import Weighted
from trainshed.training.collectives import Collectives
from trainshed.training.run import RankRun
from trainshed.training.state import TrainState
from trainshed.training.sums import to_scalar
from trainshed_core.at import At


class LossRecord:
    def __init__(self, state: TrainState, run: RankRun) -> None:
        self._state, self._run = state, run
        self._in_flight: tuple[At, torch.Tensor, torch.cuda.Event] | None = None
        self._shared = (float(state.epoch_total), float(state.epoch_weight))
        self._epoch = state.epoch

    def share(self, collectives: Collectives) -> None:
        """Where ranks train apart, each records its own losses. Make them the whole job's."""
        state = self._state
        total, weight = self._shared if state.epoch == self._epoch else (0.0, 0.0)
        own = float(state.epoch_total) - total, float(state.epoch_weight) - weight
        more, heavier, losses = collectives.sum([*own, float(state.loss)])
        self._shared, self._epoch = (total + more, weight + heavier), state.epoch
        state.epoch_total, state.epoch_weight = self._shared
        state.loss = losses / collectives.size

    def add(self, mean: Weighted | None) -> None:
        """Record the loss of the update at `run.at`. None: a step left its first optimizer out."""
        state, run = self._state, self._run
        if mean is None:
            if not isinstance(state.loss, torch.Tensor) and math.isnan(state.loss):
                state.loss = 0.0  # There has been no loss yet, which is not a divergence.
            return
        loss, weight = map(to_scalar, mean)  # type: ignore[arg-type]
        state.loss = loss
        state.epoch_total = state.epoch_total + loss * weight
        state.epoch_weight = state.epoch_weight + weight
        if not isinstance(loss, torch.Tensor):
            run.settled_loss = (run.at, loss)
            return
        # Waiting for the update before this one leaves the GPU's queue full.
        if self._in_flight:
            earlier, value, copied = self._in_flight
            copied.synchronize()
            run.settled_loss = (earlier, float(value))
        value, copied = loss.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        self._in_flight = (run.at, value, copied)
