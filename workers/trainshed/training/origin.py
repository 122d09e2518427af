"""What an attempt starts from: nothing, its own checkpoint, or another job's."""

from typing import Any

from torch import nn

from trainshed.training import randomness
from trainshed.training.checkpoints.files import Checkpoint
from trainshed.training.checkpoints.taking import restore_rank
from trainshed.training.optimizing import OptimizerStep
from trainshed.training.position import TrainState
from trainshed.training.run import RankRun
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec

_SIZES = ("input_shape", "outputs")
"""What a model's first and last layers are sized by."""


class CheckpointRestorer:
    """A resume takes everything back. A fork takes the weights, the optimizer's state, the place in
    the data and the random state, and leaves the rest to its own config. Others take weights alone.
    """

    def __init__(self, spec: AttemptSpec, config: JobConfig) -> None:
        folder = spec.resume_from or spec.init_from
        self._checkpoint = Checkpoint(folder) if folder else None
        self.resumed = spec.resume_from is not None
        training = config.operation == "training"
        weights_only = config.init_from is not None and config.init_from.weights_only
        self._fine_tunes = training and weights_only and not self.resumed

        self._state: dict[str, Any] | None = None
        self.position = TrainState()
        if self._checkpoint and training and not self._fine_tunes:
            self._state = self._checkpoint.state
            saved = TrainState(**self._state["position"])
            self.position = saved if self.resumed else saved.forked()
            if not self.resumed and self.position.ending(config):
                raise JobError(
                    f"init_from: the checkpoint is {saved.iteration:,} iterations in, in epoch "
                    f"{saved.epoch}, where this job would already end. Raise `epochs` or "
                    "`iterations`, or set init_from.weights_only to count from 0"
                )
        self._iteration = self.position.iteration

    @property
    def fitted(self) -> dict[str, Any] | None:
        return self._checkpoint.fitted if self._checkpoint else None

    @property
    def has_trained(self) -> bool:
        """Whether this job has made an update, in any attempt."""
        return self.resumed or self.position.iteration > self._iteration

    def load_weights(self, model: nn.Module, fitted: dict[str, Any], rank: int) -> bool:
        """Returns whether that settled all of them. `fitted` is what this job's data gave."""
        if self._checkpoint is None:
            return False
        before, partly = self.fitted or {}, self._fine_tunes
        resized = partly and any(before.get(key) != fitted[key] for key in _SIZES)
        left = self._checkpoint.load_weights(model, partly=partly, resized=resized)
        if left and rank == 0:
            print(f"init_from: these have no match there and start new: {', '.join(left)}")
        return not left

    def restore(self, run: RankRun, optimizing: OptimizerStep) -> None:
        if self._state is not None:
            optimizing.load_state_dict(self._state["optimizer"], fork=not self.resumed)
            if self.resumed:
                restore_rank(run, self._state["ranks"])

    def set_generators(self, run: RankRun) -> None:
        """Last of all in set-up. In a new job rank 0 goes on as a plain script would."""
        state, seed = self._state, run.config.seed
        if state and run.rank < len(state["ranks"]) and state["seed"] == seed:
            randomness.set_state(state["ranks"][run.rank]["random"], run.device)
        elif state or run.rank > 0:
            randomness.seed_rank(seed, run.rank, self._iteration, run.device)
        self._state = self._checkpoint = None  # Unmaps the files.
