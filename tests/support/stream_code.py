"""Streams that know their rank, and a listener that records the rows that each update had."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from trainshed import Listener, Operation


def python(name, **args):
    return {"type": "python", "factory": f"{__name__}:{name}", "args": args}


def row(number):
    return torch.tensor([number / 64, number % 3.0]), torch.tensor([number % 5.0])


def line():
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[64.0, 0]]), "bias": torch.zeros(1)})
    return model


class ByRank(IterableDataset):
    """Takes every nth row, or with `ends`, one run of rows for each rank."""

    def __init__(self, count=0, ends=None):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.numbers = range(count)[rank::ranks]
        if ends:
            self.numbers = range([0, *ends][rank], ends[rank]) if ranks > 1 else range(ends[-1])

    def __iter__(self):
        worker = get_worker_info()
        return map(row, self.numbers[worker.id :: worker.num_workers] if worker else self.numbers)


class Shardable(IterableDataset):
    """Its shards append the rows that they read to the file `log`."""

    def __init__(self, log, first=0, end=45, is_shard=False):
        self.log, self.first, self.end, self.is_shard = Path(log), first, end, is_shard
        self.place = first

    def shard(self, num_shards, index):
        first, end = (n * self.end // num_shards for n in (index, index + 1))
        return Shardable(self.log, first, end, is_shard=True)

    def __iter__(self):
        while self.place < self.end:
            if self.is_shard:
                with self.log.open("a") as log:
                    log.write(f"{self.place}\n")
            self.place += 1
            yield row(self.place - 1)
        self.place = self.first

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Unstorable(Shardable):
    def state_dict(self):
        return super().state_dict() | {"file": self.log}


class Constant(IterableDataset):
    def __iter__(self):
        return iter([row(0)] * (40 + 3 * dist.get_rank()))


class LabelByRank(IterableDataset):
    def __iter__(self):
        return iter([(torch.ones(2), 2 * dist.get_rank())] * 4 * bool(dist.get_rank()))


def splits(**args):
    return dict.fromkeys(("train", "validation", "predict"), ByRank(**args))


class Rows(Listener):
    operations = frozenset(Operation)

    def on_batch_end(self, run, at):
        for batch in run.batches:
            for number in batch.args[0][:, 0] * 64:
                run.log("row", number)
