"""The format of MNIST: a type, the sizes, then the values, all big-endian."""

import gzip
import math
import struct
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from trainshed.archives import refusing_damage
from trainshed.data.arrays import Arrays, array_data
from trainshed.data.base import Data
from trainshed.data.cache import cached, fingerprint
from trainshed.data.files import MAX_DATA_BYTES, LocalFile, locate
from trainshed.data.npy import mapped, settle, write_header
from trainshed.data.request import Request
from trainshed_core.config.data import IdxFiles, idx_labels_beside
from trainshed_core.errors import JobError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def load(request: Request) -> Data:
    given = {split: getattr(request.config.data, split) for split in request.splits}
    splits = {
        split: _read_pair(files, f"data.{split}", request.cache_dir)
        for split, files in given.items()
        if files is not None
    }
    return array_data(splits, request)


def _read_pair(files: IdxFiles | str, field: str, cache_dir: Path) -> Arrays:
    files = IdxFiles(images=files) if isinstance(files, str) else files
    file = locate(files.images, field, cache_dir)
    images = _read(file, cache_dir)
    if images.ndim == 1:
        raise file.error("it holds one number for each row, as labels do; give the images file")
    if images.ndim == 3:
        images = images[:, None]
    if field == "data.predict":
        return Arrays(images, None, file)
    if files.labels is None:
        labels = _labels_beside(files.images, file, cache_dir)
    else:
        labels = locate(files.labels, f"{field}.labels", cache_dir)
    return Arrays(images, _read(labels, cache_dir), file)


def _labels_beside(images: str, file: LocalFile, cache_dir: Path) -> LocalFile:
    for candidate in idx_labels_beside(images):
        with suppress(JobError):
            return locate(candidate, f"{file.field}.labels", cache_dir)
    raise file.error(
        f"no labels file lies beside it; write `{file.field}: {{images: ..., labels: ...}}`"
    )


def _read(file: LocalFile, cache_dir: Path) -> NDArray[Any]:
    file.expect_file("a file in the idx format")

    def fill(folder: Path) -> None:
        with file.path.open("rb") as raw, refusing_damage(file, "it is damaged or cut short"):
            source = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            _decode(cast(IO[bytes], source), folder / "array.npy", file)
        settle(folder / "array.npy", "its array", file)

    return mapped(cached(cache_dir, "idx", fingerprint(file.path), fill) / "array.npy")


def _decode(source: IO[bytes], path: Path, file: LocalFile) -> None:
    zero, code, dimensions = struct.unpack(">HBB", source.read(4))
    if zero or code not in _TYPES or not 1 <= dimensions <= 8:
        raise file.error("it is not in the idx format, as train-images-idx3-ubyte.gz of MNIST is")
    shape = struct.unpack(f">{dimensions}I", source.read(4 * dimensions))
    size = left = math.prod(shape) * np.dtype(_TYPES[code]).itemsize
    file.expect_room(size, MAX_DATA_BYTES, path.parent)
    with path.open("wb") as copy:
        write_header(copy, _TYPES[code], shape)
        while chunk := source.read(min(left, 2**20)):
            left -= copy.write(chunk)
    if left or source.read(1):
        raise file.error(
            f"its header gives the shape {list(shape)}, which takes {size:,} bytes, but "
            f"{'fewer' if left else 'more'} follow. Fetch or write the file again"
        )
