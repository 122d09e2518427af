"""Faster ways to compute the same thing, chosen from the model and the processor alone.

None of them changes the model: its weights, their layout and its code stay the job's own.
"""

import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainshed.torch_private import onednn_product
from trainshed_core.config import JobConfig

FAST_PATHS = "TRAINSHED_FAST_PATHS"
"""The variable that turns them off, with "0"."""
MIN_PRODUCTS = 2**23
"""Multiplications in a matrix product, below which oneDNN's set-up costs more than it saves."""
MIN_SIDE = 16

Product = Callable[..., Tensor | None]
"""Gives None to leave the work to torch's own kernel."""

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_overrides: list[torch.library.Library] = []
"""Kernels stay registered only while their library object lives."""


def fast_paths_allowed() -> bool:
    return os.environ.get(FAST_PATHS) != "0"


def tune_process(config: JobConfig, device: torch.device) -> None:
    """Settings of the whole process, which belongs to one attempt."""
    variables = config.environment.vars
    threads = variables.get("MKL_NUM_THREADS") or variables.get("OMP_NUM_THREADS", "")
    asked = int(threads) if threads.isdecimal() else 0
    torch.set_num_threads(asked or config.devices.cpus_per_device)
    if config.precision == "tf32" and device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    if not fast_paths_allowed():
        return
    if platform.libc_ver()[0] == "glibc" and not any(n.startswith("MALLOC_") for n in variables):
        # Otherwise the memory of activations and gradients goes back to the system after each
        # update, and is faulted in again, page by page, in the next.
        libc = ctypes.CDLL(None)
        # FSDP's short-lived buffers would fragment the heap until a rank held the whole job's size.
        shards_in_heap = config.sharding == "fsdp" and device.type == "cpu"
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20 if shards_in_heap else 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    if device.type == "cpu" and onednn_is_faster():
        use_onednn_for_products(compiled=config.compile)


@cache
def onednn_is_faster() -> bool:
    return _blas_is_slow() and onednn_is_right()


def _blas_is_slow() -> bool:
    """MKL leaves the AVX-512 units of AMD processors unused. Without those, oneDNN is no faster."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    processors = Path("/proc/cpuinfo")
    return processors.exists() and "AuthenticAMD" in processors.read_text()


def onednn_is_right() -> bool:
    """Its operator is private to torch, so it is used only if it gets a known product right."""
    left, right = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(3, 4)
    try:
        product = onednn_product(left, right, right[0])
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(product, torch.addmm(right[0], left, right))


def use_onednn_for_products(*, compiled: bool) -> None:
    """Route large fp32 matrix products through oneDNN, in every layer and in the backward pass."""
    # Compiled code calls the operators that write to a buffer of its own.
    overload, kernel = (".out", _filling) if compiled else ("", _returning)
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # Overriding a kernel is the point.
        for name, product in (("mm", _mm), ("addmm", _addmm)):
            torchs = torch.library.get_kernel(f"aten::{name}{overload}", "CPU")
            library.impl(name + overload, partial(kernel, product, torchs), "CPU", with_keyset=True)
    _overrides.append(library)


def _pays(left: Tensor, right: Tensor) -> bool:
    return (
        left.dtype == right.dtype == torch.float32
        and left.ndim == right.ndim == 2
        and left.shape[1] == right.shape[0]
        and left.numel() * right.shape[1] >= MIN_PRODUCTS
        and min(*left.shape, right.shape[1]) >= MIN_SIDE
        and (right.is_contiguous() or right.t().is_contiguous())
    )


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    return onednn_product(left, right, None) if _pays(left, right) else None


def _addmm(
    bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor | None:
    simple = beta == alpha == 1 and bias.shape == right.shape[1:] and bias.dtype == right.dtype
    pays = simple and bias.is_contiguous() and _pays(left, right)
    return onednn_product(left, right, bias) if pays else None


def _returning(product: Product, torchs: Any, keys: Any, *args: Tensor, **options: Any) -> Any:
    result = product(*args, **options)
    return torchs.call_boxed(keys, *args, **options) if result is None else result


def _filling(
    product: Product, torchs: Any, keys: Any, *args: Tensor, out: Tensor, **options: Any
) -> Any:
    result = product(*args, **options)
    if result is None or (out.shape, out.dtype) != (result.shape, result.dtype):
        return torchs.call_boxed(keys, *args, out=out, **options)
    return out.copy_(result)


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Take numbers below 1e-38 for 0. The moments of unused weights decay into that range, where
    processors compute many times more slowly.
    """
    flushed_before = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushed_before)
