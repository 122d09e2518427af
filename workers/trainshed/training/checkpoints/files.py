"""What a checkpoint's files hold, and how they are read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from trainshed.training.packing import Tensors, unpack
from trainshed.training.sync.base import Sync
from trainshed_core.errors import JobError
from trainshed_core.protocol import MODEL_FILE

STATE_FILE = "state.safetensors"
"""All but the weights: the position, the optimizer, and each rank's own state."""
FORMAT = 1

_FITTED = "trainshed.fitted"


@dataclass(frozen=True, slots=True)
class Weights:
    tensors: Tensors
    metadata: dict[str, str]
    extras: dict[str, Any]
    """What modules keep in their `state_dict` that is not a dense tensor."""


def snapshot_weights(model: nn.Module, sync: Sync, fitted: dict[str, Any]) -> Weights:
    """Every rank must call it, and rank 0 gets the copy.

    Tied weights are stored once, as `safetensors.torch.load_model` needs them to be.
    """
    state = model.state_dict(keep_vars=True)
    tied = _tied_names(state)
    weights = Weights({}, {**tied, "format": "pt", _FITTED: json.dumps(fitted)}, {})
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            weights.extras[name] = value
        elif name not in tied and (copy := sync.whole(value)) is not None:
            (weights.extras if copy.is_sparse else weights.tensors)[name] = copy
    return weights


def _tied_names(state: Mapping[str, Any]) -> dict[str, str]:
    """Each further name of a tensor, with its first: the one that `named_parameters()` gives."""
    first: dict[object, str] = {}
    tied = {}
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            in_memory = type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_sparse
            place = in_memory and tensor.data_ptr()
            key = (place, tensor.shape, tensor.stride()) if place else id(tensor)
            if (kept := first.setdefault(key, name)) != name:
                tied[name] = kept
    return tied


class Checkpoint:
    """A checkpoint's folder. Its files are mapped into memory, not read whole."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        with safe_open(self._folder / MODEL_FILE, "pt") as file:
            self._metadata: dict[str, str] = file.metadata() or {}

    @property
    def fitted(self) -> dict[str, Any] | None:
        return json.loads(self._metadata.get(_FITTED, "null"))  # type: ignore[no-any-return]

    @cached_property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = unpack(load_file(self._folder / STATE_FILE))
        if state["format"] > FORMAT:
            raise JobError("a newer Trainshed wrote this checkpoint; upgrade the worker nodes")
        return state

    def load_weights(self, model: nn.Module, *, partly: bool, resized: bool = False) -> list[str]:
        """Returns the model's tensors that were not loaded.

        With `partly` it may have other ones too, and with `resized` ones of other shapes.
        """
        stored: dict[str, Any] = load_file(self._folder / MODEL_FILE)
        stored |= {name: stored[kept] for name, kept in self._metadata.items() if kept in stored}
        own = model.state_dict()
        if own.keys() - stored.keys() and (self._folder / STATE_FILE).exists():
            stored |= self.state["extras"]
        for name, tensor in own.items():
            dense = isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor)
            if dense and name in stored and stored[name].shape != tensor.shape:
                if resized:
                    del stored[name]
                    continue
                also = "" if partly else " and set init_from.weights_only"
                raise JobError(
                    f'init_from: "{name}" has shape {list(stored[name].shape)} in the checkpoint '
                    f"and {list(tensor.shape)} in this model. Use the same model, or give the "
                    f"changed layer a new name{also}"
                )
        missing, unexpected = model.load_state_dict(stored, strict=False)
        if (missing or unexpected) and not (partly and len(missing) < len(own)):
            raise JobError(
                f"init_from: the checkpoint is of another model. It lacks {_some(missing)} and has "
                f"{_some(unexpected)} besides. Use the same model; to train one that shares only "
                "some layers with it, set init_from.weights_only"
            )
        return list(missing)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(f'"{name}"' for name in names[:5]) + more if names else "nothing"
