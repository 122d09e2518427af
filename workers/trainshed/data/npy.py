"""Decoded arrays in the cache, as `.npy` files that are checked once and then only mapped."""

import warnings
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy_format
from numpy.typing import DTypeLike, NDArray

from trainshed.data.files import LocalFile
from trainshed_core.errors import JobError

_CHUNK_BYTES = 2**24


def write_header(file: IO[bytes], dtype: DTypeLike, shape: tuple[int, ...]) -> None:
    """Begin a `.npy` file whose rows are written after this, in C order."""
    descr = npy_format.dtype_to_descr(np.dtype(dtype))
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file, header)


def mapped(file: Path) -> NDArray[Any]:
    """An array that all ranks of a node share, and that is read only as far as it is used."""
    return np.asarray(np.load(file, mmap_mode="r", allow_pickle=False))


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    with warnings.catch_warnings():
        # Batch sources only ever gather from it.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def settle(path: Path, name: str, file: LocalFile) -> None:
    """Check the array in a `.npy` file of the cache, and rewrite it if rows are slow to gather."""
    array = mapped(path)
    if array.ndim == 0 or array.size == 0:
        raise file.error(f"{name} has the shape {array.shape}, so it holds no data")
    if array.dtype.kind in "US":
        np.save(path, np.array(array, dtype=str, order="C"))
        return
    if array.dtype.kind not in "biuf":
        raise file.error(f"{name} is of type {array.dtype}; save it as real numbers")
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "f" and dtype.itemsize > 4:
        dtype = np.dtype(np.float32)
    elif dtype.kind == "u" and dtype.itemsize > 1:  # torch can do little with these.
        dtype = np.dtype(np.int32 if dtype.itemsize == 2 else np.int64)
    chunks = _checked_chunks(array, dtype, f"{file.where}: {name}")
    if dtype == array.dtype and array.flags.c_contiguous:
        deque(chunks, maxlen=0)
        return
    with path.with_suffix(".new").open("wb") as copy:
        write_header(copy, dtype, array.shape)
        copy.writelines(chunk.data for chunk in chunks)
    path.with_suffix(".new").replace(path)


def _checked_chunks(array: NDArray[Any], dtype: np.dtype[Any], what: str) -> Iterator[NDArray[Any]]:
    step = max(1, _CHUNK_BYTES // array[0].nbytes)
    for start in range(0, len(array), step):
        with np.errstate(over="ignore"):
            chunk = np.ascontiguousarray(array[start : start + step], dtype)
        check_finite(chunk, what, start)
        yield chunk


def check_finite(rows: NDArray[Any], what: str, first_row: int = 0) -> None:
    if rows.dtype.kind == "f" and not (finite := np.isfinite(rows)).all():
        place = np.unravel_index(finite.argmin(), finite.shape)
        value = "NaN" if np.isnan(rows[place]) else "a value that is infinite in float32"
        raise JobError(
            f"{what} has {value} in row {first_row + place[0]}. Fill in or remove such values"
        )
