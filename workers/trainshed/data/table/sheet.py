"""A table as it was read: named columns, and the way from a row back to its place in the file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from trainshed.data.files import LocalFile
from trainshed.data.table.names import key, listed, quoted
from trainshed_core.errors import JobError, did_you_mean


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    cells: pa.ChunkedArray
    """Trimmed text or, from Parquet, numbers. Missing cells are null."""
    file: LocalFile
    place: Callable[[int], str]
    """`line 7` or `row 7` for a row's index. It may read the file again, so it is for errors."""

    @property
    def is_text(self) -> bool:
        return bool(pa.types.is_string(self.cells.type))

    def error(self, row: int, problem: str) -> JobError:
        cell = self.cells[row].as_py()
        subject = "the cell" if cell is None else quoted(cell)
        return self.file.error(
            f"column {quoted(self.name)}, {self.place(row)}: {subject} {problem}"
        )


class Sheet:
    def __init__(
        self,
        file: LocalFile,
        columns: Iterable[tuple[str, pa.ChunkedArray]],
        place: Callable[[int], str],
        missing: list[str],
        separator: str | None = None,
    ) -> None:
        self.file, self.separator, self.rows = file, separator, 0
        self._columns: dict[str, list[Column]] = {}
        for name, cells in columns:
            if pa.types.is_string(cells.type):
                cells = without(cells, pc.is_in(cells, pa.array(["", *missing], pa.string())))
            self._columns.setdefault(key(name), []).append(Column(name, cells, file, place))
            self.rows = len(cells)

    @property
    def names(self) -> list[str]:
        return [same[0].name for same in self._columns.values()]

    def expect(self, name: str, why: str) -> None:
        if key(name) not in self._columns:
            raise self.file.error(
                f"it has no column {quoted(name)}, {why}. Its columns are {listed(self.names)}"
                f"{did_you_mean(name, self.names)}"
            )

    def column(self, name: str, why: str = "which the model was trained on") -> Column:
        self.expect(name, why)
        column, *others = self._columns[key(name)]
        if others:
            raise self.file.error(
                f"{len(others) + 1} columns are named {quoted(name)}; rename all but one, "
                "or list the name in `data.drop`"
            )
        if not column.is_text and not is_numeric(column.cells.type):
            raise self.file.error(
                f"column {quoted(name)} is of type {column.cells.type}, which is neither a number "
                "nor text; list it in `data.drop`"
            )
        return column


def is_numeric(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def without(cells: pa.ChunkedArray, missing: pa.ChunkedArray) -> pa.ChunkedArray:
    """`cells`, with null wherever `missing` is true."""
    if not pc.any(missing).as_py():
        return cells
    return pc.if_else(missing, pa.scalar(None, cells.type), cells)


def first(marks: pa.ChunkedArray) -> int | None:
    """The index of the first true one."""
    index: int = pc.index(marks, True).as_py()
    return None if index < 0 else index
