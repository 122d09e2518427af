"""Resolves a job's task once, from the first output of its model, and keeps it with the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainshed.components import targets
from trainshed.components.outputs import find_predictions
from trainshed.data.base import Batch, DataInfo
from trainshed.data.ranks import note
from trainshed.task import OF_CLASSES, Task
from trainshed.task.evidence import Evidence, class_names, is_hugging_face
from trainshed.task.origins import Origin, Origins
from trainshed.task.positive import evident_positive, named_positive
from trainshed_core.config import JobConfig, losses
from trainshed_core.config.base import Python
from trainshed_core.config.task import TaskConfig
from trainshed_core.errors import JobError

_KEY = "task"
_STORED_FIELDS = [field.name for field in fields(Task) if field.name != "classes"]
"""The classes are stored by the data."""


class TaskResolver:
    """The loss and the evaluators say what they expect, and then ask for the task by `resolve`.

    It takes no pass of its own through the model or the data, so job code cannot notice it.
    """

    def __init__(
        self,
        config: JobConfig,
        model: nn.Module,
        info: DataInfo,
        *,
        before: dict[str, Any] | None = None,
        fitted: dict[str, Any] | None = None,
        resumed: bool = False,
        scored_by_step: bool = False,
    ) -> None:
        """`before` is what the job's first weights were stored with. The task is added to `fitted`,
        which the job's own checkpoints store. With `scored_by_step`, the outputs are those of a
        step's `validation_step`, and the job's loss says nothing about them.
        """
        self.info, self._scored_by_step = info, scored_by_step
        self._config, self._model, self._resumed = config, model, resumed
        fine_tunes = config.init_from is not None and config.init_from.weights_only
        starts_over = fine_tunes and config.operation == "training" and not resumed
        self._before = {} if starts_over else before or {}
        self._fitted = {} if fitted is None else fitted
        self._fitted |= {key: self._before[key] for key in self._before if key.startswith(_KEY)}
        self._predates_tasks = bool(self._before) and _KEY not in self._before
        if not self._predates_tasks:  # A checkpoint may come before the model's first output.
            self._fitted.setdefault(_KEY, None)
        self._tasks: dict[str, Task] = {}
        self._loss_functions: dict[str, Any] = {}
        self._scored_as: set[str] = set()
        if self._before.get("labelled") and config.loss is None:  # As version 0.1.0 stored it.
            self._scored_as.add("multiclass")
        name = config.data.positive_class if config.data else None
        self._positive = None if name is None else named_positive(name, info.classes)
        is_known = not isinstance(config.model, Python) or is_hugging_face(model)
        self._gives_logits = is_known and not scored_by_step
        is_settled = self._gives_logits or (resumed and self._before.get(_KEY))
        self._origins = None if is_settled else Origins()
        self._squashes_in_eval_mode = False
        """True from such an output until the first one in training mode has been seen."""

    def expect_loss(self, function: Any, term: losses.CompositeTerm | None = None) -> None:
        """Note what a `python` loss's factory made. Torch's own losses say what they take."""
        self._loss_functions[_key_of(term)] = function
        if term is None or term is self._main_term():
            self._loss_functions[_KEY] = function

    def expect_classes(self, kind: str = "classes") -> None:
        """Note that an evaluator scores classes, and of which kind of task if only one will do."""
        self._scored_as.add(kind)

    @property
    def watches(self) -> bool:
        """Whether the model's next forward pass must run uncompiled, inside `watching`."""
        if self._origins is None:
            return False
        return _KEY not in self._tasks or (self._squashes_in_eval_mode and self._model.training)

    @property
    def task(self) -> Task | None:
        """The job's task. None until the model has given an output."""
        return self._tasks.get(_KEY)

    def watching(self) -> AbstractContextManager[Any]:
        return self._origins if self._origins is not None and self.watches else nullcontext()

    def resolve(self, output: Any, batch: Batch, term: losses.CompositeTerm | None = None) -> Task:
        """The job's task, or that of a composite loss's term, given its own output and target.

        Before the model has given any, `output` may be None. That settles nothing.
        """
        key = _key_of(term)
        if (task := self._tasks.get(key)) is None:
            with torch.no_grad():
                task = self._infer(key, output, batch, term)
            is_inference = self._config.operation == "inference"
            if is_inference:
                task = replace(task, loss=None)
            if output is not None and (is_inference or _has_labels(batch, task)):
                self._settle(key, task, output)
        if key != _KEY or not self._model.training:
            return task
        if self._squashes_in_eval_mode and output is not None:
            self._squashes_in_eval_mode = False
            if self._origin_of(output).outputs == "logits":
                self._store(key, task := replace(task, logits_in_training=True))
                note("Task: in training mode, the outputs are logits")
        return replace(task, outputs="logits") if task.logits_in_training else task

    def _origin_of(self, output: Any) -> Origin:
        predictions = find_predictions(output)
        if self._origins is not None and predictions is not None:
            return self._origins.of(predictions)
        return Origin("logits") if self._gives_logits else Origin()

    def check_ranks(self, gather: Callable[[Any], list[Any]]) -> None:
        """Fail if the ranks' first batches led them to different readings. Every rank calls it."""
        tasks = [task for task in gather(self._fitted.get(_KEY)) if task]
        # Without evaluators of classes, the kind matters only to predictions, which use rank 0's.
        of_scores = ("kind", "outputs", "class_axis") if self._scored_as else ()
        for key in (*of_scores, "label_shift"):
            if len(found := {str(task[key]) for task in tasks if task[key] is not None}) > 1:
                raise JobError(
                    f"task.{key}: the first batches suggest {' and '.join(sorted(found))} "
                    "on different devices; set it to the right one"
                )

    def _infer(
        self, key: str, output: Any, batch: Batch, term: losses.CompositeTerm | None
    ) -> Task:
        config, stored = self._config, self._stored(key)
        if self._resumed and stored:
            return stored
        settings, is_main = config.task, key == _KEY
        loss = term.loss if term and not is_main else self._main_loss()
        evidence = Evidence(
            settings if is_main else TaskConfig(),
            stored,
            predates_tasks=self._predates_tasks,
            is_training=config.operation == "training",
            # A composite's terms may each have classes of their own.
            classes=self.info.classes if is_main else None,
            loss="step" if self._scored_by_step else getattr(loss or config.loss, "type", None),
            loss_function=self._loss_functions.get(key),
            ignore_index=self._ignore_index(loss or losses.main_loss(config.loss), key, stored),
            scored_as=frozenset(self._scored_as if is_main else ()),
            expects_probabilities=not all(
                getattr(e, "from_logits", True) for e in config.evaluators
            ),
            model=self._model,
            output=output,
            origin=self._origin_of(output),
            batch=batch,
        )
        task = evidence.task()
        if is_main:
            return self._with_positive(task, evidence)
        if (main := self.task) and main.kind == task.kind and term and _has_jobs_target(term):
            task = replace(task, positive_class=main.positive_class, output_class=main.output_class)
        # The config describes the job's own predictions. Of a term's, it settles what is open.
        given = settings.model_dump(include={"outputs", "class_axis", "label_shift"})
        return replace(task, **{k: v for k, v in given.items() if getattr(task, k) is None})

    def _stored(self, key: str) -> Task | None:
        if (values := self._before.get(key)) is None:
            return None
        task = Task(**{name: values[name] for name in _STORED_FIELDS if name in values})
        return (
            replace(task, classes=class_names(task.kind, self.info.classes))
            if key == _KEY
            else task
        )

    def _main_term(self) -> losses.CompositeTerm | None:
        """Of a composite loss, the first term that compares the job's predictions and target."""
        loss = self._config.loss
        terms = loss.terms if isinstance(loss, losses.Composite) else []
        on_data = (term for term in terms if not isinstance(term.loss, losses.Penalty))
        return next((term for term in on_data if _key_of(term) == _KEY), None)

    def _main_loss(self) -> losses.TermLoss | None:
        loss = self._config.loss
        if isinstance(loss, losses.Composite):
            return term.loss if (term := self._main_term()) else None
        return loss

    def _ignore_index(self, loss: losses.TermLoss | None, key: str, stored: Task | None) -> int:
        function = self._loss_functions.get(key, loss)
        of_loss = getattr(function, "ignore_index", None)
        if isinstance(of_loss, int) and of_loss != targets.MASKED:
            return of_loss
        if self._config.task.ignore_index is not None:
            return self._config.task.ignore_index
        return stored.ignore_index if stored and of_loss is None else targets.MASKED

    def _with_positive(self, task: Task, evidence: Evidence) -> Task:
        classes, positive, stored = task.classes, self._positive, evidence.stored
        if positive is not None and task.kind not in ("binary", "multiclass"):
            raise JobError(
                f"data.positive_class: it chooses one of two classes, and the task is {task.kind}; "
                "leave it out"
            )
        output_class = stored.output_class if stored else 1
        is_new = self._config.operation == "training" and not (stored or self._predates_tasks)
        # A step, and a model that computes its own loss, are given the labels as they are.
        is_own = task.loss == "model" or self._config.step is not None
        sets_targets = not is_own and isinstance(evidence.batch.target, Tensor)
        if is_new and sets_targets and positive is not None and task.kind == "binary":
            output_class = positive
        if positive is None and stored:
            positive = stored.positive_class
        elif positive is None:
            # A factory numbers its own classes. Other sources sort their names.
            is_sorted = not isinstance(self._config.data, Python) and not self._predates_tasks
            is_open = is_sorted and classes and len(classes) == 2 and task.kind != "multilabel"
            positive = evident_positive(classes or ()) if is_open else 1
        return replace(task, positive_class=positive, output_class=output_class)

    def _store(self, key: str, task: Task) -> None:
        self._tasks[key] = task
        self._fitted[key] = {name: getattr(task, name) for name in _STORED_FIELDS}

    def _settle(self, key: str, task: Task, output: Any) -> None:
        self._store(key, task)
        if key == _KEY and task.kind in OF_CLASSES and not self._model.training:
            squashed = ("probabilities", "log_probabilities")
            self._squashes_in_eval_mode = self._origin_of(output).outputs in squashed
        predictions = find_predictions(output)
        of_term = "" if key == _KEY else f" of {key.partition('/')[2]}"
        note(f"Task{of_term}: {task.summary(0 if predictions is None else predictions.ndim)}")


def _key_of(term: losses.CompositeTerm | None) -> str:
    """A term that looks at a part of its own of the output or the target has a task of its own."""
    if term is None or (term.output in (None, "logits") and _has_jobs_target(term)):
        return _KEY
    return f"{_KEY}/{term.name}"


def _has_jobs_target(term: losses.CompositeTerm) -> bool:
    return term.target in (None, "labels")


def _has_labels(batch: Batch, task: Task) -> bool:
    """False for a batch of sequences that is masked throughout, which shows too little."""
    labels = batch.target
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.shape[1] == 1:
        return True
    return bool((labels[:, 1:].double() != task.ignore_index).any())
