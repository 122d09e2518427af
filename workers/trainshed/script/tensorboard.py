"""Follows the TensorBoard event files that a script writes."""

import importlib
import io
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from PIL import Image

from trainshed_core.at import At, Operation
from trainshed_core.config.base import MAX_COUNT
from trainshed_core.folders import is_litter

PERIOD_SECONDS = 0.25
MAX_SHARE_OF_TIME = 0.005
"""The search for new files takes no more than this, however many files the script has."""

_MARK = ".tfevents."
_HEADER = struct.Struct("<QI")
"""A record is its length, a checksum, its data and another checksum of four bytes."""
_VALIDATION_FOLDERS = ("val", "valid", "validation", "eval", "test")
_FLOAT_TYPES = {1: "<f4", 2: "<f8"}

Summary = tuple[str, float | str | Image.Image, At]


class EventFiles:
    def __init__(self, folder: Path, rank: int, old: Mapping[str, int]) -> None:
        """`old` has the sizes of the files that came with the code or from an earlier attempt."""
        self._folder, self._rank = folder, rank
        self._offsets = {folder / name: size for name, size in old.items() if _MARK in name}
        self._next_search = self._next_read = monotonic() + PERIOD_SECONDS

    def read(self, *, now: bool) -> list[Summary]:
        """What has been written since the last read. Unless `now`, it may wait for a later call."""
        started = monotonic()
        if now or started >= self._next_search:
            self._offsets = {file: self._offsets.get(file, 0) for file in self._search()}
            self._next_search = started + max(
                PERIOD_SECONDS, (monotonic() - started) / MAX_SHARE_OF_TIME
            )
        if not now and started < self._next_read:
            return []
        self._next_read = started + PERIOD_SECONDS
        return [
            summary
            for file in self._offsets
            for record in self._records(file)
            for summary in self._summaries(file, record)
        ]

    def _search(self) -> Iterator[Path]:
        for folder, folders, names in os.walk(self._folder):
            folders[:] = [name for name in folders if not is_litter(name)]
            files = (Path(folder, name) for name in sorted(names) if _MARK in name)
            yield from filter(Path.is_file, files)

    def _records(self, file: Path) -> Iterator[bytes]:
        with suppress(FileNotFoundError), file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            while (start := self._offsets[file]) + _HEADER.size <= size:
                stream.seek(start)
                length, _ = _HEADER.unpack(stream.read(_HEADER.size))
                if (end := start + _HEADER.size + length + 4) > size:
                    return  # The rest is still being written.
                self._offsets[file] = end
                yield stream.read(length)

    def _summaries(self, file: Path, record: bytes) -> list[Summary]:
        try:
            event = _event_class().FromString(record)
            contents = [(value.tag, _content(value)) for value in event.summary.value]
        except Exception:  # A damaged record, which TensorBoard would skip too.
            return []
        folder = file.parent.relative_to(self._folder)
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
