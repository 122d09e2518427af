"""A table as it was read: named columns, and the way from a row back to its place in the file."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshed.data.files import LocalFile
from trainshed.data.table.names import key, listed, quoted
from trainshed_core.errors import JobError, did_you_mean

_MISSING = ["na", "n/a", "#n/a", "nan", "nat", "null"]


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    cells: pa.ChunkedArray
    """Trimmed text or, from Parquet or JSON, numbers. Missing cells are null."""
    file: LocalFile
    place: Callable[[int], str]
    """`line 7` or `row 7` for a row's index. It may read the file again, so it is for errors."""

    @property
    def is_text(self) -> bool:
        return bool(pa.types.is_string(self.cells.type))

    def sample(self, rows: int) -> pa.ChunkedArray:
        """Up to so many cells that are not missing, as text, from all over the column."""
        cells = self.cells.drop_null()
        spread = np.linspace(0, len(cells), min(len(cells), rows), endpoint=False, dtype=int)
        sample = without_missing(cells.take(spread).cast(pa.string())).drop_null()
        return (
            sample if len(sample) else without_missing(cells.cast(pa.string())).drop_null()[:rows]
        )

    def error(self, row: int, problem: str) -> JobError:
        cell = self.cells[row].as_py()
        subject = "the cell" if cell is None else quoted(cell)
        return self.file.error(
            f"column {quoted(self.name)}, {self.place(row)}: {subject} {problem}"
        )


class Sheet:
    """Each column comes with the call that gives its cells, which may read them from the disk."""

    def __init__(
        self,
        file: LocalFile,
        columns: Iterable[tuple[str, Callable[[], pa.ChunkedArray]]],
        rows: int,
        place: Callable[[int], str],
        separator: str | None = None,
    ) -> None:
        self.file, self.rows, self.separator, self._place = file, rows, separator, place
        self._columns: dict[str, list[tuple[str, Callable[[], pa.ChunkedArray]]]] = {}
        for name, load in columns:
            self._columns.setdefault(key(name), []).append((name, load))

    @property
    def names(self) -> list[str]:
        return [same[0][0] for same in self._columns.values()]

    def expect(self, name: str, why: str) -> None:
        if key(name) not in self._columns:
            raise self.file.error(
                f"it has no column {quoted(name)}, {why}. Its columns are {listed(self.names)}"
                f"{did_you_mean(name, self.names)}"
            )

    def column(self, name: str, why: str = "which the model was trained on") -> Column:
        self.expect(name, why)
        (spelt, load), *others = self._columns[key(name)]
        if others:
            raise self.file.error(
                f"{len(others) + 1} columns are named {quoted(name)}; rename all but one, "
                "or list the name in `data.drop`"
            )
        cells = load()
        if not (pa.types.is_string(cells.type) or is_numeric(cells.type)):
            kind = "list or object" if pa.types.is_nested(cells.type) else cells.type
            raise self.file.error(
                f"column {quoted(name)} is of type {kind}, which is neither a number nor text; "
                "list it in `data.drop`"
            )
        return Column(spelt, cells, self.file, self._place)


def is_numeric(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def as_text_or_numbers(cells: pa.ChunkedArray, na_values: list[str]) -> pa.ChunkedArray:
    """Other types stay as they are, and are refused only if they are used."""
    if pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float64())
        return _without(cells, pc.is_nan(cells))
    if not is_numeric(cells.type):
        with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
            return without_blanks(pc.utf8_trim_whitespace(cells.cast(pa.string())), na_values)
    return cells


def without_blanks(cells: pa.ChunkedArray, na_values: list[str]) -> pa.ChunkedArray:
    """Trimmed text, with null for the empty cells and for `data.na_values`."""
    return _without(cells, pc.is_in(cells, pa.array(["", *na_values])))


def without_missing(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text, with null for the words that mean "missing" among numbers and dates."""
    return _without(cells, pc.is_in(pc.ascii_lower(cells), pa.array(_MISSING)))


def _without(cells: pa.ChunkedArray, missing: pa.ChunkedArray) -> pa.ChunkedArray:
    """`cells`, with null wherever `missing` is true."""
    if not pc.any(missing).as_py():
        return cells
    return pc.if_else(missing, pa.scalar(None, cells.type), cells)


def first(marks: pa.ChunkedArray) -> int | None:
    """The index of the first true one."""
    index: int = pc.index(marks, True).as_py()
    return None if index < 0 else index
