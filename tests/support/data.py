"""Loading a data config and reading its feeds, as the loop does."""

import torch

from trainshed.data.base import BatchingSpec
from trainshed.data.load import load_data
from trainshed_core.config import JobConfig

OWN_MODEL = {"type": "python", "factory": "torch.nn:Identity"}


def load(folder, data, fitted=None, **job):
    """`data`, with the cache in `folder`. Its files may be paths."""
    data = {key: str(value) if hasattr(value, "parts") else value for key, value in data.items()}
    config = JobConfig.model_validate({"model": {"type": "mlp"}, "epochs": 1, "data": data} | job)
    assert JobConfig.model_validate(config.model_dump(mode="json")) == config
    return load_data(config, fitted, folder / "cache")


def layout(batch_size=1000, *, micro=None, rank=0, ranks=1, shuffle=False, seed=0, device="cpu"):
    return BatchingSpec(batch_size, micro, rank, ranks, shuffle, seed, torch.device(device))


def whole(feed):
    """The inputs and the targets of a small feed, in file order."""
    (share,) = feed.local_batches(layout(), epoch=0)
    (batch,) = share.batches
    return batch.args[0], batch.target


def global_batches(feed, batch_size, ranks=1, epoch=0, skip_rows=0, **options):
    """Each global batch's inputs as a list, put together from all ranks' micro-batches."""
    every_rank = [
        list(
            feed.local_batches(
                layout(batch_size, rank=rank, ranks=ranks, **options), epoch, skip_rows
            )
        )
        for rank in range(ranks)
    ]
    batches = []
    for number, shares in enumerate(zip(*every_rank, strict=True), 1):
        rows = torch.cat([batch.args[0] for share in shares for batch in share.batches])
        assert {share.global_rows for share in shares} == {len(rows)}
        assert {share.last for share in shares} == {number == len(every_rank[0])}
        batches.append(rows.tolist())
    return batches
