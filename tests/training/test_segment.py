import pytest
import torch

from trainshed.training.segment import WRITE_BYTES, publish

LONG = 2 * WRITE_BYTES // 4 + 3


@pytest.mark.parametrize(
    "source",
    [torch.randn(LONG), torch.randn(4, 6).t(), torch.randn(5).double(), torch.empty(0)],
    ids=["several writes", "strided", "another type", "empty"],
)
def test_a_published_tensor_fills_its_place_and_no_more(source):
    memory = torch.zeros(source.numel() + 2)
    publish(memory[1:-1].view(source.shape), source)
    assert memory.tolist() == [0, *source.float().flatten().tolist(), 0]
