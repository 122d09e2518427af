import pytest
import torch

from trainshed.device.gpus import probe_gpus


def test_gpus_that_torch_cannot_use_are_reported_with_a_remedy(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    problem = probe_gpus()
    assert "torch cannot use the GPUs" in problem
    assert ("built without CUDA" in problem) != torch.backends.cuda.is_built()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_working_gpu_passes():
    assert probe_gpus() is None
