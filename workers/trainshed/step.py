"""`Step`: an update that the job's own code makes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainshed.listener import Run


class Step:
    """Subclass it to train in your own way, and name the subclass in the config's `step`.

    Every rank calls `train_step` once for each iteration, and must make the same calls of
    `run.optimize` in the same order.
    """

    def train_step(self, run: Run, batch: Any) -> None:
        """Compute losses from this rank's rows, and pass each to `run.optimize`.

        `batch` has `args`, `kwargs`, `target` and `rows`. It is None in a job without `data`.
        """
        raise NotImplementedError

    def validation_step(self, run: Run, batch: Any) -> Any:
        """Score a validation batch: return its mean loss, or a mapping of means by name.

        Evaluators read the mapping's `logits`. Without this method, the job validates with its
        model and its `loss`.
        """
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: numbers, text, tensors, and lists and dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
