import random
from collections import UserDict

import numpy as np
import pytest
import torch

from tests.support.data import batching, global_batches
from trainshed.data.collation import Collator
from trainshed.data.dataset_source import DatasetSource
from trainshed_core.errors import JobError


class Augmented:
    """Draws from torch for each row, but from the other two generators only for a few."""

    def __len__(self):
        return 14

    def __getitem__(self, index):
        rare = np.random.rand() + random.gauss(0, 1) if index % 5 == 4 else 0.0
        return torch.tensor([index, torch.rand(()), rare], dtype=torch.float32), index


def next_draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def first_batch(rows, collate=None):
    return next(DatasetSource(rows, Collator(collate)).local_batches(batching(), 0)).batches[0]


@pytest.mark.parametrize(("ranks", "workers", "micro"), [(3, 0, None), (1, 2, None), (2, 0, 1)])
def test_augmentation_is_the_same_for_any_devices_loaders_and_resume(ranks, workers, micro):
    seed_all(1)
    alone = global_batches(DatasetSource(Augmented(), Collator()), 4, shuffle=True)
    seed_all(2)
    source = DatasetSource(Augmented(), Collator(), workers)
    assert global_batches(source, 4, ranks, skip_rows=4, shuffle=True, micro=micro) == alone[1:]


def test_each_row_epoch_and_seed_draws_anew():
    source = DatasetSource(Augmented(), Collator())
    runs = [global_batches(source, 14, epoch=e, seed=s)[0] for e, s in [(0, 0), (1, 0), (0, 1)]]
    assert len({row[1] for rows in runs for row in rows}) == 3 * 14
    assert len({row[2] for rows in runs for row in rows} - {0}) == 3 * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_generators_are_left_alone(workers):
    def noisy(rows):
        return torch.rand(len(rows)) + random.random()

    seed_all(3)
    expected = [next_draws() for _ in range(4)]
    seed_all(3)
    local_batches = DatasetSource(Augmented(), Collator(noisy), workers).local_batches(
        batching(4), 0
    )
    assert [next_draws() for _ in local_batches] == expected


def test_a_dataset_that_fetches_many_rows_at_once_is_asked_to():
    class Batched(list):
        def __getitems__(self, indices):
            asked.append(list(indices))
            return [self[index] for index in indices]

    asked = []
    assert global_batches(DatasetSource(Batched(range(6)), Collator()), 3) == [[0, 1, 2], [3, 4, 5]]
    assert asked[-1] == [3, 4, 5]


def test_a_mapping_becomes_keyword_arguments():
    def tokenize(rows):
        return UserDict(input_ids=torch.tensor(rows), labels=torch.tensor(rows) + 1)

    batch = first_batch([3, 4], tokenize)
    assert (batch.args, list(batch.kwargs), batch.rows) == ((), ["input_ids", "labels"], 2)
    assert batch.target.tolist() == [4, 5]


@pytest.mark.parametrize(
    ("row", "args", "kwargs", "target"),
    [
        (1, [[1]], [], None),
        ((1,), [[1]], [], None),
        ((1, 2, 3), [[1], [2]], [], [3]),
        (((1, 2), 3), [[1], [2]], [], [3]),
        (({"a": 1}, 3), [], ["a"], [3]),
    ],
)
def test_a_rows_parts_become_arguments_and_target(row, args, kwargs, target):
    batch = first_batch([row])
    assert [arg.tolist() for arg in batch.args] == args
    assert list(batch.kwargs) == kwargs
    assert (batch.target if target is None else batch.target.tolist()) == target


def test_texts_stay_one_argument():
    (texts,) = first_batch([("a", 0), ("b", 1)]).args
    assert list(texts) == ["a", "b"]


@pytest.mark.parametrize("workers", [0, 1])
def test_rows_of_different_lengths_ask_for_a_collate(workers):
    source = DatasetSource([torch.zeros(2), torch.zeros(3)], Collator(), workers)
    with pytest.raises(JobError, match=r"^data: its rows make no batch.*`collate`"):
        next(source.local_batches(batching(), 0))
