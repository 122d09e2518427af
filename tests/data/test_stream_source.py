import itertools
import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tests.support.data import batching, global_batches
from trainshed.data.collation import Collator
from trainshed.data.stream_source import StreamSource
from trainshed_core.errors import JobError


class Shuffled(IterableDataset):
    """Shuffles with a global generator, and divides itself among loader processes."""

    def __iter__(self):
        worker = get_worker_info()
        rows = random.sample(range(11), 11)
        for row in rows[worker.id :: worker.num_workers] if worker else rows:
            yield row + torch.rand(())


def source(stream, workers=0):
    return StreamSource(stream, Collator(), "data", workers)


@pytest.mark.parametrize("rows", [1, 8, 9])
def test_all_ranks_see_the_end_on_the_last_batch(rows):
    expected = [list(range(rows))[start : start + 4] for start in range(0, rows, 4)]
    assert global_batches(source(range(rows)), 4, ranks=3) == expected


@pytest.mark.parametrize(("ranks", "workers"), [(2, 0), (1, 2)])
def test_a_random_stream_gives_each_row_once_and_resumes_exactly(ranks, workers):
    alone = global_batches(source(Shuffled()), 4)
    assert sorted(int(row) for batch in alone for row in batch) == list(range(11))
    assert global_batches(source(Shuffled(), workers), 4, ranks, skip_rows=4) == alone[1:]
    assert global_batches(source(Shuffled()), 4, epoch=1) != alone


def test_the_stream_and_the_model_do_not_share_draws():
    alone = global_batches(source(Shuffled()), 4)
    torch.manual_seed(0)
    expected = [(rows, torch.rand(()).item()) for rows in alone]
    torch.manual_seed(0)
    local_batches = source(Shuffled()).local_batches(batching(4), 0)
    assert [
        (s.batches[0].args[0].tolist(), torch.rand(()).item()) for s in local_batches
    ] == expected


def test_an_endless_stream_is_read_only_as_far_as_needed():
    local = next(
        source(itertools.count()).local_batches(batching(4, rank=1, ranks=2), 0, skip_rows=100)
    )
    assert (local.batches[0].args[0].tolist(), local.last) == ([102, 103], False)


def test_a_stream_that_does_not_start_over_is_an_error():
    once = source(iter(range(3)))
    assert global_batches(once, 4) == [[0, 1, 2]]
    with pytest.raises(JobError, match=r"no rows in epoch 1.*must start over"):
        global_batches(once, 4, epoch=1)
