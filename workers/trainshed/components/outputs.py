"""Finds the predictions and the losses in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainshed.data.base import Batch
from trainshed_core.errors import JobError


def fields_of(output: Any) -> Mapping[str, Any]:
    """The named parts of a mapping, a named tuple or an object. A tensor or tuple has none."""
    if isinstance(output, Tensor):
        return {}
    if isinstance(output, Mapping):
        return output
    names = getattr(output, "_fields", None) or getattr(output, "__dataclass_fields__", None)
    if names:
        return {name: getattr(output, name) for name in names}
    return getattr(output, "__dict__", {})


def find_predictions(output: Any) -> Tensor | None:
    """The output itself, its `logits`, a tuple's first array or a mapping's only one."""
    if isinstance(output, Tensor):
        return output
    fields = fields_of(output)
    if isinstance(logits := fields.get("logits"), Tensor):
        return logits
    if isinstance(output, tuple | list):
        return next(filter(_is_array, output), None)
    arrays = [value for name, value in fields.items() if name != "loss" and _is_array(value)]
    return arrays[0] if len(arrays) == 1 else None


def predictions_of(output: Any, batch: Batch) -> Tensor:
    """As `find_predictions`, where there must be some, and with an axis for the rows."""
    predictions = find_predictions(output)
    if predictions is None:
        raise JobError(
            f"model: it returned {describe(output)}, with no predictions that can be told apart; "
            "return a tensor, or a mapping that has `logits`"
        )
    return with_row_axis(predictions, batch)


def with_row_axis(predictions: Tensor, batch: Batch) -> Tensor:
    """Put back the axis that a model's `squeeze()` takes from a batch of one row."""
    if batch.rows != 1 or predictions.shape[:1] == (1,):
        return predictions
    is_flattened = isinstance(batch.target, Tensor) and batch.target.shape[:1] != (1,)
    return predictions if is_flattened else predictions[None]


def find_losses(output: Any) -> dict[str, Tensor]:
    """The output's `loss` first, if it has one, then its other single numbers by name."""
    if isinstance(output, Tensor):
        return {"loss": output} if output.ndim == 0 else {}
    fields = fields_of(output)
    if has_trailing_loss(output):
        return {"loss": next(filter(_is_number, output))}
    if not fields:
        return find_losses(output[0]) if isinstance(output, tuple | list) and output else {}

    total = fields.get("loss")
    if isinstance(total, Mapping):
        return find_losses(total)
    losses = {"loss": total} if isinstance(total, Tensor) else {}
    for name in sorted(fields, key=str):
        value = fields[name]
        if _is_number(value) and name != "loss_weight":
            losses[str(name)] = value
    return losses


def has_trailing_loss(output: Any) -> bool:
    """Whether the output is a plain tuple such as `(logits, loss)`, with one single number."""
    if not isinstance(output, tuple | list) or fields_of(output) or not output:
        return False
    return not find_losses(output[0]) and sum(map(_is_number, output)) == 1


def describe(value: Any) -> str:
    """What kind of thing `value` is, for an error message."""
    if value is None:
        return "None"
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    fields = ", ".join(map(str, fields_of(value)))
    return f"a {type(value).__name__}" + (f" with {fields}" if fields else "")


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0
