from collections import UserDict, namedtuple

import pytest
import torch

from tests.support.data import global_batches, layout
from trainshed.data import array_source
from trainshed.data.array_source import ArraySource, as_floats
from trainshed.data.collation import Collator
from trainshed.data.dataset_source import DatasetSource
from trainshed.data.transfer import map_tensors

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_tensors_are_reached_in_any_container_which_keeps_its_type():
    pair, one = namedtuple("Pair", "a b"), torch.tensor(1)
    before = UserDict(a=[one, "text"], b=pair(one, (one,)))
    after = map_tensors(before, lambda tensor: tensor + 1)
    assert after == {"a": [2, "text"], "b": (2, (2,))}
    assert (type(after), type(after["b"]), before["a"][0]) == (UserDict, pair, 1)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("resident_share", [0, 1])
def test_arrays_reach_the_gpu_kept_there_or_copied(monkeypatch, resident_share):
    monkeypatch.setattr(array_source, "RESIDENT_SHARE", resident_share)
    feed = ArraySource((torch.arange(200, dtype=torch.uint8),), torch.arange(200), as_floats)
    batch = next(feed.local_batches(layout(8, device="cuda:0"), 0)).batches[0]
    assert (batch.args[0].is_cuda, batch.target.is_cuda) == (True, True)
    torch.testing.assert_close(
        global_batches(feed, 16, 2, shuffle=True, device="cuda:0"),
        global_batches(feed, 16, shuffle=True),
    )


@pytest.mark.gpu
@needs_cuda
def test_mapping_batches_reach_the_gpu_from_loader_processes():
    feed = DatasetSource([{"x": row, "labels": -row} for row in range(6)], Collator(), workers=2)
    batches = [share.batches[0] for share in feed.local_batches(layout(2, device="cuda:0"), 0)]
    assert [batch.kwargs["x"].tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5]]
    assert all(batch.target.is_cuda and batch.target is batch.kwargs["labels"] for batch in batches)
