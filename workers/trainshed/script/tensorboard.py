"""Follows the TensorBoard event files that a script writes."""

import importlib
import io
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainshed.script.folder import WorkingCopy
from trainshed_core.at import At, Operation
from trainshed_core.config.base import MAX_COUNT

_MARK = ".tfevents."
_HEADER = struct.Struct("<QI")
"""A record is its length, a checksum, its data and another checksum of four bytes."""
_VALIDATION_FOLDERS = ("val", "valid", "validation", "eval", "test")
_FLOAT_TYPES = {1: "<f4", 2: "<f8"}

Summary = tuple[str, float | str | Image.Image, At]


class EventFiles:
    def __init__(self, copy: WorkingCopy, rank: int) -> None:
        self._copy, self._rank = copy, rank
        self._names: list[str] = []
        # What came with the code, or from an earlier attempt, is not read.
        self._offsets = {name: size for name, size in copy.initial_sizes().items() if _MARK in name}

    def find_among(self, names: Iterable[str]) -> None:
        """`names` are those of all the files that the script has made or changed."""
        self._names = sorted(name for name in names if _MARK in name)

    def read(self) -> list[Summary]:
        """What has been written since the last read."""
        return [
            summary
            for name in self._names
            for record in self._records(name)
            for summary in self._summaries(Path(name).parent, record)
        ]

    def _records(self, name: str) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self._copy.path_of(name).open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            while (start := self._offsets.get(name, 0)) + _HEADER.size <= size:
                stream.seek(start)
                length, _ = _HEADER.unpack(stream.read(_HEADER.size))
                if (end := start + _HEADER.size + length + 4) > size:
                    return  # The rest is still being written.
                self._offsets[name] = end
                yield stream.read(length)

    def _summaries(self, folder: Path, record: bytes) -> list[Summary]:
        try:
            event = _event_class().FromString(record)
            contents = [(value.tag, _content(value)) for value in event.summary.value]
        except Exception:  # A damaged record, which TensorBoard would skip too.
            return []
        is_validation = folder.name in _VALIDATION_FOLDERS
        operation = Operation.TRAINING_VALIDATION if is_validation else Operation.TRAINING
        at = At(0, min(max(event.step, 0), MAX_COUNT), self._rank, operation=operation)
        return [(_name(tag, folder), found, at) for tag, found in contents if found is not None]


@cache
def _event_class() -> Any:
    """From the package that the script wrote its events with."""
    package = "tensorboard.compat" if find_spec("tensorboard") else "tensorboardX"
    return importlib.import_module(f"{package}.proto.event_pb2").Event


def _content(value: Any) -> float | str | Image.Image | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    if value.HasField("image"):
        return Image.open(io.BytesIO(value.image.encoded_image_string)).copy()
    tensor, plugin = value.tensor, value.metadata.plugin_data.plugin_name
    if plugin == "text":
        return b"\n".join(tensor.string_val).decode(errors="replace")
    if plugin == "scalars" and tensor.dtype in _FLOAT_TYPES:
        packed = np.frombuffer(tensor.tensor_content, _FLOAT_TYPES[tensor.dtype])
        return float((tensor.float_val or tensor.double_val or packed)[0])
    return None


def _name(tag: str, folder: Path) -> str:
    """`add_scalars("loss", {"a": 1})` writes the tag `loss` to the folder `loss_a` or `loss/a`."""
    prefix = tag.replace("/", "_") + "_"
    if folder.name.startswith(prefix) or f"/{folder.parent}".endswith(f"/{tag}"):
        return f"{tag}/{folder.name.removeprefix(prefix)}"
    return tag.removesuffix("/text_summary")
