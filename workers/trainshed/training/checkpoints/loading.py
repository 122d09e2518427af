"""Puts stored weights into a model."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from trainshed.torch_private import buffer_slots
from trainshed.training.modules import set_buffer
from trainshed.training.precision import Precision
from trainshed.training.tensors import Rows, is_ordinary, sharded_like
from trainshed_core.errors import JobError


def widen_like(model: nn.Module, stored: dict[str, Any], precision: Precision) -> None:
    """Keep in fp32 the weights that training kept so."""
    trained = [
        parameter
        for name, parameter in model.named_parameters()
        if name in stored and stored[name].dtype == torch.float32
    ]
    precision.keep_in_fp32(trained, [*model.parameters(), *model.buffers()])


def load_weights(
    model: nn.Module,
    stored: dict[str, Any],
    *,
    resumed: bool = False,
    partly: bool = False,
    resized: bool = False,
) -> list[str]:
    """Returns the model's tensors that were not loaded.

    With `partly` it may have other ones too, and with `resized` ones of other shapes.
    """
    stored = dict(stored)
    _prune_like(model, stored)
    if not resized:
        _fit_buffers(model, stored)
    own = model.state_dict()
    for name, tensor in own.items():
        dense = isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor)
        if dense and name in stored and stored[name].shape != tensor.shape:
            if resized:
                del stored[name]
                continue
            shapes = f"{list(stored[name].shape)} in the checkpoint and {list(tensor.shape)}"
            if resumed:
                raise _changed_while_running(f'"{name}" has shape {shapes} in a new model')
            also = "" if partly else " and set init_from.weights_only"
            raise JobError(
                f'init_from: "{name}" has shape {shapes} in this model. Use the same model, or '
                f"give the changed layer a new name{also}"
            )
    for name, value in stored.items():
        if isinstance(value, Rows):
            stored[name] = sharded_like(own.get(name), value)
    missing, unexpected = model.load_state_dict(stored, strict=False)
    if (missing or unexpected) and not (partly and len(missing) < len(own)):
        difference = f"lacks {some_of(missing)} and has {some_of(unexpected)} besides"
        if resumed:
            raise _changed_while_running(f"beside a new model, the checkpoint {difference}")
        raise JobError(
            f"init_from: the checkpoint is of another model. It {difference}. Use the same model; "
            "to train one that shares only some layers with it, set init_from.weights_only"
        )
    return list(missing)


def _prune_like(model: nn.Module, stored: dict[str, Any]) -> None:
    """Where job code pruned a weight with `torch.nn.utils.prune`, make room for its mask."""
    for path, parameter in list(model.named_parameters()):
        is_pruned = f"{path}_orig" in stored and f"{path}_mask" in stored and path not in stored
        if is_pruned and is_ordinary(parameter):
            parent, _, name = path.rpartition(".")
            prune.identity(model.get_submodule(parent), name)


def _fit_buffers(model: nn.Module, stored: dict[str, Any]) -> None:
    """A buffer may get its shape from the data, as those of quantization's observers do."""
    device = next((parameter.device for parameter in model.parameters()), None)
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, value in stored.items():
        parent, _, name = path.rpartition(".")
        module = modules.get(parent)
        if module is None or not isinstance(value, torch.Tensor):
            continue
        if not buffer_slots(module).get(name):
            continue
        if (own := getattr(module, name)) is None:
            set_buffer(model, path, value.to(device, copy=True))
        elif not nn.parameter.is_lazy(own) and own.shape != value.shape:
            set_buffer(model, path, value.to(own, copy=True))


def _changed_while_running(difference: str) -> JobError:
    return JobError(
        f"model: the job cannot go on from its checkpoint: {difference}. A restart builds the "
        "model anew, so the factory must make every layer; freeze those that are to train later"
    )


def some_of(names: list[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(f'"{name}"' for name in names[:5]) + more if names else "nothing"
