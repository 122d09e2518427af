"""Inference: one prediction for each row, in order."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from trainshed.components.outputs import predictions_of
from trainshed.data.base import Batch, Data
from trainshed.task.resolver import TaskResolver
from trainshed.training.collectives import Collectives
from trainshed.training.passes import SYNC_EVERY_BATCHES, Pass
from trainshed.training.run import RankRun
from trainshed_core.at import At
from trainshed_core.errors import JobError

_Part = tuple[list[torch.Tensor], list[int]]
"""One rank's outputs for a batch, and their `LocalBatch.places`."""


@torch.no_grad()
def predict(
    run: RankRun, batches: Pass, data: Data, tasks: TaskResolver, collectives: Collectives
) -> None:
    """Rank 0 writes the outputs in row order, and holds only a few batches of them at a time."""
    outputs = _in_row_order(batches, run.at, collectives)
    if run.rank == 0:
        if (first := next(outputs, None)) is None:
            raise JobError("data.predict: it has no rows")
        # Rank 0 has resolved it already, unless a stream gave it no rows.
        task = tasks.resolve(first, Batch((), {}, None, len(first)))
        data.predictions.write(chain([first], outputs), run.artifact_dir, task)
    for _ in outputs:
        pass


def _in_row_order(batches: Pass, at: At, collectives: Collectives) -> Iterator[torch.Tensor]:
    def gathered(own: list[_Part]) -> Iterator[torch.Tensor]:
        for parts in zip(*collectives.gather(own), strict=True):
            joined = torch.cat([output for outputs, _ in parts for output in outputs])
            places = [place for _, places in parts for place in places]
            yield joined[torch.tensor(places).argsort()] if places else joined

    done: list[_Part] = []
    local: list[torch.Tensor] = []
    for result in batches.results(at):
        if result is not None:
            local.append(_predictions(*result[:2]))
            continue
        done, local = [*done, (local, list(batches.places or ()))], []
        if len(done) == SYNC_EVERY_BATCHES:
            yield from gathered(done)
            done = []
    yield from gathered(done)


def _predictions(batch: Batch, output: Any) -> torch.Tensor:
    predictions = predictions_of(output, batch)
    if predictions.shape[:1] != (batch.rows,):
        raise JobError(
            f"model: its output for {batch.rows} rows has shape {list(predictions.shape)}; "
            "inference needs one prediction for each row, along the first axis"
        )
    if predictions.dtype in (torch.float16, torch.bfloat16):
        predictions = predictions.float()
    return predictions.to("cpu", copy=True)
