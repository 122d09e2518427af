from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from tests.support.data import batching, global_batches
from trainshed.data import array_source
from trainshed.data.array_source import ArraySource, as_floats
from trainshed.data.base import Batch
from trainshed.data.collation import Collator
from trainshed.data.dataset_source import DatasetSource
from trainshed.data.transfer import move_batch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@dataclass(frozen=True)
class Boxes:
    corners: torch.Tensor


class Graph:
    def __init__(self, device="cpu"):
        self.edges = torch.zeros(2, device=device)

    def to(self, device):
        return Graph(device)


def moved(*args, target=None, **kwargs):
    """The batch on the meta device, and the tensors that went through pinned memory."""
    pinned = []

    def send(tensor):
        # What pinning does, but for the kind of memory.
        pinned.append(torch.empty_strided(tensor.shape, tensor.stride()).copy_(tensor))
        return tensor.to("meta")

    return move_batch(Batch(args, kwargs, target, 1), torch.device("meta"), send), pinned


def test_tensors_are_reached_in_any_container_which_keeps_its_type():
    pair, one = namedtuple("Pair", "a b"), torch.tensor(1)
    before = UserDict(a=[one, "text"], b=pair(one, (one,)), c=Boxes(one))
    batch, pinned = moved(before)
    (after,) = batch.args
    assert (type(after), type(after["b"]), after["a"][1], len(pinned)) == (
        UserDict,
        pair,
        "text",
        4,
    )
    assert all(x.is_meta for x in (after["a"][0], after["b"].b[0], after["c"].corners))
    assert before["a"][0] is before["c"].corners is one


def test_objects_move_themselves_wherever_they_are():
    packed = pack_sequence([torch.ones(3), torch.ones(2)])
    batch, _ = moved([Graph()], graph=Graph(), words=packed, target=Graph())
    assert all(x.edges.is_meta for x in (batch.args[0][0], batch.kwargs["graph"], batch.target))
    words = batch.kwargs["words"]
    assert (words.data.is_meta, words.batch_sizes.tolist()) == (True, [2, 2, 1])


def test_expanded_and_sparse_tensors_are_moved_without_pinning():
    batch, pinned = moved(torch.ones(3).expand(4, 3), torch.eye(2).to_sparse(), torch.eye(2).T)
    assert [x.is_meta for x in batch.args] == [True] * 3
    assert (batch.args[1].is_sparse, len(pinned)) == (True, 1)


@pytest.mark.gpu
@needs_cuda
def test_awkward_batches_reach_the_gpu():
    def collate(rows):
        packed = pack_sequence([torch.ones(3), torch.ones(2)])
        return packed, torch.ones(3).expand(2, 3), torch.eye(2).to_sparse(), torch.tensor(rows)

    source = DatasetSource([0, 1], Collator(collate))
    (local,) = source.local_batches(batching(2, device="cuda:0"), 0)
    packed, expanded, sparse = local.batches[0].args
    assert (packed.data.is_cuda, packed.batch_sizes.is_cpu) == (True, True)
    assert (expanded.is_cuda, sparse.is_cuda, expanded.sum(), sparse.sum()) == (True, True, 6, 2)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("resident_fraction", [0, 1])
def test_arrays_reach_the_gpu_kept_there_or_copied(monkeypatch, resident_fraction):
    monkeypatch.setattr(array_source, "RESIDENT_FRACTION", resident_fraction)
    source = ArraySource((torch.arange(200, dtype=torch.uint8),), torch.arange(200), as_floats)
    batch = next(source.local_batches(batching(8, device="cuda:0"), 0)).batches[0]
    assert (batch.args[0].is_cuda, batch.target.is_cuda) == (True, True)
    torch.testing.assert_close(
        global_batches(source, 16, 2, shuffle=True, device="cuda:0"),
        global_batches(source, 16, shuffle=True),
    )


@pytest.mark.gpu
@needs_cuda
def test_mapping_batches_reach_the_gpu_from_loader_processes():
    source = DatasetSource([{"x": row, "labels": -row} for row in range(6)], Collator(), workers=2)
    batches = [local.batches[0] for local in source.local_batches(batching(2, device="cuda:0"), 0)]
    assert [batch.kwargs["x"].tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5]]
    assert all(batch.target.is_cuda and batch.target is batch.kwargs["labels"] for batch in batches)
