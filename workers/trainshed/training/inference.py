"""Inference: one prediction for each row, in order."""

from collections.abc import Iterator
from typing import Any

import torch

from trainshed.components.outputs import predictions_of
from trainshed.data.base import Batch, Data
from trainshed.training.collectives import Collectives
from trainshed.training.passes import SYNC_EVERY_BATCHES, Pass, Scored
from trainshed.training.run import RankRun
from trainshed_core.errors import JobError


@torch.no_grad()
def predict(run: RankRun, batches: Pass, data: Data, collectives: Collectives) -> None:
    """Rank 0 writes the outputs in row order, and holds only a few batches of them at a time."""
    outputs = _in_row_order(batches.results(run.at), collectives)
    if run.rank == 0:
        data.write_predictions(outputs, run.artifact_dir)
    for _ in outputs:
        pass


def _in_row_order(
    results: Iterator[Scored | None], collectives: Collectives
) -> Iterator[torch.Tensor]:
    def gathered(batches: list[list[torch.Tensor]]) -> Iterator[torch.Tensor]:
        for parts in zip(*collectives.gather(batches), strict=True):
            yield torch.cat([output for part in parts for output in part])

    done: list[list[torch.Tensor]] = []
    local: list[torch.Tensor] = []
    for result in results:
        if result is not None:
            local.append(_predictions(*result[:2]))
            continue
        done, local = [*done, local], []
        if len(done) == SYNC_EVERY_BATCHES:
            yield from gathered(done)
            done = []
    yield from gathered(done)


def _predictions(batch: Batch, output: Any) -> torch.Tensor:
    predictions = predictions_of(output)
    if predictions.shape[:1] != (batch.rows,):
        raise JobError(
            f"model: its output for {batch.rows} rows has shape {list(predictions.shape)}; "
            "inference needs one prediction for each row, along the first axis"
        )
    if predictions.dtype in (torch.float16, torch.bfloat16):
        predictions = predictions.float()
    return predictions.to("cpu", copy=True)
