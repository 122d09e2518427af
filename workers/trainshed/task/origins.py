"""Watches one forward pass, to learn which operation made the model's predictions.

Values alone cannot tell: a new model's logits often all lie between 0 and 1.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trainshed_core.config.task import Outputs

_MATRIX_LAYERS = {"linear", "bilinear", "embedding", "matmul", "mm", "bmm", "addmm"}
_CONVOLUTIONS = {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}
_TO_PROBABILITIES = {
    *("sigmoid", "hardsigmoid", "special_expit"),
    *("softmax", "special_softmax", "gumbel_softmax"),
}
_TO_LOG_PROBABILITIES = {"log_softmax", "special_log_softmax", "log_sigmoid"}
_MAY_BOUND = {"clamp", "clip", "hardtanh", "exp", "special_ndtr", "erf"}
_VIEWS = {
    *("transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims"),
    *("get", "getitem", "squeeze", "unsqueeze", "view"),  # `get` reads a property, such as `mT`.
}
_SAME_AXES = {"contiguous", "clone", "detach", "to", "float", "double", "dropout", "interpolate"}
_SAME_MEANING = {
    *_VIEWS,
    *_SAME_AXES,
    *("reshape", "flatten", "unflatten", "ravel", "view_as", "reshape_as", "select", "narrow"),
    *("cat", "concat", "stack", "split", "chunk", "unbind", "mean"),
}
_ELEMENTWISE = {
    *_SAME_AXES,
    *_TO_PROBABILITIES,
    *_TO_LOG_PROBABILITIES,
    *("add", "sub", "mul", "div", "truediv", "rmul", "tanh", "relu", "log", "clamp", "batch_norm"),
}


class Origin(NamedTuple):
    outputs: Outputs | None = None
    """`logits` where no sigmoid or softmax came after the last layer with weights. None where one
    did and more arithmetic followed, and where the operations were not seen."""
    feature_axis: int | None = None
    """The axis that holds that layer's features, where it can be followed."""


class Origins(TorchFunctionMode):
    """A context in which each new tensor's `Origin` is noted. It changes no result."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary()

    def of(self, tensor: Tensor) -> Origin:
        origin: Origin = self._origins.get(tensor, Origin())
        return origin

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        name = getattr(func, "__name__", "").strip("_")
        # Compiled code calls operators of `torch.ops`, and its own kernels reuse `out` unseen.
        is_opaque = hasattr(func, "namespace") or "out" in (kwargs or ())
        for tensor in _tensors(args[:1] if name == "setitem" else [result]):
            if is_opaque:
                self._origins[tensor] = Origin()
            elif inputs := list(_tensors([*args, *(kwargs or {}).values()])):
                self._note(name, inputs, tensor)
        return result

    def _note(self, name: str, inputs: list[Tensor], result: Tensor) -> None:
        seen = [self._origins[each].outputs for each in inputs if each in self._origins]
        if name in _SAME_MEANING and not seen:
            return
        if name in _MATRIX_LAYERS | _CONVOLUTIONS:
            # A product of probabilities alone, as in a mixture of experts, has no weights.
            mixes = len(seen) == len(inputs) and "logits" not in seen
            axis = 1 if name in _CONVOLUTIONS else result.ndim - 1
            self._origins[result] = Origin(None if mixes else "logits", axis)
            return
        axis_before = self.of(inputs[0]).feature_axis
        self._origins[result] = Origin(
            _outputs_after(name, set(seen)), _axis_after(name, axis_before, inputs[0], result)
        )


def _outputs_after(name: str, before: set[Outputs | None]) -> Outputs | None:
    if name in _TO_PROBABILITIES or (name == "exp" and before == {"log_probabilities"}):
        return "probabilities"
    if name in _TO_LOG_PROBABILITIES or (name == "log" and before == {"probabilities"}):
        return "log_probabilities"
    if name in ("clamp", "clip") and before == {"probabilities"}:
        return "probabilities"
    if name in _SAME_MEANING and len(before) == 1:
        return before.pop()
    if name == "logit" or (before <= {"logits"} and name not in _MAY_BOUND):
        return "logits"
    return None


def _axis_after(name: str, axis: int | None, source: Tensor, result: Tensor) -> int | None:
    is_dense = all(t.layout == torch.strided and not t.is_nested for t in (source, result))
    if axis is None or not is_dense or axis >= source.ndim:
        return None
    if name in _VIEWS:
        wanted = source.shape[axis], source.stride(axis)
        axes = list(zip(result.shape, result.stride(), strict=True))
        return axes.index(wanted) if axes.count(wanted) == 1 else None
    return axis if name in _ELEMENTWISE and result.ndim == source.ndim else None


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from (item for item in value if isinstance(item, Tensor))
