"""`Callback`: live curves, checkpoints, pause and resume for a Hugging Face `Trainer`."""

import shutil
import sys
from contextlib import suppress
from functools import wraps
from itertools import takewhile
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainshed.script import calls
from trainshed_core.errors import JobError

_OPERATIONS = {"eval": "validation", "test": "evaluation"}
"""By the prefix that the `Trainer` gives a metric."""


class Callback(TrainerCallback):
    """Give it to the `Trainer` of one `train`. Outside a job it does nothing.

    What the trainer logs becomes series, its checkpoints become the job's, and `train` goes on from
    the job's checkpoint if it has one.
    """

    _has_trained = False

    def __init__(self) -> None:
        self._takes_checkpoints = False
        self._is_due = False
        self._saved_step = 0
        self._was_complete = False
        self._is_ours = False
        """Whether the coming save is one that the trainer's own schedule would not have made."""
        if folder := calls.restored():
            _resume_train_from(folder)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if calls.session is None:
            return
        if Callback._has_trained:
            raise JobError(
                "trainshed.transformers.Callback: a job has one line of checkpoints, so only one "
                "`train` may have this callback; run each as a job of its own"
            )
        Callback._has_trained = True
        calls.set_total_iterations(max(state.max_steps, 0))
        self._saved_step = state.global_step
        self._was_complete = state.global_step >= state.max_steps
        self._takes_checkpoints = not (args.save_only_model or self._was_complete)
        if args.save_only_model and state.is_world_process_zero:
            why = "save_only_model leaves out the optimizer, so this job cannot pause or resume"
            print(f"trainshed: {why}", file=sys.stderr)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._takes_checkpoints = self._was_complete = False

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._was_complete:  # Resumed at `max_steps`, the trainer would make one more update.
            parts["optimizer"].zero_grad(set_to_none=True)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        # The trainer has averaged over the ranks already.
        if self._was_complete or not state.is_world_process_zero:
            return
        iteration, epoch = _place(state)
        for key, value in (logs or {}).items():
            prefix, _underscore, rest = key.partition("_")
            operation = _OPERATIONS.get(prefix) if rest else None
            if operation == "validation" and _is_logged_again(key, state):
                # It may be of other weights or rows, and must not blur the result.
                operation = "evaluation"
            if isinstance(value, Real) and key != "epoch":
                name, operation = (rest, operation) if operation else (key, "training")
                calls.log(name, value, iteration=iteration, epoch=epoch, operation=operation)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._ask(state)
        # An epoch's own evaluation is still to come, and a resumed job would skip it.
        if not (control.should_training_stop or _ends_an_epoch(state)):
            self._save_if_due(control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._takes_checkpoints and control.should_training_stop:
            self._is_due |= state.global_step > self._saved_step
        self._save_if_due(control)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.global_step:
            self._ask(state)
            self._save_if_due(control)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not self._takes_checkpoints:
            return
        saved = Path(args.output_dir or "", f"checkpoint-{state.global_step}")
        iteration, epoch = _place(state)
        if Path(state.best_model_checkpoint or "") == saved and args.load_best_model_at_end:
            self._is_ours = False  # The trainer will look for it there.
        # No rank gets into the block before all have written their files.
        with calls.checkpoint(iteration, epoch=epoch) as folder:
            if state.is_local_process_zero:
                for file in [path for path in saved.rglob("*") if path.is_file()]:
                    target = folder / file.relative_to(saved)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with suppress(FileNotFoundError):  # Another node shares the folder, and has it.
                        (shutil.move if self._is_ours else shutil.copyfile)(file, target)
        if self._is_ours and state.is_local_process_zero:
            shutil.rmtree(saved, ignore_errors=True)
        self._is_due = self._is_ours = False
        self._saved_step = state.global_step

    def _ask(self, state: TrainerState) -> None:
        if self._takes_checkpoints:
            iteration, epoch = _place(state)
            self._is_due |= calls.checkpoint_due(iteration, epoch=epoch)

    def _save_if_due(self, control: TrainerControl) -> None:
        if self._is_due and not control.should_save:
            control.should_save = self._is_ours = True


def _place(state: TrainerState) -> tuple[int, int]:
    """The iteration and epoch of the last update."""
    epoch = int(state.epoch or 0)
    return max(state.global_step - 1, 0), max(epoch - 1, 0) if _ends_an_epoch(state) else epoch


def _is_logged_again(key: str, state: TrainerState) -> bool:
    """Whether the entry that the trainer has just logged is not this update's first with `key`."""
    entries = takewhile(lambda e: e.get("step") == state.global_step, reversed(state.log_history))
    return sum(key in entry for entry in entries) > 1


def _ends_an_epoch(state: TrainerState) -> bool:
    return float(state.epoch or 0).is_integer()


def _resume_train_from(folder: Path) -> None:
    """The trainer loads its checkpoint before it calls any hook, so only `train` can be told."""
    train = Trainer.train

    @wraps(train)
    def resuming_train(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Callback) for each in trainer.callback_handler.callbacks):
            kwargs.pop("resume_from_checkpoint", None)
            args = (str(folder), *args[1:])
        return train(trainer, *args, **kwargs)

    Trainer.train = resuming_train
