"""What a checkpoint's files hold, and how they are read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trainshed.training.checkpoints.formats import upgraded
from trainshed.training.packing import copied, unpack
from trainshed.training.tensors import Rows, StoredRows, is_ordinary
from trainshed_core.tensor_files import (
    MODEL,
    Index,
    LocalFolder,
    TensorInfo,
    lay_out,
    plain_name,
    rank_of_shard,
    read_index,
)

STATE = "state"
"""All but the model's weights: the train state, the optimizers, and rank 0's own state."""
RANK_STATE = "rank-{}"
"""The own state of each further rank, which writes it itself."""
TRAINING = "training"
"""The weights that train, where they may be other than the delivered ones."""

_FITTED = "trainshed.fitted"


@dataclass(frozen=True, slots=True)
class Weights:
    """A model's `state_dict`, sorted by how it is stored."""

    tensors: dict[str, Any]
    tied: dict[str, str]
    """Each further name of a tensor, with the name that it is stored under."""
    extras: dict[str, Any]
    """What modules keep in their `state_dict` that is not a dense tensor."""

    def metadata(self, fitted: dict[str, Any]) -> dict[str, str]:
        return {**self.tied, "format": "pt", _FITTED: json.dumps(fitted)}

    def by_every_name(self) -> dict[str, Any]:
        tied = {name: self.tensors[kept] for name, kept in self.tied.items()}
        return self.tensors | tied | self.extras


def weights_of(model: nn.Module) -> Weights:
    """Its very tensors. Tied weights are kept once, as `safetensors` needs them to be."""
    state = model.state_dict(keep_vars=True)
    weights = Weights({}, _tied_names(state), {})
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.is_sparse:
            weights.extras[name] = copied(value, f"the model's state_dict()[{name!r}]")
        elif name not in weights.tied:
            weights.tensors[name] = value
    return weights


def _tied_names(state: Mapping[str, Any]) -> dict[str, str]:
    """Each further name of a tensor, with its first: the one that `named_parameters()` gives."""
    first: dict[object, str] = {}
    tied = {}
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and not tensor.is_sparse:
            place = is_ordinary(tensor) and tensor.data_ptr()
            key = (place, tensor.shape, tensor.stride()) if place else id(tensor)
            if (kept := first.setdefault(key, name)) != name:
                tied[name] = kept
    return tied


class Checkpoint:
    """A checkpoint's folder. No file is read whole, and other ranks' shards need not be there."""

    def __init__(self, folder: str) -> None:
        self._folder = LocalFolder(Path(folder))
        self._model = self._index(MODEL)

    @property
    def fitted(self) -> dict[str, Any] | None:
        return json.loads(self._model.metadata.get(_FITTED, "null"))  # type: ignore[no-any-return]

    @cached_property
    def state(self) -> dict[str, Any]:
        """In today's format, whichever it was written in."""
        return upgraded(unpack(self._tensors(STATE)))

    @property
    def has_state(self) -> bool:
        return self._folder.has(STATE)

    def rank_state(self, rank: int) -> dict[str, Any] | None:
        """None for a rank that the checkpoint's gang did not have."""
        if rank < len(self.state["ranks"]):
            return self.state["ranks"][rank]  # type: ignore[no-any-return]
        stem = RANK_STATE.format(rank)
        return unpack(self._tensors(stem)) if self._folder.has(stem) else None

    def weights(self) -> Weights:
        """Those that the checkpoint delivers."""
        return self._weights(MODEL, self.state["extras"] if self.has_state else {})

    def training_weights(self) -> Weights:
        stem = TRAINING if self._folder.has(TRAINING) else MODEL
        return self._weights(stem, self.state["training"])

    def _weights(self, stem: str, extras: dict[str, Any]) -> Weights:
        tensors = self._tensors(stem)
        metadata = (self._model if stem == MODEL else self._index(stem)).metadata
        return Weights(
            tensors, {n: kept for n, kept in metadata.items() if kept in tensors}, extras
        )

    def _index(self, stem: str) -> Index:
        return read_index(stem, self._folder.sizes, self._folder.read)

    def _tensors(self, stem: str) -> dict[str, Rows]:
        """Mapped into memory, but for those that were sharded."""
        mapped = cache(lambda name: safetensors.torch.load_file(self._folder.path / name))
        if plain_name(stem) in self._folder.sizes:
            return dict(mapped(plain_name(stem)))
        tensors: dict[str, Rows] = {}
        for name, info in self._index(stem).tensors.items():
            dtype = _type_named(info.dtype)
            if not info.pieces:
                tensors[name] = torch.empty(info.shape, dtype=dtype)
            elif rank_of_shard(file := info.pieces[0][1].file) is None:
                tensors[name] = mapped(file)[name]
            else:
                tensors[name] = StoredRows(torch.Size(info.shape), dtype, partial(self._rows, info))
        return tensors

    def _rows(self, info: TensorInfo, first: int, end: int) -> Tensor:
        rows = torch.empty([end - first, *info.shape[1:]], dtype=_type_named(info.dtype))
        begin = first * info.size // info.shape[0]
        for start, span in info.pieces:
            low, high = max(start, begin), min(start + span.size, begin + rows.nbytes)
            if low < high:
                place = rows.view(-1).view(torch.uint8).numpy().data[low - begin : high - begin]
                with (self._folder.path / span.file).open("rb") as file:
                    file.seek(span.offset + low - start)
                    if file.readinto(place) != len(place):
                        raise OSError(f"{span.file} is shorter than its index says")
        return rows


@cache
def _type_named(name: str) -> torch.dtype:
    header, _ = lay_out(Index({}, {"x": TensorInfo(name, [0], 0)}))
    return safetensors.torch.load(header)["x"].dtype
