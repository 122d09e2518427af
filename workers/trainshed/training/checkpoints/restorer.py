"""What an attempt starts from: nothing, its own checkpoint, or another job's."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from trainshed import generators
from trainshed.training.checkpoints.files import Checkpoint, Weights
from trainshed.training.checkpoints.loading import load_weights, widen_like
from trainshed.training.checkpoints.stateful import Entries, InFork, recipe_of
from trainshed.training.precision import Precision
from trainshed.training.state import TrainState
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec

_SIZES = ("input_shape", "outputs")
"""What a model's first and last layers are sized by."""


class CheckpointRestorer:
    """A resume takes everything back. A fork takes the weights, the optimizers' state, the place in
    the data and the random state, and leaves the rest to its own config. Others take weights alone.
    """

    def __init__(self, spec: AttemptSpec, config: JobConfig) -> None:
        folder = spec.resume_from or spec.init_from
        self._checkpoint = Checkpoint(folder) if folder else None
        self._config, self._rank = config, spec.rank
        self.resumed = spec.resume_from is not None
        training = config.operation == "training"
        weights_only = config.init_from is not None and config.init_from.weights_only
        self._fine_tunes = training and weights_only and not self.resumed

        self._saved: dict[str, Any] | None = None
        """The checkpoint's state, if the job goes on from there."""
        self.state = TrainState()
        if self._checkpoint and training and not self._fine_tunes:
            self._saved = self._checkpoint.state
            saved = TrainState(**self._saved["shared"]["train_state"])
            self.state = saved if self.resumed else saved.forked()
            if not self.resumed and self.state.ending(config):
                raise JobError(
                    f"init_from: the checkpoint is {saved.iteration:,} iterations in, in epoch "
                    f"{saved.epoch}, where this job would already end. Raise `epochs` or "
                    "`iterations`, or set init_from.weights_only to count from 0"
                )
        self._iteration = self.state.iteration

    @property
    def fitted(self) -> dict[str, Any] | None:
        return self._checkpoint.fitted if self._checkpoint else None

    @property
    def has_trained(self) -> bool:
        """Whether this job has made an update, in any attempt."""
        return self.resumed or self.state.iteration > self._iteration

    @property
    def has_all_weights(self) -> bool:
        return self._checkpoint is not None and not self._fine_tunes

    def delivered_weights(self) -> Weights:
        """Those of the checkpoint's model file."""
        assert self._checkpoint is not None
        return self._checkpoint.weights()

    def widen_model(self, model: nn.Module, precision: Precision) -> None:
        """Give its weights the types that they were trained in. Call it before sharding."""
        if self.has_all_weights:
            widen_like(model, self._stored_weights, precision)

    def load_model(self, model: nn.Module, fitted: dict[str, Any]) -> set[str]:
        """Returns the names of the tensors that it has set. `fitted` is what this job's data gave.

        Of a sharded model, each rank reads its own rows.
        """
        if self._checkpoint is None:
            return set()
        before, partly, stored = self.fitted or {}, self._fine_tunes, self._stored_weights
        del self._stored_weights  # So that its files are unmapped at the end of this call.
        resized = partly and any(before.get(key) != fitted.get(key) for key in _SIZES)
        left = load_weights(model, stored, resumed=self.resumed, partly=partly, resized=resized)
        if left and self._rank == 0:
            print(f"init_from: these have no match there and start new: {', '.join(left)}")
        return model.state_dict().keys() - left

    @cached_property
    def _stored_weights(self) -> dict[str, Any]:
        assert self._checkpoint is not None
        weights = self._checkpoint.training_weights() if self._saved else self._checkpoint.weights()
        return weights.by_every_name()

    def load_loss(self, loss: nn.Module) -> None:
        """A job that starts from another takes the weights of its loss, if they fit its own."""
        if self._checkpoint is None or not self._checkpoint.has_state:
            return
        stored = self._checkpoint.state["shared"].get("loss")
        if stored is not None and self.resumed:
            load_weights(loss, stored, resumed=True)
        elif stored is not None and stored.keys() == loss.state_dict().keys():
            # Only parameters are learnt: buffers, such as class weights, come from the config.
            with suppress(JobError):
                learnt = {name: stored[name] for name, _ in loss.named_parameters()}
                load_weights(loss, loss.state_dict() | learnt)

    def restore(self, entries: Entries) -> None:
        """Give each object its state. Every rank must call it."""
        if self._saved is None:
            return
        own = self._checkpoint and self._checkpoint.rank_state(self._rank)
        first, same_recipe = (
            self._saved["ranks"][0],
            self._saved["recipe"] == recipe_of(self._config),
        )
        # An object may be each rank's own in one job and shared in its fork, or the reverse.
        states = self._saved["shared"] | first | (own or {})
        for name, entry in entries.items():
            if name not in states or (own is None and not entry.for_new_ranks):
                continue
            state = states[name] if entry.per_rank else first.get(name, states[name])
            if self.resumed:
                entry.stateful.load_state_dict(state)
            elif entry.in_fork is InFork.ALWAYS or (
                entry.in_fork is InFork.SAME_RECIPE and same_recipe
            ):
                (entry.load_in_fork or entry.stateful.load_state_dict)(state)

    def set_generators(self, device: torch.device) -> None:
        """Last of all in set-up. In a new job rank 0 goes on as a plain script would."""
        saved, seed, rank = self._saved, self._config.seed, self._rank
        own = saved and self._checkpoint and self._checkpoint.rank_state(rank)
        if saved and own and saved["seed"] == seed:
            generators.restore(generators.from_stored(own["generators"]), device)
        elif saved or rank > 0:
            generators.seed_rank(seed, rank, self._iteration, device)
        self._saved = self._checkpoint = None  # Unmaps the files.
