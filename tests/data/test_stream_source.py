import itertools
import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tests.support.data import batching, global_batches
from trainshed.data.collation import Collator
from trainshed.data.stream_reader import digest
from trainshed.data.stream_source import StreamSource
from trainshed.training.packing import copied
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


def test_drop_last_ends_a_stream_on_its_last_whole_batch():
    for rows in (8, 9, 11):
        batches = global_batches(source(range(rows)), 4, ranks=2, drop_last=True)
        assert batches == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(JobError, match=r"data\.drop_last"):
        global_batches(source(range(3)), 4, drop_last=True)


class Stateful(IterableDataset):
    """Goes on from where it stands, and shuffles by the count of its own passes."""

    def __init__(self, draws="each row", lag=0):
        self.place = self.passes = self.reads = 0
        self.draws, self.lag = draws, lag

    def __iter__(self):
        shuffler = random if self.draws == "at the start" else random.Random(self.passes)
        for row in shuffler.sample(range(22), 22)[self.place :]:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield row + (random.random() if self.draws == "each row" else 0.0)
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": max(self.place - self.lag, 0), "passes": self.passes}

    def load_state_dict(self, state):
        self.place, self.passes = state["place"], state["passes"]


def read_on(stream, epoch=0, rows=0):
    """Each batch up to the end of epoch 1, with the place and the state after it."""
    while epoch < 2:
        for local in stream.local_batches(batching(4), epoch, rows):
            rows += local.global_rows
            place = (epoch + 1, 0) if local.last else (epoch, rows)
            yield local.batches[0].args[0].tolist(), place, copied(stream.state_dict(), "state")
        epoch, rows = epoch + 1, 0


@pytest.mark.parametrize(("draws", "workers"), [("each row", 0), ("at the start", 0), ("none", 1)])
def test_a_datasets_state_replaces_replaying_and_resumes_exactly(draws, workers, capsys):
    unbroken = list(read_on(source(Stateful(draws), workers)))
    for done in (3, 6, 9) if workers else range(1, len(unbroken)):
        _, place, state = unbroken[done - 1]
        resumed = source(dataset := Stateful(draws), workers)
        resumed.load_state_dict(state)
        rest = [rows for rows, _, _ in read_on(resumed, *place)]
        assert rest == [rows for rows, _, _ in unbroken[done:]]
        assert dataset.reads <= sum(map(len, rest)) + 3
    assert not capsys.readouterr().out


def test_a_state_that_does_not_give_the_next_row_is_replaced_by_replaying(capsys):
    unbroken = list(read_on(source(Stateful(lag=1))))
    resumed = source(Stateful(lag=1))
    resumed.load_state_dict(unbroken[2][2])
    assert [x[0] for x in read_on(resumed, 0, 12)] == [x[0] for x in unbroken[3:]]
    assert "does not go on with the row that was next" in capsys.readouterr().out


def test_looking_at_a_stream_uses_up_no_rows():
    once = source(iter(range(6)))
    assert once.first_batch(batching(4)).args[0].tolist() == [0, 1, 2, 3]
    assert global_batches(once, 4) == [[0, 1, 2, 3], [4, 5]]
    stateful, expected = source(Stateful()), global_batches(source(Stateful()), 4)
    next(stateful.local_batches(batching(4), 0))
    assert global_batches(stateful, 4) == expected


def test_rows_are_compared_by_content():
    whole, word = torch.arange(6).reshape(2, 3), "word"
    assert digest([whole[:, 0], word, word]) == digest([torch.tensor([0, 3]), word, "word "[:-1]])
    assert digest({"x": whole[0]}) != digest({"x": whole[1]})
    assert digest(row for row in whole) is None
