"""Every private name of torch that Trainshed uses, each with a way out for when it is gone."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `Module.compile` sets."""


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    _each("add_", targets, sources)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    _each("copy_", targets, sources)


def multiply_each(targets: Sequence[Tensor], factor: float | Tensor) -> None:
    _each("mul_", targets, factor)


def lerp_each(targets: Sequence[Tensor], sources: Sequence[Tensor], weight: float) -> None:
    _each("lerp_", targets, sources, weight)


def _each(method: str, targets: Sequence[Tensor], *arguments: Any) -> None:
    """Call an in-place method of many tensors, in one kernel where torch has one."""
    if not targets:
        return
    if at_once := getattr(torch, f"_foreach_{method}", None):
        at_once(targets, *arguments)
        return
    for index, target in enumerate(targets):
        getattr(target, method)(*(a[index] if isinstance(a, Sequence) else a for a in arguments))


def has_no_memory(tensor: Tensor) -> bool:
    """Whether it is the tensor of zeros that autograd gives for a function with no slope."""
    check = getattr(tensor, "_is_zerotensor", None)
    return check() if check else not tensor.is_sparse and tensor.data_ptr() == 0


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, uncoalesced if possible: coalescing changes how later sums round."""
    if hasattr(tensor, "_indices") and hasattr(tensor, "_values"):
        return tensor._indices(), tensor._values()
    tensor = tensor.coalesce()
    return tensor.indices(), tensor.values()


def buffer_slots(module: nn.Module) -> dict[str, bool]:
    """The module's own buffers, also those that are None, and whether each is persistent."""
    own = vars(module)
    if "_buffers" in own and "_non_persistent_buffers_set" in own:
        transient = own["_non_persistent_buffers_set"]
        return {name: name not in transient for name in own["_buffers"].keys()}  # noqa: SIM118
    stored = module.state_dict()
    return {name: name in stored for name, _ in module.named_buffers(recurse=False)}


def hooks_of(owner: object) -> dict[str, Mapping[int, Any]]:
    """By kind, the hooks of a module, an optimizer or a tensor. Empty if they cannot be found."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")
    return {
        name.strip("_").replace("_", " "): table
        for name in (names if isinstance(owner, Tensor) else vars(owner))
        if name.startswith("_")
        and name.endswith("_hooks")
        and isinstance(table := getattr(owner, name, None), dict)
    }


def global_hooks() -> dict[str, Mapping[int, Any]]:
    """Those for all modules, and for all optimizers."""
    sources = (sys.modules[kind.__module__] for kind in (nn.Module, torch.optim.Optimizer))
    return {kind: table for source in sources for kind, table in hooks_of(source).items()}


def count_of_writes(tensor: Tensor) -> int:
    """How often it was changed in place, but for changes through `.data`. 0 if unknown."""
    return int(getattr(tensor, "_version", 0))


def reset_of(module: nn.Module) -> Callable[[], object] | None:
    """What draws a module's first weights. Attention and transformers keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`left @ right + bias`. Its caller first checks that this exists and is right."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), bias, "none", [], "")  # type: ignore[no-any-return]


def uncompiled(function: Any) -> Any:
    """The function that torch.compile was given, or else the same one."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def is_compiler_error(error: BaseException) -> bool:
    """Whether torch.compile's backend raised it. What tracing finds in the model is not that."""
    names = {kind.__name__ for kind in type(error).__mro__}
    module = type(error).__module__
    return "BackendCompilerFailed" in names or module.startswith(("torch._inductor", "triton"))


def use_agent_store_only_at(port: int) -> None:
    """Have this process and its children serve a store of their own at any other port.

    With torchrun's variables, torch takes every store for the agent's, and waits for it to appear.
    If this cannot be changed, it stays so.
    """
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    if (create := getattr(module, "_create_c10d_store", None)) is None:
        return
    # Torch's Python asks for "True". Its C++ also takes "1", and then joins a store that it finds
    # at MASTER_PORT, so a spawned process can still use the agent's.
    name, otherwise = "TORCHELASTIC_USE_AGENT_STORE", "1"

    def create_store(host: str, wanted: int, *args: Any, **kwargs: Any) -> Any:
        os.environ[name] = "True" if wanted == port else otherwise
        try:
            return create(host, wanted, *args, **kwargs)
        finally:
            os.environ[name] = otherwise

    os.environ[name], module._create_c10d_store = otherwise, create_store
