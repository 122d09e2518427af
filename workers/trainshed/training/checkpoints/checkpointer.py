"""Takes checkpoints."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from msgspec import json
from torch.distributed.tensor import DTensor

from trainshed import generators
from trainshed.training.checkpoints.delivery import Delivery
from trainshed.training.checkpoints.files import RANK_STATE, STATE, TRAINING
from trainshed.training.checkpoints.formats import FORMAT
from trainshed.training.checkpoints.pretrained import describe_pretrained
from trainshed.training.checkpoints.staging import StagedFile, Stager
from trainshed.training.checkpoints.stateful import Entries, recipe_of
from trainshed.training.checkpoints.triggers import Triggers
from trainshed.training.checkpoints.writer import Files, Writer
from trainshed.training.collectives import Collectives
from trainshed.training.modules import JobModules
from trainshed.training.packing import pack
from trainshed.training.reporter import Reporter
from trainshed.training.state import TrainState
from trainshed.training.tensors import local_shard
from trainshed_core.at import At
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec, CheckpointPart
from trainshed_core.tensor_files import MODEL, PRETRAINED_FILE


class Checkpointer:
    """Copies the job's state while the ranks rest, and leaves the writing to a thread."""

    def __init__(
        self,
        spec: AttemptSpec,
        config: JobConfig,
        *,
        state: TrainState,
        modules: JobModules,
        entries: Entries,
        delivery: Delivery,
        triggers: Triggers,
        stager: Stager,
        collectives: Collectives,
        reporter: Reporter,
        writer: Writer,
    ) -> None:
        self._spec, self._config, self._state, self._modules = spec, config, state, modules
        self._entries, self._delivery, self._triggers = entries, delivery, triggers
        self._stager, self._collectives = stager, collectives
        self._reporter, self._writer = reporter, writer
        self._number = 0
        self._infinite_at_start = self._not_finite()

    def prepare(self, tensors: Iterable[torch.Tensor]) -> None:
        """Get memory ready for this rank's share of these, while training goes on."""
        is_first = self._collectives.rank == 0
        own = (local_shard(t.detach()) for t in tensors if is_first or isinstance(t, DTensor))
        self._stager.buffers.reserve(sum(t.numel() * t.itemsize for t in own))

    def take(self, at: At, *, even_if_diverged: bool = False) -> bool:
        """Every rank must call it. Takes none and returns False if the weights have diverged."""
        state, is_best = self._state, self._triggers.is_best
        self._writer.wait()
        is_interim = self._triggers.before_snapshot()
        ruined = not self._not_finite() <= self._infinite_at_start
        if self._collectives.check_in("a checkpoint", ruined) and not even_if_diverged:
            return False
        files = self._snapshot()
        self._stager.buffers.drop_unused()
        part = CheckpointPart(
            self._number,
            at,
            self._reporter.logged,
            str(Path(self._spec.work_dir, f"checkpoint-{self._number}-rank-{at.rank}")),
            files=[],
            media=self._reporter.media_logged,
            best=is_best,
            interim=is_interim,
            metrics=dict(state.metrics) if state.validated == state.iteration else {},
        )
        self._writer.start(part, files, barrier=lambda: self._collectives.check_in("a checkpoint"))
        self._number += 1
        self._triggers.after_snapshot()
        return True

    def _snapshot(self) -> Files:
        entries, rank = self._entries.items(), self._collectives.rank
        own = {name: e.stateful.state_dict() for name, e in entries if e.per_rank}
        own["generators"] = generators.to_stored(generators.capture(self._collectives.device))
        shared = {name: e.stateful.state_dict() for name, e in entries if not e.per_rank}
        delivered, training = self._delivery.snapshot()
        state: dict[str, Any] = {"shared": shared}
        files = delivered.tensors.files(MODEL)
        # Whether split files are equal, no rank knows alone. The service stores equal shards once.
        is_same = training.tensors.plain and training.tensors.plain is delivered.tensors.plain
        if training is not delivered and not is_same:
            files |= training.tensors.files(TRAINING)
        packed = pack(own, "the job's state", copy=False)
        if sharded := [name for name, tensor in packed.items() if isinstance(tensor, DTensor)]:
            raise JobError(f"{sharded[0]} is a DTensor, which cannot be stored; use its to_local()")
        if rank != 0:
            files |= self._stager.stage(packed, own=True).files(RANK_STATE.format(rank))
        else:
            shared["train_state"] = self._state.state_dict()
            if self._modules.loss is not None:
                shared["loss"] = self._modules.loss.state_dict()
            state |= {
                "format": FORMAT,
                "seed": self._config.seed,
                "recipe": recipe_of(self._config),
                "extras": delivered.extras,
                "training": training.extras,
                "ranks": [own],
            }
            if pretrained := describe_pretrained(self._modules.model):
                files[PRETRAINED_FILE] = StagedFile.of(json.encode(pretrained))
        return files | self._stager.stage(pack(state, "the checkpoint", copy=False)).files(STATE)

    @torch.no_grad()
    def _not_finite(self) -> set[str]:
        """The parameters with such values on this rank. Some models start with them, as masks."""
        sums = {
            name: local_shard(p).sum(dtype=torch.promote_types(p.dtype, torch.float32))
            for name, p in self._modules.named_parameters().items()
            if p.requires_grad or p.grad is not None
        }
        return {name for name, total in sums.items() if not total.isfinite()}
