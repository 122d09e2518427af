"""Inference: one prediction for each row, in order."""

from collections.abc import Iterator
from typing import Any

import torch

from trainshed.components.outputs import predictions_of
from trainshed.data.base import Batch, Data
from trainshed.training.forward import Forward
from trainshed.training.passes import AGREE_EVERY_BATCHES, Pass, Result
from trainshed.training.run import RankRun
from trainshed_core.at import Operation
from trainshed_core.errors import JobError


@torch.no_grad()
def predict(run: RankRun, forward: Forward, data: Data) -> None:
    """Rank 0 writes the outputs in row order, and holds only a few batches of them at a time."""
    assert data.predict is not None
    results = Pass(run, forward, data.predict, Operation.INFERENCE).results(run.at)
    outputs = _in_row_order(run, results)
    if run.rank == 0:
        data.write_predictions(outputs, run.artifact_dir)
    for _ in outputs:
        pass


def _in_row_order(run: RankRun, results: Iterator[Result | None]) -> Iterator[torch.Tensor]:
    def gathered(shares: list[list[torch.Tensor]]) -> Iterator[torch.Tensor]:
        for parts in zip(*run.sync.group.gather(shares), strict=True):
            yield torch.cat([output for part in parts for output in part])

    done: list[list[torch.Tensor]] = []
    share: list[torch.Tensor] = []
    for result in results:
        if result is not None:
            share.append(_predictions(*result[:2]))
            continue
        done, share = [*done, share], []
        if len(done) == AGREE_EVERY_BATCHES:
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
