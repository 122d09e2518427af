import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler

from tests.support.data import batching, global_batches
from trainshed.data.array_source import ArraySource
from trainshed.data.splitting import batch_spans, micro_batches
from trainshed_core.errors import JobError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
micro_sizes = st.none() | st.integers(1, 9)


def sizes(rows, batch_size, ranks, micro=None):
    return [
        [
            b - a
            for a, b in micro_batches(rows, batching(batch_size, micro=micro, rank=r, ranks=ranks))
        ]
        for r in range(ranks)
    ]


@seeded
@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 7), micro_sizes, st.integers(0, 50))
def test_ranks_take_every_row_once_and_in_order(rows, batch_size, ranks, micro, skip):
    every_rank = [
        batch_spans(rows, batching(batch_size, micro=micro, rank=rank, ranks=ranks), skip)
        for rank in range(ranks)
    ]
    taken = []
    for parts in zip(*every_rank, strict=True):
        spans = [range(*span) for part in parts for span in part.spans]
        assert all(1 <= len(span) <= (micro or batch_size) for span in spans)
        assert {part.global_rows for part in parts} == {min(batch_size, rows - skip - len(taken))}
        taken += [row for span in spans for row in span]
        assert {part.last for part in parts} == {taken[-1] == rows - 1}
    assert taken == list(range(skip, rows))


@seeded
@given(st.integers(2, 60), st.integers(1, 7), st.none() | st.integers(2, 9))
def test_no_micro_batch_has_one_row_unless_it_must(rows, ranks, micro):
    singles = sum(each.count(1) for each in sizes(rows, 60, ranks, micro))
    assert singles == (1 if micro == 2 and rows % 2 else 0)


@pytest.mark.parametrize(
    ("rows", "batch_size", "ranks", "expected"),
    [
        (10, 10, 3, [[4], [3], [3]]),
        (5, 16, 4, [[3], [2], [], []]),
        (1, 16, 2, [[1], []]),
        (4, 4, 4, [[1], [1], [1], [1]]),
    ],
)
def test_only_a_short_batch_goes_to_fewer_ranks(rows, batch_size, ranks, expected):
    assert sizes(rows, batch_size, ranks) == expected


@settings(seeded, max_examples=40)
@given(st.integers(1, 60), st.integers(1, 16), st.integers(2, 4), micro_sizes, st.integers(0, 3))
def test_global_batches_do_not_depend_on_devices_or_resuming(rows, batch_size, ranks, micro, done):
    source = ArraySource((torch.arange(rows),), None)
    alone = global_batches(source, batch_size, shuffle=True)
    assert sorted(row for batch in alone for row in batch) == list(range(rows))
    resumed = global_batches(
        source, batch_size, ranks, skip_rows=done * batch_size, micro=micro, shuffle=True
    )
    assert resumed == alone[done:]


def test_order_follows_seed_and_epoch_and_leaves_the_global_generator_alone():
    source, before = ArraySource((torch.arange(50),), None), torch.get_rng_state()
    orders = {
        tuple(global_batches(source, 50, shuffle=True, seed=seed, epoch=epoch)[0])
        for seed in (0, 1)
        for epoch in (0, 1)
    }
    assert len(orders) == 4
    assert torch.equal(torch.get_rng_state(), before)


@seeded
@given(st.integers(8, 60), st.integers(1, 8), st.integers(1, 3), st.integers(0, 60))
def test_drop_last_leaves_only_whole_batches(rows, batch_size, ranks, skip):
    source, skip = ArraySource((torch.arange(rows),), None), min(skip, rows)
    expected = list(map(list, BatchSampler(range(skip, rows), batch_size, drop_last=True)))
    assert global_batches(source, batch_size, ranks, skip_rows=skip, drop_last=True) == expected
    assert batching(batch_size, drop_last=True).batch_count(rows - skip) == len(expected)


def test_drop_last_may_not_drop_every_row():
    with pytest.raises(JobError, match=r"data\.drop_last.*fewer than one batch of 4"):
        global_batches(ArraySource((torch.arange(3),), None), 4, drop_last=True)
