"""Whether targets are classes or numbers, and whether an array's labels are in range."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainshed.data.request import Request
from trainshed_core.errors import JobError, did_you_mean

MAX_CLASSES = 1_000_000
_SIGNS = ("-1", "1")
_CLASS_EVALUATORS = ("accuracy", "top_k_accuracy", "binary_accuracy", "f1", "auroc", "perplexity")
_NUMBER_EVALUATORS = ("mae", "rmse", "r2", "coverage")
_FEW = 20


@dataclass(frozen=True, slots=True)
class Targets:
    values: NDArray[Any]
    where: str
    """The config field and the file, for messages."""

    def error(self, wrong: NDArray[np.bool_], problem: str) -> JobError:
        """About the first of the values that `wrong` marks."""
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        value = self.values[place].item()
        return JobError(f"{self.where}: row {place[0]} has the label {value!r}, {problem}")


def are_classes(values: NDArray[Any], request: Request, marked: bool | None) -> bool | None:
    """Whether these numbers name classes. None where they may as well be amounts.

    The config's task or loss decides, else its evaluators, else the values. `marked` is what the
    file says, if anything: integers and leading zeros mark classes, and floats mark amounts.
    """
    whole = values.dtype.kind != "f" or bool((values == np.round(values)).all())
    if request.task != "auto":
        # Binary cross-entropy also takes probabilities.
        return request.task == "classification" and (whole or request.loss != "bce_with_logits")
    evaluators = {evaluator.type for evaluator in request.config.evaluators}
    if evaluators.intersection(_CLASS_EVALUATORS):
        return marked is not False  # Floats may be soft labels, or feed a loss that needs floats.
    if not whole or evaluators.intersection(_NUMBER_EVALUATORS):
        return False
    if marked is not None:
        return marked
    unique = np.unique(values)
    numbered = unique[0] in (0, 1) and unique[-1] - unique[0] == len(unique) - 1
    if len(unique) <= 2 or (numbered and len(unique) <= _FEW):
        return True
    return None if numbered or len(unique) <= _FEW else False


def describe(
    train: Targets, others: list[Targets], request: Request
) -> tuple[int | None, tuple[str, ...] | None]:
    """How many outputs a model needs for these targets, and the classes if they are classes."""
    values = train.values
    if values.dtype.kind == "U":
        if request.task == "regression":
            raise JobError(f"{train.where}: the targets are text, but the job needs numbers")
        names = tuple(np.unique(values).tolist())
        return len(names), names
    if not _are_labels(values, request):
        return math.prod(values.shape[1:]), None
    if request.loss in ("hinge", "bce_with_logits") and np.isin(values, (-1, 1)).all():
        return 2, _SIGNS if (values == -1).any() else ("0", "1")
    # A model of the job's own may have outputs for classes that only the validation rows show.
    seen = [train] if request.builtin_model else [train, *others]
    top = max(int(each.values.max()) for each in seen if each.values.dtype.kind != "U")
    if request.loss in ("python", "model", "composite") and not request.builtin_model:
        if top >= MAX_CLASSES or (values[values != -100] < 0).any():
            return None, None
    elif top >= MAX_CLASSES:
        raise train.error(
            values == values.max(),
            f"and labels stop below {MAX_CLASSES:,}. For numbers to predict, set the loss to `mse`",
        )
    if top == request.ignore_index:
        top = int(values[values != top].max(initial=0))
    given = getattr(request.config.model, "outputs", None) or 0
    count = 2 if request.loss == "bce_with_logits" else max(top + 1, given, 2)
    return count, tuple(map(str, range(count)))


def encode(targets: Targets, classes: tuple[str, ...] | None, request: Request) -> NDArray[Any]:
    """The targets as the loss takes them: int64 class indices, or float32."""
    values = targets.values
    if classes is None:
        if values.dtype.kind == "U":
            raise JobError(f"{targets.where}: the targets are text, but the job needs numbers")
        as_given = request.task == "auto" and request.loss in ("python", "model", "composite")
        whole = as_given and values.dtype.kind in "iu" and not request.builtin_model
        return values.astype(np.int64 if whole else np.float32, copy=False)
    if values.dtype.kind == "U":
        indices = _indices_of_names(targets, classes)
    elif classes == _SIGNS:
        if (wrong := ~np.isin(values, (-1, 0, 1))).any():
            raise targets.error(wrong, "but the classes are -1 and 1")
        indices = (values == 1).astype(np.int64)
    else:
        check_labels(targets, len(classes), request)
        indices = values.astype(np.int64, copy=False)
    return indices[:, 0] if indices.shape[1:] == (1,) else indices


def check_labels(targets: Targets, count: int, request: Request) -> None:
    """Refuse what is not the index of one of `count` classes."""
    values = targets.values
    if values.dtype.kind == "f" and (wrong := values != np.round(values)).any():
        raise targets.error(
            wrong, "which is not a class index. For numbers to predict, set the loss to `mse`"
        )
    wrong = (values < 0) | (values >= count)
    if (wrong := wrong & (values != request.ignore_index)).any():
        raise targets.error(
            wrong,
            f"which is out of range: the classes are 0 to {count - 1}. Correct the label, or, for "
            "numbers to predict, set the loss to `mse`",
        )


def _are_labels(values: NDArray[Any], request: Request) -> bool:
    """Whether each value is a class index. Several to a row may be soft or yes-or-no labels."""
    are_integers = values.dtype.kind != "f"
    if not are_classes(values, request, marked=are_integers):
        return False
    if math.prod(values.shape[1:]) == 1:
        return True
    if not are_integers or request.loss in ("bce_with_logits", "hinge") or request.builtin_model:
        return False
    one_hot = values.ndim == 2 and values.min() == 0 and bool((values.sum(axis=1) == 1).all())
    return not one_hot


def _indices_of_names(targets: Targets, classes: tuple[str, ...]) -> NDArray[np.int64]:
    names, inverse = np.unique(targets.values, return_inverse=True)
    known = {name: index for index, name in enumerate(classes)}
    for name in names.tolist():
        if name not in known:
            raise targets.error(
                targets.values == name,
                f"which is not a class of the training rows{did_you_mean(name, classes)}",
            )
    return np.array([known[name] for name in names.tolist()], dtype=np.int64)[inverse]
