import torch

from trainshed.training import kernels


def test_a_onednn_operator_that_is_wrong_or_missing_is_not_used(monkeypatch):
    def missing(*arguments):
        raise AttributeError

    for operator in (lambda left, right, bias: left @ right, missing):
        monkeypatch.setattr(kernels, "onednn_product", operator)
        assert not kernels.onednn_is_right()


def test_denormals_are_flushed_only_inside():
    tiny = torch.tensor(2e-38)
    with kernels.flushing_denormals():
        assert (tiny / 4).view(torch.int32) == 0
    assert (tiny / 4).view(torch.int32) != 0
