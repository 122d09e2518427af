"""Copies tensors into the bytes of their files, which is all that holds training up."""

import ctypes
import hashlib
import os
import secrets
import weakref
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from msgspec import json
from msgspec.structs import replace
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from trainshed.device.artifacts import sha256_of
from trainshed.training.checkpoints.buffers import Buffer, Buffers
from trainshed.training.tensors import is_ordinary, local_shard, own_rows
from trainshed_core.protocol import AttemptSpec, FileInfo
from trainshed_core.storage import link_or_copy
from trainshed_core.tensor_files import (
    MODEL,
    Index,
    Span,
    TensorInfo,
    index_name,
    lay_out,
    plain_name,
    shard_name,
)

SPLIT_BYTES = 16 << 20
SPLIT_FROZEN_BYTES = 64 << 10
"""A file with less than this in all, and less than that in frozen tensors, is stored plain."""
MIN_SHARD_BYTES = 4 << 20
SHARDS = 16
"""About how many runs the tensors of a large file are cut into, over all ranks."""

_COMPARED_BYTES = 256 << 10


class StagedFile:
    """A file's bytes, which never change. They are in memory until the writer has saved them."""

    def __init__(self, size: int, memory: bytes | Buffer | None, path: Path | None):
        """With both, `path` is where a link to the file stays for as long as this object does."""
        self.size, self._memory, self._path = size, memory, path
        self._sha256: str | None = None

    @classmethod
    def of(cls, data: bytes) -> "StagedFile":
        return cls(len(data), data, None)

    def save(self, folder: Path, name: str) -> FileInfo:
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if self._memory is None:
            assert self._path is not None
            link_or_copy(self._path, target)
            self._sha256 = self._sha256 or sha256_of(target)
        else:
            target.write_bytes(self._memory)
            self._sha256 = self._sha256 or hashlib.sha256(self._memory).hexdigest()
            if self._path is not None:
                link_or_copy(target, self._path)
                weakref.finalize(self, self._path.unlink, missing_ok=True)
                self._memory = None
        return FileInfo(name, self.size, self._sha256)

    @property
    def is_frozen(self) -> bool:
        """Whether it stays on the node, so that saving it again takes only a link."""
        return self._path is not None

    def holds(self, header: bytes, tensors: Sequence[Tensor]) -> bool:
        """Compares every byte: version counters miss `.data`, and checksums miss a swap."""
        if self.size != len(header) + sum(tensor.nbytes for tensor in tensors):
            return False
        if (memory := self._memory) is not None:
            return all(
                bytes(memory[start : start + len(piece)]).startswith(piece)
                for start, piece in _pieces(header, tensors)
            )
        assert self._path is not None
        with suppress(OSError), self._path.open("rb", buffering=0) as file:
            return all(
                os.pread(file.fileno(), len(piece), start).startswith(piece)
                for start, piece in _pieces(header, tensors)
            )
        return False


@dataclass
class Staged:
    """What one rank writes of a file of tensors. It gets its stem when it is saved."""

    rank: int
    plain: StagedFile | None = None
    shards: dict[tuple[str, int | None], StagedFile] = field(default_factory=dict)
    """By key, and by rank where they hold only its rows."""
    index: Index = field(default_factory=Index)
    """The names of its files have `{}` in place of the stem."""

    def files(self, stem: str) -> dict[str, StagedFile]:
        if self.plain:
            return {plain_name(stem): self.plain}
        if not self.shards:
            return {}
        tensors = {
            name: replace(
                t, pieces=[(n, s._replace(file=s.file.format(stem))) for n, s in t.pieces]
            )
            for name, t in self.index.tensors.items()
        }
        text = json.encode(Index(self.index.metadata, tensors))
        files = {shard_name(stem, *key): file for key, file in self.shards.items()}
        return files | {index_name(stem, self.rank): StagedFile.of(text)}


class Stager:
    """Frozen tensors get shards of their own, which are not copied again until they change."""

    def __init__(self, spec: AttemptSpec) -> None:
        self._rank, self._ranks = spec.rank, spec.world_size
        self._work_dir = Path(spec.work_dir)
        self._start = spec.resume_from or spec.init_from
        self._frozen: dict[tuple[str, int | None], StagedFile] = {}
        self.buffers = Buffers()

    def stage(
        self,
        tensors: Mapping[str, Tensor],
        metadata: dict[str, str] | None = None,
        *,
        own: bool = False,
        frozen: Mapping[str, str] | None = None,
        like: Staged | None = None,
    ) -> Staged:
        """Copy this rank's share. Every rank must call it, unless the tensors are its `own`.

        A rank's share is its rows of each sharded tensor; rank 0 has all other tensors too.
        `frozen` names those that are not trained, each with a word for its kind.
        Files of `like` that hold the same bytes are used again.
        """
        frozen = frozen or {}
        rows, whole = self._share(tensors, own)
        staged = Staged(self._rank, index=Index(metadata or {}))
        if not (rows or own or self._rank == 0):
            return staged
        if not rows and _is_small(whole, frozen):
            header, offsets = _lay_out(whole, metadata)
            ordered = [whole[name] for name in offsets]
            is_same = like and like.plain and like.plain.holds(header, ordered)
            staged.plain = (
                like.plain if like and is_same else _copy(header, ordered, None, self.buffers)
            )
            return staged
        for rank, some, count in (None, whole, SHARDS), (self._rank, rows, SHARDS // self._ranks):
            for key, names in _group(some, frozen, max(count, 2)).items():
                self._add_shard(staged, (key, rank), {name: some[name] for name in names}, like)
        return staged

    def _share(
        self, tensors: Mapping[str, Tensor], own: bool
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        rows: dict[str, Tensor] = {}
        whole: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            if not isinstance(tensor, DTensor):
                whole[name] = tensor
            elif tensor.placements == (Shard(0),):
                rows[name] = tensor
            else:
                whole[name] = tensor.detach().full_tensor()  # type: ignore[attr-defined]
        return rows, whole if own or self._rank == 0 else {}

    @torch.no_grad()
    def _add_shard(
        self,
        staged: Staged,
        key: tuple[str, int | None],
        tensors: dict[str, Tensor],
        like: Staged | None,
    ) -> None:
        local = {name: local_shard(tensor) for name, tensor in tensors.items()}
        header, offsets = _lay_out(local)
        ordered = [local[name] for name in offsets]
        is_frozen = not key[0].isdigit()
        earlier = [like and like.shards.get(key), self._last_frozen(key) if is_frozen else None]
        file = next((f for f in earlier if f and f.holds(header, ordered)), None)
        if file is None:
            link = self._work_dir / f".frozen-{secrets.token_hex(8)}" if is_frozen else None
            file = _copy(header, ordered, link, self.buffers)
        staged.shards[key] = file
        if is_frozen:
            self._frozen[key] = file
        for name, tensor in tensors.items():
            info = staged.index.tensors[name] = _describe(tensor)
            if size := local[name].nbytes:
                start = 0 if key[1] is None else own_rows(tensor).start * info.size // len(tensor)
                info.pieces.append((start, Span(shard_name("{}", *key), offsets[name], size)))

    def _last_frozen(self, key: tuple[str, int | None]) -> StagedFile | None:
        """At first, that of the checkpoint which the attempt started from."""
        if key not in self._frozen and self._start:
            path = Path(self._start, shard_name(MODEL, *key))
            return StagedFile(path.stat().st_size, None, path) if path.exists() else None
        return self._frozen.get(key)


def _is_small(tensors: Mapping[str, Tensor], frozen: Container[str]) -> bool:
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
    frozen_bytes = sum(size for name, size in sizes.items() if name in frozen)
    return sum(sizes.values()) < SPLIT_BYTES and frozen_bytes < SPLIT_FROZEN_BYTES


@torch.no_grad()
def _group(
    tensors: Mapping[str, Tensor], frozen: Mapping[str, str], runs: int
) -> dict[str, list[str]]:
    """Cut by size first and by kind second, so that unfreezing a layer moves no other tensor."""
    sizes = {name: local_shard(tensor).nbytes for name, tensor in tensors.items()}
    run_bytes = max(MIN_SHARD_BYTES, -(-sum(sizes.values()) // runs))
    groups, position = defaultdict(list), 0
    for name, size in sizes.items():
        kind = f"-{frozen[name]}" if name in frozen else ""
        groups[f"{position // run_bytes:02d}{kind}"].append(name)
        position += size
    return groups


def _lay_out(
    tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    return lay_out(Index(metadata or {}, {name: _describe(t) for name, t in tensors.items()}))


def _describe(tensor: Tensor) -> TensorInfo:
    return TensorInfo(
        _type_name(tensor.dtype), list(tensor.shape), tensor.numel() * tensor.itemsize
    )


@cache
def _type_name(dtype: torch.dtype) -> str:
    file = safetensors.torch.save({"x": torch.empty(1, dtype=dtype, device="cpu")})
    return str(safetensors.deserialize(file)[0][1]["dtype"])


@torch.no_grad()
def _copy(
    header: bytes, tensors: Sequence[Tensor], link: Path | None, buffers: Buffers
) -> StagedFile:
    size = len(header) + sum(tensor.nbytes for tensor in tensors)
    memory = buffers.take(size)
    memory[: len(header)] = header
    offset = len(header)
    for tensor in tensors:
        if count := tensor.numel():
            place = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=offset)
            place.view(tensor.shape).copy_(tensor)
            offset += tensor.nbytes
    file = StagedFile(size, memory, link)
    if link is None:  # A frozen file is not copied again.
        weakref.finalize(file, buffers.give_back, memory)
    return file


def _pieces(header: bytes, tensors: Sequence[Tensor]) -> Iterator[tuple[int, memoryview]]:
    """A file's bytes, in pieces that stay in the processor's cache, each with its offset."""
    yield 0, memoryview(header)
    offset = len(header)
    for tensor in tensors:
        if tensor.numel():
            dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
            if not is_ordinary(dense):
                dense = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense)
            # Not through NumPy, which would forbid resizing the tensor ever after.
            data = memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
            for start in range(0, len(data), _COMPARED_BYTES):
                yield offset + start, data[start : start + _COMPARED_BYTES]
            offset += len(data)
