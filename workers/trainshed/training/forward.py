"""The way from a batch through the model to the loss's terms."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch._dynamo
from torch.utils._pytree import tree_map_only

from trainshed.components.base import Loss, Term
from trainshed.data.base import Batch, BatchingSpec, BatchSource, LocalBatch
from trainshed.training.compiling import compiled
from trainshed.training.failure import is_out_of_memory
from trainshed.training.group import Group
from trainshed.training.kernels import ChannelsLast, layout_mode
from trainshed.training.run import RankRun
from trainshed.training.sync.base import Sync
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Forward:
    def __init__(self, run: RankRun, loss: Loss | None) -> None:
        """`loss` is None for inference."""
        model, config, device = run.model, run.config, run.device
        self.loss = loss
        self._model: Callable[..., Any] = compiled(model, config, device)
        self._device_type = device.type
        self._half = _HALF_TYPES.get(config.precision)
        self._layouts = layout_mode(model, config, device)
        self._proven = False

    def __call__(self, batch: Batch) -> tuple[Any, dict[str, Term]]:
        """The model's output and the loss's terms."""
        if self._proven:
            return self._compute(batch, _unexplained)
        result = self._compute(batch, explained)
        self._proven = True
        return result

    def _compute(
        self, batch: Batch, guard: Callable[[str, Batch], AbstractContextManager[None]]
    ) -> tuple[Any, dict[str, Term]]:
        precision = torch.autocast(self._device_type, self._half) if self._half else nullcontext()
        with precision, self._layouts:
            with guard("model", batch):
                output = self._model(*batch.args, **batch.kwargs)
            if isinstance(self._layouts, ChannelsLast):
                output = tree_map_only(torch.Tensor, torch.Tensor.contiguous, output)
            if self.loss is None:
                return output, {}
            with guard("loss", batch):
                return output, self.loss.terms(output, batch)


def _unexplained(field: str, batch: Batch) -> AbstractContextManager[None]:
    return nullcontext()


@contextmanager
def explained(field: str, batch: Batch) -> Iterator[None]:
    """Turns what torch raises on data that does not fit into a message that shows the data."""
    try:
        yield
    except torch._dynamo.exc.BackendCompilerFailed as error:
        raise JobError(
            f"compile: torch.compile failed: {error.inner_exception}. Set `compile: false`"
        ) from error
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        if is_out_of_memory(error) or isinstance(error, torch.distributed.DistError):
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


def layout_for(config: JobConfig, group: Group, *, training: bool) -> BatchingSpec:
    batch_size = config.batch_size if training else config.validation.batch_size
    return BatchingSpec(
        batch_size or config.batch_size,
        config.micro_batch_size,
        group.rank,
        group.size,
        shuffle=training and config.data is not None and config.data.shuffle,
        seed=config.seed,
        device=group.device,
    )


def first_batch(feed: BatchSource, layout: BatchingSpec) -> Batch | None:
    """The batch that rank 0 would get first, on any rank."""
    share = next(feed.local_batches(dataclasses.replace(layout, rank=0), 0), None)
    return share.batches[0] if share and share.batches else None


class DummyBatches:
    """Where weights are sharded, each pass through the model needs every rank to take part."""

    def __init__(self, sync: Sync, feed: BatchSource, layout: BatchingSpec) -> None:
        self._sync, self._feed, self._layout = sync, feed, layout
        self._batch: Batch | None = None

    def __call__(self, share: LocalBatch) -> list[Batch]:
        """The batches that this rank must put through the model for nothing, after its own."""
        missing = self._sync.passes(len(share.batches)) - len(share.batches)
        if not missing:
            return []
        self._batch = self._batch or first_batch(self._feed, self._layout)
        assert self._batch is not None  # Another rank has rows.
        return [self._batch] * missing
