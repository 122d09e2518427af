"""The way from a batch through the model to the loss's terms."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainshed.components.base import Loss, Term
from trainshed.data.base import Batch
from trainshed.task.resolver import TaskResolver
from trainshed.torch_private import is_compiler_error
from trainshed.training.compiling import compiled
from trainshed.training.failure import is_device_error, is_out_of_memory
from trainshed.training.observers import SharedObservers
from trainshed.training.precision import Precision
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError

Result = tuple[Any, dict[str, Term]]
"""The model's output, and the loss's terms."""


class Forward:
    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None,
        tasks: TaskResolver,
        config: JobConfig,
        precision: Precision,
        device: torch.device,
        observers: SharedObservers | None,
    ) -> None:
        """`loss` is None for inference."""
        self.loss, self.tasks, self.precision = loss, tasks, precision
        self._uncompiled = model
        self._observers = observers
        # Hooks that come and go would have it compiled again for each batch.
        self._model: Callable[..., Any] = model if observers else compiled(model, config, device)
        self._channels_last = config.memory_format == "channels_last"
        self._proven = False

    def __call__(self, batch: Batch) -> Result:
        guard = _unexplained if self._proven else explained
        batch = self.in_memory_format(batch)
        terms = {}
        model = self._uncompiled if self.tasks.watches else self._model
        observing = self._observers and self._observers.forward_pass(dummy=batch.dummy)
        with self.precision.autocast():
            with guard("model", batch), self.tasks.watching(), observing or nullcontext():
                output = model(*batch.args, **batch.kwargs)
            if self.loss is None:
                self.tasks.resolve(output, batch)
            else:
                with guard("loss", batch):
                    terms = self.loss.terms(output, batch)
        self._proven = model is self._model
        return output, terms

    def in_memory_format(self, batch: Batch) -> Batch:
        """With its images laid out as the config's `memory_format` says."""
        if not self._channels_last:
            return batch
        kwargs = {name: _channels_last(value) for name, value in batch.kwargs.items()}
        return replace(batch, args=tuple(map(_channels_last, batch.args)), kwargs=kwargs)


def _channels_last(value: Any) -> Any:
    is_images = isinstance(value, torch.Tensor) and value.ndim == 4
    return value.to(memory_format=torch.channels_last) if is_images else value


def _unexplained(field: str, batch: Batch) -> AbstractContextManager[None]:
    return nullcontext()


@contextmanager
def explained(field: str, batch: Batch) -> Iterator[None]:
    """Turns what torch raises on data that does not fit into a message that shows the data."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or is_device_error(error):
            raise
        if is_compiler_error(error):
            cause = getattr(error, "inner_exception", error)
            raise JobError(
                f"compile: torch.compile failed: {cause}. Set `compile: false`"
            ) from error
        if not isinstance(error, RuntimeError | ValueError | IndexError | TypeError):
            raise
        inputs = [*map(_describe, batch.args)]
        inputs += [f"{name}={_describe(value)}" for name, value in batch.kwargs.items()]
        raise JobError(
            f"{field}: failed on the first batch with {type(error).__name__}: "
            f"{str(error).rstrip('.')}. The batch has the inputs {', '.join(inputs)} and the "
            f"target {_describe(batch.target)}; check that the {field} fits these shapes and types"
        ) from error


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_describe(item)}" for key, item in value.items()) + "}"
    return "none" if value is None else f"of type {type(value).__name__}"
