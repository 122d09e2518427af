"""When a checkpoint is taken, what goes into it, and how a rank takes its own part back."""

import dataclasses
import math
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainshed.listener import Weighted
from trainshed.training import randomness
from trainshed.training.checkpoints.best import Best
from trainshed.training.checkpoints.files import FORMAT, STATE_FILE, snapshot_weights
from trainshed.training.checkpoints.writer import Files, Writer
from trainshed.training.optimizing import OptimizerStep
from trainshed.training.packing import copied, pack
from trainshed.training.run import RankRun
from trainshed_core.at import Operation
from trainshed_core.protocol import MODEL_FILE, CheckpointPart

DEFAULT_SECONDS = 60.0
MAX_SHARE_OF_TIME = 0.02
"""Checkpoints that nobody asked for take no more than this share of the job's time."""


class Checkpointer:
    """Triggers that count go off on all ranks alike. Those that read a clock go off on rank 0,
    and reach the others as news.
    """

    def __init__(
        self,
        run: RankRun,
        optimizing: OptimizerStep,
        best: Best,
        writer: Writer,
        fitted: dict[str, Any],
        work_dir: Path,
    ) -> None:
        self._run, self._optimizing, self._writer = run, optimizing, writer
        self.best = best
        self._fitted, self._work_dir = fitted, work_dir
        config = self._config = run.config.checkpoints
        self._by_default = not (
            config.every_epochs or config.every_iterations or config.every_seconds
        )
        self._seconds = DEFAULT_SECONDS if self._by_default else config.every_seconds or math.inf
        self._counts = [count for count in (config.every_iterations, config.keep_every) if count]
        self._number = 0
        self._counted = self._is_best = False
        self._last_time = monotonic()
        self._snapshot_seconds = 0.0
        self._infinite_at_start = self._count_not_finite()

    @property
    def due(self) -> bool:
        return self._counted or self._is_best or self._run.control.checkpoint_asked

    def after_update(self) -> None:
        self._writer.check()
        iteration = self._run.position.iteration
        self._counted = any(iteration % count == 0 for count in self._counts)
        if monotonic() - self._last_time >= self._seconds and not self.due:
            self._ask()

    def after_validation(self) -> None:
        if self.best.operation is Operation.TRAINING_VALIDATION:
            self._is_best |= self.best.improved()

    def before_epoch_end(self) -> None:
        every = self._config.every_epochs
        if every and (self._run.position.epoch + 1) % every == 0:
            self._counted = True
        elif self._by_default:
            self._ask()

    def after_epoch_end(self) -> None:
        if self.best.operation is Operation.TRAINING and self._run.position.rows:
            self._is_best |= self.best.improved()

    def _ask(self) -> None:
        cost = self._snapshot_seconds + self._writer.seconds
        too_soon = cost > MAX_SHARE_OF_TIME * (monotonic() - self._last_time)
        if self._run.rank == 0 and not (self._by_default and (too_soon or self._writer.behind())):
            self._run.control.ask_for_checkpoint()

    def take(self, *, even_if_diverged: bool = False) -> bool:
        """Every rank must call it. Takes none and returns False if the weights have diverged."""
        run, position = self._run, self._run.position
        is_best, self._is_best = self._is_best, False
        self._counted = False
        run.control.checkpoint_taken()
        self._writer.wait()
        started = self._last_time = monotonic()
        sound = self._count_not_finite() <= self._infinite_at_start
        ranks = run.sync.group.gather({**_rank_state(run), "sound": sound})
        if not (even_if_diverged or all(rank["sound"] for rank in ranks)):
            return False
        files = self._snapshot(ranks)
        part = CheckpointPart(
            self._number,
            run.place(max(position.iteration - 1, 0), Operation.TRAINING),
            run.reporter.logged,
            str(self._work_dir / f"checkpoint-{self._number}-rank-{run.rank}"),
            files=[],
            best=is_best,
            metrics=dict(position.metrics) if position.validated == position.iteration else {},
        )
        self._writer.start(part, files, barrier=lambda: run.sync.group.sum([0]))
        self._number += 1
        self._snapshot_seconds = monotonic() - started
        return True

    def _snapshot(self, ranks: list[dict[str, Any]]) -> Files:
        run = self._run
        weights = snapshot_weights(run.model, run.sync, self._fitted)
        optimizer = self._optimizing.state_dict()
        if run.rank != 0:
            return {}
        state = {
            "format": FORMAT,
            "seed": run.config.seed,
            "position": dataclasses.asdict(run.position.stored()),
            "optimizer": optimizer,
            "extras": copied(weights.extras, "the model's state_dict()"),
            "ranks": ranks,
        }
        return {
            MODEL_FILE: (weights.tensors, weights.metadata),
            STATE_FILE: (pack(state, "the checkpoint", copy=False), None),
        }

    @torch.no_grad()
    def _count_not_finite(self) -> int:
        """Of this rank's trained parameters. Some models start with infinite ones, as masks."""
        parameters = self._run.sync.parameters.values()
        local = [p.to_local() if isinstance(p, DTensor) else p for p in parameters]
        sums = [p.sum(dtype=torch.promote_types(p.dtype, torch.float32)) for p in local]
        return int(sum(~total.isfinite() for total in sums))


def _rank_state(run: RankRun) -> dict[str, Any]:
    return {
        "random": randomness.get_state(run.device),
        "listeners": [
            copied(listener.state_dict(), f"{type(listener).__name__}.state_dict()")
            for listener in run.listeners
        ],
        "series": run.reporter.state_dict(),
        "local_losses": {name: tuple(map(float, x)) for name, x in run.local_losses.items()},
    }


def restore_rank(run: RankRun, ranks: list[dict[str, Any]]) -> None:
    """A rank that the checkpoint's gang did not have takes rank 0's listeners."""
    state = ranks[run.rank if run.rank < len(ranks) else 0]
    for listener, saved in zip(run.listeners, state["listeners"], strict=True):
        listener.load_state_dict(copied(saved, "a listener's state"))
    if run.rank < len(ranks):
        run.reporter.load_state_dict(state["series"])
        run.local_losses = {name: Weighted(*x) for name, x in state["local_losses"].items()}
