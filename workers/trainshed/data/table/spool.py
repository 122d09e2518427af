"""Building an array of rows from its columns on disk, so that it need not fit in memory."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trainshed.data.npy import write_header

_BLOCK_BYTES = 2**24


class ColumnSpool:
    """Writes the `.npy` file at `path` when it is closed."""

    def __init__(self, path: Path, rows: int, dtype: DTypeLike) -> None:
        self._path, self._rows, self._dtype, self._width = path, rows, np.dtype(dtype), 0
        self._file = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115

    def append(self, column: NDArray[Any]) -> None:
        self._file.write(np.ascontiguousarray(column, self._dtype).data)
        self._width += 1

    def close(self) -> None:
        item = self._dtype.itemsize
        step = max(1, _BLOCK_BYTES // (item * max(self._width, 1)))
        with self._file as spool, self._path.open("wb") as file:
            spool.flush()
            write_header(file, self._dtype, (self._rows, self._width))
            for start in range(0, self._rows, step):
                block = np.empty((self._width, min(step, self._rows - start)), self._dtype)
                for index, part in enumerate(block):
                    os.preadv(spool.fileno(), [part], (index * self._rows + start) * item)
                file.write(block.T.copy().data)  # Several times as quick as `tobytes`.
