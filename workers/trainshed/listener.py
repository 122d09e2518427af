"""`Listener` and `Run`: how job code watches and steers the loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, SupportsFloat, TypeAlias

from trainshed_core.at import At, Operation

if TYPE_CHECKING:
    import torch

    from trainshed.data.base import Batch
    from trainshed_core.config import JobConfig

Loss: TypeAlias = "torch.Tensor | Callable[[], torch.Tensor]"
"""A mean loss, or a closure that computes it."""

DIVERGENCE_REMEDY = (
    "Lower the learning rate, set optimizer.clip_norm, or look for bad values in the data"
)


class Weighted(NamedTuple):
    """A mean and its denominator. On a GPU they are tensors, which `Run.log` takes unread."""

    value: SupportsFloat
    weight: SupportsFloat


class UpdateTime(NamedTuple):
    """Where one rank's time went in one update. On a GPU, work counts where it is waited for."""

    rows: int
    """The rows of the update, over all ranks."""
    data_seconds: float
    compute_seconds: float
    sync_seconds: float


class Run(Protocol):
    """One rank's view of the running job."""

    job_id: str
    attempt: int
    config: JobConfig
    rank: int
    world_size: int
    device: torch.device
    model: torch.nn.Module
    """The job's own module, never a wrapper."""
    at: At
    """Where the loop is now: what a hook is given, and what is logged is tagged with."""
    total_iterations: int | None
    """How many updates the job will make unless it is stopped; None where that is unknown."""
    artifact_dir: Path
    """Files written here can be downloaded. Ranks on one node share the folder."""
    optimizers: Mapping[str, torch.optim.Optimizer]
    """By their names in the config; empty unless training."""
    batches: Sequence[Batch]
    """In batch hooks, this rank's micro-batches, each with `args`, `kwargs`, `target`, `rows`."""
    output: Any
    """In batch hooks after the forward pass, the model's output for `batch`."""
    local_losses: Mapping[str, Weighted]
    """This rank's `loss` and named terms in its last batch; empty if it had no rows."""
    update_time: UpdateTime
    """Of the last update, with the listeners' time. In `on_batch_end`, of this one so far."""
    averaged_weights: Callable[[], AbstractContextManager[None]]
    """Inside `with run.averaged_weights():`, the model has the weights of the config's `ema`."""

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """The first of `optimizers`."""

    @property
    def batch(self) -> Batch | None:
        """The last of `batches`: the only one without micro-batches, None without rows."""

    @property
    def epoch_loss(self) -> Weighted:
        """The whole job's mean loss over this epoch's updates so far."""

    @property
    def settled_loss(self) -> tuple[At, float] | None:
        """The newest `loss` that can be read without stalling a GPU: there, one update late."""

    @property
    def loss(self) -> float:
        """The whole job's loss in the last update, the same on every rank."""

    @property
    def local_loss(self) -> float:
        """This rank's loss in its last batch; NaN if it had no rows."""

    @property
    def metrics(self) -> Mapping[str, float]:
        """The whole job's loss and evaluators in the last validation, the same on every rank."""

    def log(self, name: str, value: SupportsFloat, weight: SupportsFloat = 1) -> None:
        """Store `value`, a number or a one-element tensor, tagged with the hook's `At`.

        Where several ranks log a name at one iteration, history shows their mean by `weight`.
        """

    def log_image(self, name: str, image: Any, caption: str = "") -> None:
        """Store a PIL image, a matplotlib figure, a tensor or an array. A batch becomes a grid."""

    def log_text(self, name: str, text: str) -> None:
        """Store a piece of text, such as a generated sample."""

    def optimize(
        self,
        name: str,
        loss: Loss,
        weight: SupportsFloat | None = None,
        *,
        retain_graph: bool = False,
    ) -> Any:
        """In `Step.train_step`: step the optimizer `name` on the whole job's mean of `loss`.

        `loss` is a mean over `weight` things, by default this rank's rows. It may be a function
        that returns the loss, as LBFGS needs. Returns the whole job's mean, which is also logged.
        """

    def latest(self, name: str, operation: Operation) -> float | None:
        """The whole job's newest value of a series, or None if no rank has logged it.

        Every rank must call it at the same point.
        """

    def sum_over_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum of all ranks' tensors, as a new tensor. Every rank must call it."""

    def scale_learning_rate(self, factor: float) -> None:
        """Multiply every learning rate from the next update on. Every rank must call it."""

    def stop(self, reason: str) -> None:
        """End the job as `succeeded`. One rank's call ends all ranks at the same iteration."""

    def fail(self, message: str, at: At | None = None) -> NoReturn:
        """End the job as `failed`, with its events stored and no restart. Every rank must call."""


class Listener:
    """Override the hooks that you need. Every rank calls them, in the order of `listeners`:

        on_train_start
            on_epoch_start
                on_batch_start, on_before_update, on_batch_end      each update
                on_validation_start, on_validation_end              each validation
            on_epoch_end
        on_train_end

    A restarted job goes on from its checkpoint and repeats no hook from before it, not even
    `on_train_start`. Keep what must survive in `state_dict`, and see `on_resume`.

    An evaluation or inference job calls only the listeners that have it among their `operations`,
    and of the hooks above only those that have nothing to do with epochs and updates.
    """

    operations: Collection[Operation] = (Operation.TRAINING,)
    """The operations whose batches call `on_batch_start` and `on_batch_end`."""

    def on_train_start(self, run: Run, at: At) -> None: ...

    def on_epoch_start(self, run: Run, at: At) -> None: ...

    def on_batch_start(self, run: Run, at: At) -> None: ...

    def on_before_update(self, run: Run, at: At) -> None:
        """The gradients are synced and not yet clipped."""

    def on_batch_end(self, run: Run, at: At) -> None: ...

    def on_validation_start(self, run: Run, at: At) -> None: ...

    def on_validation_end(self, run: Run, at: At) -> None:
        """`run.metrics` holds the results."""

    def on_epoch_end(self, run: Run, at: At) -> None:
        """Called after the epoch's validation."""

    def on_train_end(self, run: Run, at: At) -> None: ...

    def on_resume(self, run: Run, at: At) -> None:
        """The first hook after a restart, once all state is loaded. Register torch hooks again."""

    def on_exception(self, run: Run, at: At, error: BaseException) -> None:
        """Called on a rank that is about to fail. It may log, but cannot wait for other ranks."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: numbers, text, tensors, and lists and dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
