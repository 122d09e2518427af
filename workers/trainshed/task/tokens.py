"""Whether a model of token sequences predicts each position's own label or the next one.

Class names cannot tell on their own: `BartForCausalLM` does not shift its labels, and
`LlavaForConditionalGeneration` does. So a loss that the model returns is asked first.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainshed.components import targets
from trainshed.components.outputs import find_losses, find_predictions
from trainshed.data.base import Batch
from trainshed.task import Task

_CAUSAL = re.compile("CausalLM|LMHeadModel")
_ENOUGH_LABELS = 3
"""Fewer may equal the input tokens by chance."""


def has_token_labels(output: Any, batch: Batch) -> bool:
    """Whether the target is a label for each position, and the output may be scores for each."""
    labels, logits = batch.target, find_predictions(output)
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return False
    return logits is None or logits.ndim == 3


def input_tokens(batch: Batch) -> Tensor | None:
    """The model's input, where that is integers in the shape of the labels."""
    tokens = batch.kwargs.get("input_ids", batch.args[0] if batch.args else None)
    if not (isinstance(tokens, Tensor) and isinstance(batch.target, Tensor)):
        return None
    return tokens if tokens.shape == batch.target.shape and not tokens.is_floating_point() else None


def is_own_loss(output: Any, batch: Batch, reading: Task) -> bool:
    """Whether the loss that the model returned is the cross-entropy of this reading."""
    loss, logits = find_losses(output).get("loss"), find_predictions(output)
    if loss is None or loss.numel() != 1 or logits is None:
        return False
    labels = reading.labels(batch, "loss")
    if labels.is_floating_point() or logits.shape[:-1] != labels.shape or logits.ndim < 2:
        return False
    counted = labels[labels != reading.ignore_index]
    if not ((counted >= 0) & (counted < logits.shape[-1])).all():
        return False
    expected = functional.cross_entropy(
        targets.widened(logits).flatten(0, -2),
        labels.flatten().long(),
        ignore_index=reading.ignore_index,
    )
    tolerance = max(1e-5, 2 * torch.finfo(loss.dtype).eps)
    return bool((loss - expected).abs() <= tolerance * expected.abs())


def proven_shift(output: Any, batch: Batch, ignore_index: int) -> tuple[int, int] | None:
    """The label shift and the prefix tokens, where the model's loss or the labels show them."""
    logits = find_predictions(output)
    prefix = 0 if logits is None else max(logits.shape[1] - batch.target.shape[1], 0)
    matches = [
        (task.label_shift or 0, task.prefix_tokens)
        for task in (
            Task("multiclass", ignore_index=ignore_index),
            Task("multiclass", ignore_index=ignore_index, label_shift=1, prefix_tokens=prefix),
        )
        if is_own_loss(output, batch, task)
    ]
    if len(matches) == 1:
        return matches[0]
    is_next, is_same = (_labels_repeat_tokens(batch, ignore_index, ahead) for ahead in (1, 0))
    return (0, 0) if is_next and not is_same else None


def likely_shift(model: nn.Module, output: Any, batch: Batch, ignore_index: int) -> int | None:
    """The label shift by Hugging Face's conventions. None where they leave it open."""
    logits = find_predictions(output)
    if logits is not None and batch.target.shape[1] not in logits.shape[1:]:
        return 0
    configs = (getattr(module, "config", None) for module in model.modules())
    if any(getattr(config, "is_encoder_decoder", False) is True for config in configs):
        return 0
    is_causal = _is_causal(model) or _is_causal(output)
    wraps_causal = any(map(_is_causal, model.modules()))
    repeats = _labels_repeat_tokens(batch, ignore_index, 0)
    if "labels" not in batch.kwargs:
        return None if repeats and (is_causal or wraps_causal) else 0
    if is_causal or (repeats and (wraps_causal or find_losses(output))):
        return 1
    return None if repeats or (wraps_causal and input_tokens(batch) is None) else 0


def _is_causal(thing: object) -> bool:
    return any(_CAUSAL.search(kind.__name__) for kind in type(thing).__mro__)


def _labels_repeat_tokens(batch: Batch, ignore_index: int, ahead: int) -> bool:
    """Whether each label that counts is the input token `ahead` positions on."""
    if (tokens := input_tokens(batch)) is None:
        return False
    labels, tokens = batch.target[:, : tokens.shape[1] - ahead], tokens[:, ahead:]
    counted = labels != ignore_index
    if ahead and isinstance(mask := batch.kwargs.get("attention_mask"), Tensor):
        # A row's last label may be a token that is no longer part of its input.
        counted &= mask[:, 1:].bool() if mask.shape == batch.target.shape else True
    return bool(counted.sum() >= _ENOUGH_LABELS and (labels == tokens)[counted].all())
