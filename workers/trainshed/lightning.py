"""`Callback`: live curves, checkpoints, pause and resume for a Lightning `Trainer`."""

import random
import sys
from collections.abc import Mapping
from functools import wraps
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trainshed.script import calls
from trainshed_core.errors import JobError

# Lightning comes under two names, and a trainer takes only the callbacks of its own.
_IS_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
if TYPE_CHECKING or not (_IS_OLD_NAME or find_spec("lightning") is None):
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl

FILE = "lightning.ckpt"


class Callback(pl.Callback):
    """Give it to the `Trainer` of one `fit`. Outside a job it does nothing.

    What the module logs becomes series, and `fit` goes on from the job's checkpoint if it has one.

    A checkpoint is saved as the next batch starts. By then the last update's validation, epoch end
    and schedulers are all done, so a resumed job neither skips nor repeats any of them.
    """

    _has_fitted = False

    def __init__(self) -> None:
        self._seen: dict[str, torch.Tensor] = {}
        self._iteration = self._epoch = 0
        """Of the last batch."""
        self._validated_at: int | None = None
        self._is_due = False
        self._batches_done: int | None = None
        """Of this epoch, while a checkpoint is saved just before a batch."""
        self._epoch_generators: dict[str, Any] = {}
        self._restored: dict[str, Any] | None = None
        if folder := calls.restored():
            _resume_fit_from(folder / FILE)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if calls.session is None:
            return
        if Callback._has_fitted:
            raise JobError(
                "trainshed.lightning.Callback: a job has one line of checkpoints, so only one "
                "`fit` may have this callback; run each fit as a job of its own"
            )
        Callback._has_fitted = True
        self._epoch_generators = _get_generators(pl_module.device)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if calls.session is None:
            return
        if (folder := calls.restored()) and trainer.ckpt_path != str(folder / FILE):
            raise JobError(
                "trainshed.lightning.Callback was made after `fit` began, too late to resume; "
                "give it to the Trainer, as in Trainer(callbacks=[...])"
            )
        if 0 < (total := trainer.estimated_stepping_batches) < float("inf"):
            calls.set_total_iterations(int(total))
        if (
            self._restored
            and self._restored["batches"] is not None
            and not _keeps_its_place(trainer)
        ):
            self._epoch_generators = self._restored["epoch_generators"]
            _set_generators(self._epoch_generators, pl_module.device)
            _skip_batches(trainer, self._restored["batches"])

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._log_epoch(trainer)
        if self._is_due and _keeps_its_place(trainer):
            self._save(trainer, batches_done=0)
        if calls.session and trainer.current_epoch > 0:  # The first is shuffled before this hook.
            self._epoch_generators = _get_generators(pl_module.device)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._restored:
            _set_generators(self._restored["generators"], pl_module.device)
            self._restored = None
            # Or Lightning would skip this epoch's step of a plateau scheduler.
            trainer.fit_loop.restarting = False
        if self._is_due:
            self._save(trainer, batches_done=batch_idx)
        self._iteration, self._epoch = trainer.global_step, trainer.current_epoch

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if calls.session is None:
            return
        values = self._fresh(trainer)
        if isinstance(outputs, Mapping) and "loss" in outputs and "loss" not in values:
            # Lightning has divided it by that.
            values["loss"] = outputs["loss"] * trainer.accumulate_grad_batches
        self._log(values, "training")
        self._ask(trainer)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if calls.session and not trainer.sanity_checking:
            is_fitting = trainer.state.fn == "fit"
            # A further `validate` may be of other weights or rows, and must not blur the result.
            is_further = not is_fitting and self._validated_at == self._iteration
            self._log(self._fresh(trainer), "evaluation" if is_further else "validation")
            self._validated_at = self._iteration
            if is_fitting:
                self._ask(trainer)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._log_epoch(trainer)

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if calls.session:
            self._log(self._fresh(trainer), "evaluation")

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._log_epoch(trainer)
        if calls.session and trainer.global_step:
            self._save(trainer)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._batches_done is None:
            return
        # Lightning has counted the coming batch as begun, and would skip it if it is the last.
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        progress["is_last_batch"] = False
        progress["total"]["ready"] = progress["total"]["completed"]
        progress["current"] = dict.fromkeys(progress["current"], self._batches_done)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        folder = calls.restored()
        if folder and trainer.state.fn == "fit":
            self._iteration = max(checkpoint["global_step"] - 1, 0)
            self._epoch = checkpoint["epoch"]
            # A rank that the earlier gang did not have skips batches as rank 0 does.
            own = folder / _rank_file(trainer.global_rank)
            self._restored = torch.load(own if own.exists() else folder / _rank_file(0))
            if not own.exists():
                self._restored["generators"] = _get_generators(pl_module.device)
            self._validated_at = self._restored["validated_at"]
            _find_saved_models(trainer, checkpoint["callbacks"], self._restored["work_dir"])

    def _ask(self, trainer: pl.Trainer) -> None:
        if trainer.global_step == self._iteration:  # Gradients are still accumulating.
            return
        self._is_due |= calls.checkpoint_due(trainer.global_step - 1, epoch=self._epoch)
        if self._is_due and _keeps_its_place(trainer) and not trainer.is_last_batch:
            self._save(trainer)

    def _save(self, trainer: pl.Trainer, batches_done: int | None = None) -> None:
        self._is_due, self._batches_done = False, batches_done
        state = {
            "batches": batches_done,
            "work_dir": str(_work_dir()),
            "validated_at": self._validated_at,
            "epoch_generators": self._epoch_generators,
            "generators": _get_generators(trainer.lightning_module.device),
        }
        with calls.checkpoint(trainer.global_step - 1, epoch=self._epoch) as folder:
            trainer.save_checkpoint(folder / FILE, weights_only=False)
            torch.save(state, folder / _rank_file(trainer.global_rank))
        self._batches_done = None

    def _fresh(self, trainer: pl.Trainer) -> dict[str, Any]:
        """The values that were logged since the last call. Lightning keeps the older ones too."""
        fresh = {}
        for name, value in trainer.callback_metrics.items():
            # Each logged value has memory of its own, which holding on to it keeps from reuse.
            known = self._seen.get(name)
            is_number = isinstance(value, torch.Tensor) and value.numel() == 1
            if is_number and (known is None or known.data_ptr() != value.data_ptr()):
                fresh[name] = self._seen[name] = value
        return fresh

    def _log_epoch(self, trainer: pl.Trainer) -> None:
        if calls.session and not trainer.sanity_checking:
            values = self._fresh(trainer)
            # With `on_step` and `on_epoch`, the plain name ends each epoch as its mean.
            self._log({k: v for k, v in values.items() if f"{k}_epoch" not in values}, "training")

    def _log(self, values: Mapping[str, Any], operation: str) -> None:
        for name, value in values.items():
            calls.log(
                name, value, iteration=self._iteration, epoch=self._epoch, operation=operation
            )


def _keeps_its_place(trainer: pl.Trainer) -> bool:
    """Such a loader must be saved before it gives the next batch."""
    return hasattr(trainer.train_dataloader, "load_state_dict")


def _rank_file(rank: int) -> str:
    return f"position-{rank}.pt"


def _resume_fit_from(file: Path) -> None:
    """Lightning settles on its checkpoint before it calls any hook, so only `fit` can be told."""
    fit = pl.Trainer.fit

    @wraps(fit)
    def resuming_fit(trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(each, Callback) for each in trainer.callbacks):
            # The job wrote the file itself, so it may hold any hyperparameters.
            args, kwargs = args[:4], kwargs | {"ckpt_path": str(file), "weights_only": False}
        fit(trainer, *args, **kwargs)

    pl.Trainer.fit = resuming_fit


def _work_dir() -> Path:
    assert calls.session is not None
    return calls.session.work_dir.resolve()


def _find_saved_models(trainer: pl.Trainer, states: dict[str, Any], old_dir: str) -> None:
    """Each attempt runs in a new folder, where a `ModelCheckpoint` would forget its best models."""

    def moved(path: str) -> str:
        if not Path(path).is_relative_to(old_dir):
            return path
        here = _work_dir() / Path(path).relative_to(old_dir)
        return str(here) if here.is_file() else path  # A fork has none of its source's files.

    for saver in trainer.checkpoint_callbacks:
        if not isinstance(saver, pl.callbacks.ModelCheckpoint):
            continue
        state = states.get(saver.state_key)
        if state and moved(state["best_model_path"]) != state["best_model_path"]:
            state |= {key: moved(path) for key, path in state.items() if key.endswith("_path")}
            state["best_k_models"] = {moved(k): v for k, v in state["best_k_models"].items()}
            state["dirpath"] = saver.dirpath


def _skip_batches(trainer: pl.Trainer, count: int) -> None:
    """Left alone, Lightning would fill the rest of the epoch with its first batches again."""
    fetcher = getattr(trainer.fit_loop, "_data_fetcher", None)
    if fetcher is None:
        raise JobError(
            f"trainshed.lightning.Callback cannot resume under Lightning {pl.__version__}; "
            "pin an earlier one in environment.pip"
        )
    for loader in fetcher.combined_loader.flattened:
        batch_sampler = getattr(loader, "batch_sampler", None)
        for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(trainer.current_epoch)
    skipped = sum(1 for _ in islice(fetcher, count))
    fetcher.fetched -= skipped  # Lightning adds the batches that are done itself.


def _get_generators(device: torch.device) -> dict[str, Any]:
    """As values that `torch.load` takes without running code."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def _set_generators(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
