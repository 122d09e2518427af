"""Each private name of torch does what we expect, and so does the way out when it is gone."""

import pytest
import torch
from torch import nn

from trainshed import torch_private
from trainshed.data.base import Batch
from trainshed.training.forward import explained
from trainshed_core.errors import JobError


@pytest.mark.parametrize("missing", [False, True])
def test_operations_on_many_tensors(monkeypatch, missing):
    for name in ("add_", "copy_", "mul_", "lerp_"):
        assert hasattr(torch, f"_foreach_{name}")
        if missing:
            monkeypatch.delattr(torch, f"_foreach_{name}")
    targets, ones = [torch.zeros(2), torch.zeros(1)], [torch.ones(2), torch.ones(1)]
    torch_private.copy_each(targets, ones)
    torch_private.add_each(targets, ones)
    torch_private.multiply_each(targets, torch.tensor(2.5))
    torch_private.lerp_each(targets, ones, 0.5)
    assert torch.cat(targets).tolist() == [3] * 3


@pytest.mark.parametrize("missing", [False, True])
def test_a_gradient_with_no_memory(monkeypatch, missing):
    x = torch.ones(2, requires_grad=True)
    [gradient] = torch.autograd.grad(torch.sgn(x).sum(), x)
    if missing:
        monkeypatch.setattr(torch.Tensor, "_is_zerotensor", None)
    assert torch_private.has_no_memory(gradient)
    assert not torch_private.has_no_memory(x)


def test_the_parts_of_a_sparse_tensor_stay_uncoalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True)
    assert [part.tolist() for part in torch_private.sparse_parts(tensor)] == [[[1, 1]], [2, 3]]


def test_buffer_slots():
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.register_buffer("empty", None)
    assert torch_private.buffer_slots(module) == {"kept": True, "cache": False, "empty": True}


def test_the_onednn_product():
    left, right, bias = torch.randn(2, 3), torch.randn(3, 4), torch.randn(4)
    torch.testing.assert_close(torch_private.onednn_product(left, right, bias), left @ right + bias)


def test_errors_of_the_compiler_and_the_device_are_not_blamed_on_shapes():
    from torch._inductor.exc import InductorError, TritonMissing

    batch = Batch((), {}, None, 1)
    for error in (TritonMissing(None), InductorError(RuntimeError("no compiler"), None)):
        with pytest.raises(JobError, match=r"^compile: "), explained("model", batch):
            raise error
    for error in (torch.AcceleratorError("launch failure"), RuntimeError("CUDA error: no kernel")):
        with pytest.raises(RuntimeError) as raised, explained("model", batch):
            raise error
        assert raised.value is error


def test_writes_are_counted_also_on_the_meta_device():
    tensor = torch.empty(2, device="meta")
    assert torch_private.count_of_writes(tensor.zero_().add_(1)) == 2
    assert torch_private.count_of_writes(object()) == 0


def test_attention_is_reset_by_its_private_method():
    attention = nn.MultiheadAttention(4, 1)
    nn.init.ones_(attention.in_proj_bias)
    torch_private.reset_of(attention)()
    assert not attention.in_proj_bias.any()
    assert torch_private.reset_of(nn.ReLU()) is None


def test_hooks_are_found_by_kind():
    layer = nn.Linear(1, 1)
    handles = layer.register_forward_hook(print), layer.bias.register_hook(print)
    assert torch_private.hooks_of(layer)["forward hooks"] == {handles[0].id: print}
    assert torch_private.hooks_of(layer.bias) == {"backward hooks": {handles[1].id: print}}
    assert "global optimizer pre hooks" in torch_private.global_hooks()


def test_what_was_compiled_is_found_again():
    def double(x):
        return 2 * x

    assert torch_private.uncompiled(torch.compile(double, backend="eager")) is double
    assert torch_private.uncompiled(double) is double
    module = nn.Identity()
    module.compile(backend="eager")
    assert torch_private.COMPILED_CALL in vars(module)
