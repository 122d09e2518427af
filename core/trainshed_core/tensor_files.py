"""A checkpoint's files of tensors, as bytes. Nothing here needs torch.

Each is stored either as one plain `<stem>.safetensors`, or split: as shards, which are safetensors
files too, with an index from each rank that wrote some. `assemble` gives the plain file again.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import DecodeError, Raw, Struct, json

from trainshed_core.protocol import FileInfo

MODEL = "model"
"""The stem of the weights that a checkpoint delivers."""
PRETRAINED_FILE = "pretrained.json"
"""Holds a `Pretrained`, where the job's model is one of Hugging Face's."""
CHUNK_BYTES = 4 * 2**20

_SHARDS = "shards"
_RANK_SHARD = re.compile(rf"{_SHARDS}/rank-([0-9]{{1,9}})/")
_MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors library."""


class Span(NamedTuple):
    """Bytes of one of a checkpoint's files."""

    file: str
    offset: int
    size: int


Content = list[bytes | Span]
"""A file that exists only as it is read."""
Read = Callable[[Span], bytes]


class TensorInfo(Struct):
    dtype: str
    """As safetensors spells it."""
    shape: list[int]
    size: int
    """Of the whole tensor, in bytes."""
    pieces: list[tuple[int, Span]] = []
    """Its bytes, each run with the place in the tensor where it starts."""


class Index(Struct):
    metadata: dict[str, str] = {}
    tensors: dict[str, TensorInfo] = {}


class Pretrained(Struct):
    """How to make of a checkpoint the folder that `from_pretrained` loads."""

    files: dict[str, str] = {}
    """The texts of its configs, by file name."""
    adapter: bool = False
    names: dict[str, str] = {}
    """For each tensor of that folder, its name in the job's model."""
    problem: str | None = None
    """Why there can be no such folder."""


class BadTensorFileError(ValueError):
    """A file is cut short, or is not what its name says."""


class _HeaderEntry(Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def plain_name(stem: str) -> str:
    return f"{stem}.safetensors"


def index_name(stem: str, rank: int) -> str:
    return f"{stem}.index-{rank}.json"


def shard_name(stem: str, key: str, rank: int | None) -> str:
    """`rank` is given for a shard that holds only that rank's rows of its tensors."""
    folder = _SHARDS if rank is None else f"{_SHARDS}/rank-{rank}"
    return f"{folder}/{stem}.{key}.safetensors"


def is_shard(name: str) -> bool:
    return name.startswith(f"{_SHARDS}/")


def rank_of_shard(name: str) -> int | None:
    """The one rank that needs this file, as long as the device count stays the same."""
    return int(found[1]) if (found := _RANK_SHARD.match(name)) else None


def belongs_to(stem: str, name: str) -> bool:
    return name.rpartition("/")[2].startswith(f"{stem}.")


def indexes_among(stem: str, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.startswith(f"{stem}.index-"))


def lay_out(index: Index) -> tuple[bytes, dict[str, int]]:
    """A safetensors header, and each tensor's offset in its file, in the order of the file.

    It depends on no mapping's order, so equal tensors give equal bytes. Wide types come first,
    which keeps every tensor aligned.
    """

    def order(name: str) -> tuple[float, str]:
        tensor = index.tensors[name]
        return -(tensor.size / math.prod(tensor.shape) if tensor.size else math.inf), name

    header: dict[str, object] = {}
    if index.metadata:
        header["__metadata__"] = dict(sorted(index.metadata.items()))
    starts, end = {}, 0
    for name in sorted(index.tensors, key=order):
        tensor = index.tensors[name]
        starts[name], end = end, end + tensor.size
        header[name] = _HeaderEntry(tensor.dtype, tensor.shape, (starts[name], end))
    text = json.encode(header)
    text += b" " * (-len(text) % 8)
    offsets = {name: 8 + len(text) + start for name, start in starts.items()}
    return len(text).to_bytes(8, "little") + text, offsets


def read_index(stem: str, sizes: Mapping[str, int], read: Read) -> Index:
    """Where the tensors of `stem` lie. `sizes` has all of the checkpoint's files, by name."""
    try:
        if plain_name(stem) in sizes:
            return _read_header(plain_name(stem), read)
        whole = Index()
        for name in indexes_among(stem, sizes):
            part = json.decode(read(Span(name, 0, min(sizes[name], _MAX_HEADER_BYTES))), type=Index)
            whole.metadata |= part.metadata
            for key, tensor in part.tensors.items():
                if (first := whole.tensors.setdefault(key, tensor)) is not tensor:
                    first.pieces = sorted(first.pieces + tensor.pieces)
        return whole
    except DecodeError as error:
        raise BadTensorFileError(f"the index of {plain_name(stem)} is damaged: {error}") from None


def _read_header(file: str, read: Read) -> Index:
    length = min(int.from_bytes(read(Span(file, 0, 8)), "little"), _MAX_HEADER_BYTES)
    entries = json.decode(read(Span(file, 8, length)), type=dict[str, Raw])
    index = Index(json.decode(entries.pop("__metadata__", b"{}"), type=dict[str, str]))
    for name, text in entries.items():
        entry = json.decode(text, type=_HeaderEntry)
        start, end = entry.data_offsets
        span = Span(file, 8 + length + start, end - start)
        index.tensors[name] = TensorInfo(entry.dtype, entry.shape, span.size, [(0, span)])
    return index


def assemble(index: Index, sizes: Mapping[str, int]) -> Content:
    """One plain safetensors file, whichever way its tensors were split."""
    for name, tensor in index.tensors.items():
        end = 0
        for start, span in tensor.pieces:
            inside = 0 <= span.offset <= span.offset + span.size <= sizes.get(span.file, -1)
            end = end + span.size if inside and start == end else -1
        if end != tensor.size or (tensor.size and not all(tensor.shape)):
            raise BadTensorFileError(f"the checkpoint lacks a part of {name[:200]!r}")
    header, offsets = lay_out(index)
    spans: list[Span] = []
    for span in (span for name in offsets for _, span in index.tensors[name].pieces):
        if spans and (spans[-1].file, spans[-1].offset + spans[-1].size) == span[:2]:
            spans[-1] = spans[-1]._replace(size=spans[-1].size + span.size)
        else:
            spans.append(span)
    return [header, *spans]


def plain_file(stem: str, sizes: Mapping[str, int], read: Read) -> Content:
    if (name := plain_name(stem)) in sizes:
        return [Span(name, 0, sizes[name])]
    return assemble(read_index(stem, sizes, read), sizes)


def size_of(content: Content) -> int:
    return sum(part.size if isinstance(part, Span) else len(part) for part in content)


def chunks(content: Content, read: Read, wanted: range | None = None) -> Iterator[bytes]:
    """The `wanted` bytes of `content`, or all, with a few MiB in memory at a time."""
    wanted = range(size_of(content)) if wanted is None else wanted
    position = 0
    for part in content:
        size = size_of([part])
        inside = range(max(wanted.start - position, 0), min(wanted.stop - position, size))
        position += size
        for start in inside[::CHUNK_BYTES]:
            count = min(CHUNK_BYTES, inside.stop - start)
            if not isinstance(part, Span):
                yield part[start : start + count]
            elif len(chunk := read(Span(part.file, part.offset + start, count))) == count:
                yield chunk
            else:
                raise BadTensorFileError(f"{part.file} is shorter than it was when it was stored")


def stored_size(files: Collection[FileInfo]) -> int:
    """Of a checkpoint, in which equal shards count once."""
    return sum({f.sha256 if is_shard(f.name) else f.name: f.size for f in files}.values())


class LocalFolder:
    """A checkpoint on this machine."""

    def __init__(self, path: Path) -> None:
        self.path = path
        files = filter(Path.is_file, path.rglob("*"))
        self.sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in files}

    def has(self, stem: str) -> bool:
        return plain_name(stem) in self.sizes or bool(indexes_among(stem, self.sizes))

    def read(self, span: Span) -> bytes:
        with (self.path / span.file).open("rb") as file:
            file.seek(span.offset)
            return file.read(span.size)

    def plain_chunks(self, stem: str) -> Iterator[bytes]:
        return chunks(plain_file(stem, self.sizes, self.read), self.read)
