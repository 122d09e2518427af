"""Loading a data config and reading its sources, as the loop does."""

import torch

from trainshed.data.base import BatchingSpec
from trainshed.data.load import load_data
from trainshed.task import Task
from trainshed_core.config import JobConfig

OWN_MODEL = {"type": "python", "factory": "torch.nn:Identity"}


def load(folder, data, fitted=None, **job):
    """`data`, with the cache in `folder`. Its files may be paths."""
    data = {key: str(value) if hasattr(value, "parts") else value for key, value in data.items()}
    config = JobConfig.model_validate({"model": {"type": "mlp"}, "epochs": 1, "data": data} | job)
    assert JobConfig.model_validate(config.model_dump(mode="json")) == config
    return load_data(config, fitted, folder / "cache")


def batching(
    batch_size=1000, *, micro=None, rank=0, ranks=1, shuffle=False, seed=0, device="cpu", **more
):
    return BatchingSpec(batch_size, micro, rank, ranks, shuffle, seed, torch.device(device), **more)


def write_predictions(data, outputs, folder):
    """As an inference job does whose model has an output for each class, or gives numbers."""
    classes = data.info.classes
    task = Task("multiclass", classes=classes) if classes else Task("regression", "numbers")
    data.predictions.write(outputs, folder, task)


def whole(source):
    """The inputs and the targets of a small source, in file order."""
    (local,) = source.local_batches(batching(), epoch=0)
    (batch,) = local.batches
    return batch.args[0], batch.target


def global_batches(source, batch_size, ranks=1, epoch=0, skip_rows=0, **options):
    """Each global batch's inputs as a list, put together from all ranks' micro-batches."""
    every_rank = [
        list(
            source.local_batches(
                batching(batch_size, rank=rank, ranks=ranks, **options), epoch, skip_rows
            )
        )
        for rank in range(ranks)
    ]
    batches = []
    for number, local_batches in enumerate(zip(*every_rank, strict=True), 1):
        rows = torch.cat([batch.args[0] for local in local_batches for batch in local.batches])
        assert {local.global_rows for local in local_batches} == {len(rows)}
        assert {local.last for local in local_batches} == {number == len(every_rank[0])}
        batches.append(rows.tolist())
    return batches
