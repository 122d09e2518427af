"""The types that a job stores its weights in and computes in."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from trainshed.training.tensors import is_ordinary
from trainshed_core.config import JobConfig

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    """Trained weights are kept in fp32, since a small update to a 16-bit one is rounded away.

    A model that came with such weights goes on computing in their type, under autocast.
    """

    def __init__(self, config: JobConfig, device: torch.device) -> None:
        self._device = device
        # Autocast stays on through a step, and its cache would outlive the optimizers' updates.
        self._cache = config.step is None
        self.half = HALF_TYPES.get(config.precision)
        """The type that the forward pass computes in, unless it is fp32."""

    def autocast(self) -> AbstractContextManager[Any]:
        if self.half is None:
            return nullcontext()
        return torch.autocast(self._device.type, self.half, cache_enabled=self._cache)

    def no_autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, enabled=False) if self.half else nullcontext()

    def keep_in_fp32(self, trained: Iterable[Tensor], others: Iterable[Tensor]) -> bool:
        """Convert the 16-bit ones of `trained`, in place. Returns whether there were any.

        Of the model's `others`, those that share memory with them follow. So do vectors, since
        normalisation layers need their weights and statistics in the type of their input.
        """
        narrow = [tensor for tensor in trained if _is_half(tensor)]
        if not narrow:
            return False
        self.half = self.half or narrow[0].dtype
        storages = {tensor.untyped_storage().data_ptr() for tensor in narrow}
        widened: dict[int, Tensor] = {}
        # The old data is held until the end, so that no address comes to stand for two storages.
        old = {tensor: tensor.data for tensor in (*narrow, *others) if _is_half(tensor)}
        for tensor, data in old.items():
            storage = data.untyped_storage()
            if storage.data_ptr() in storages or data.ndim < 2:
                if storage.data_ptr() not in widened:
                    widened[storage.data_ptr()] = data.new_empty(0).set_(storage).float()
                wide = widened[storage.data_ptr()]
                tensor.data = wide.as_strided(data.shape, data.stride(), data.storage_offset())
        return True


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in HALF_TYPES.values() and is_ordinary(tensor)
