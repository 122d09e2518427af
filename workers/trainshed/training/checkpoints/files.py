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

from trainshed.training.checkpoints.formats import upgraded
from trainshed.training.packing import Tensors, copied, unpack
from trainshed.training.tensors import gather_full, is_ordinary
from trainshed_core.protocol import MODEL_FILE

STATE_FILE = "state.safetensors"
"""All but the delivered weights: the train state, the optimizers, and rank 0's own state."""
RANK_FILE = "rank-{}.safetensors"
"""The own state of each further rank, which writes it itself."""

_FITTED = "trainshed.fitted"


@dataclass(frozen=True, slots=True)
class Weights:
    """A copy of a model's `state_dict`. Only rank 0's has tensors."""

    tensors: Tensors
    tied: dict[str, str]
    """Each further name of a tensor, with the name that it is stored under."""
    extras: dict[str, Any]
    """What modules keep in their `state_dict` that is not a dense tensor."""

    def metadata(self, fitted: dict[str, Any]) -> dict[str, str]:
        return {**self.tied, "format": "pt", _FITTED: json.dumps(fitted)}

    def by_every_name(self) -> dict[str, Any]:
        tied = {name: self.tensors[kept] for name, kept in self.tied.items()}
        return self.tensors | tied | self.extras


def snapshot_weights(model: nn.Module, rank: int) -> Weights:
    """Every rank must call it. Tied weights are kept once, as `safetensors` needs them to be."""
    state = model.state_dict(keep_vars=True)
    weights = Weights({}, _tied_names(state), {})
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            weights.extras[name] = copied(value, f"the model's state_dict()[{name!r}]")
        elif name not in weights.tied and (copy := gather_full(value, rank)) is not None:
            (weights.extras if copy.is_sparse else weights.tensors)[name] = copy
    return weights


def _tied_names(state: Mapping[str, Any]) -> dict[str, str]:
    """Each further name of a tensor, with its first: the one that `named_parameters()` gives."""
    first: dict[object, str] = {}
    tied = {}
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            place = is_ordinary(tensor) and tensor.data_ptr()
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
        """In today's format, whichever it was written in."""
        return upgraded(unpack(load_file(self._folder / STATE_FILE)))

    def rank_state(self, rank: int) -> dict[str, Any] | None:
        """None for a rank that the checkpoint's gang did not have."""
        if rank < len(self.state["ranks"]):
            return self.state["ranks"][rank]  # type: ignore[no-any-return]
        file = self._folder / RANK_FILE.format(rank)
        return unpack(load_file(file)) if file.exists() else None

    def weights(self) -> Weights:
        """Those that the checkpoint delivers."""
        tensors = load_file(self._folder / MODEL_FILE)
        tied = {name: kept for name, kept in self._metadata.items() if kept in tensors}
        return Weights(tensors, tied, self.state["extras"] if self.has_state else {})

    @property
    def has_state(self) -> bool:
        return (self._folder / STATE_FILE).exists()
