"""From a sheet's columns to the model's inputs and targets, one column at a time."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainshed.data.table.categories import indices_of
from trainshed.data.table.dates import read_dates
from trainshed.data.table.faults import Faults
from trainshed.data.table.fitted import Categories, Dates, Fitted, Numbers, Spelling
from trainshed.data.table.ids import is_id_name
from trainshed.data.table.names import key, listed, quoted
from trainshed.data.table.numbers import NumberReader
from trainshed.data.table.sheet import Column, Sheet
from trainshed.data.table.spool import ColumnSpool
from trainshed_core.config.data import Table
from trainshed_core.errors import JobError, did_you_mean

NO_TARGET = "is empty, but each row needs a target. Fill it in or remove the row"


def encode(
    sheet: Sheet,
    reader: NumberReader,
    fitted: Fitted,
    targets: list[str],
    config: Table,
    folder: Path,
) -> list[str]:
    """Save the `numbers` and `places` that `Fitted.expand` takes, and `y`, as `.npy` files.

    Returns notes for the job's author. Raises one `JobError` for all faulty columns.
    """
    faults, notes = Faults(), []
    named = list(zip(targets, fitted.targets, strict=False))
    if not reader.has_chosen:
        texts = []
        for name, each in [*((each.name, each) for each in fitted.features), *named]:
            with suppress(JobError):  # It is told below.
                if isinstance(each, Numbers) and sheet.column(name).is_text:
                    texts.append(name)
        with faults.of(""):
            alike = sheet.separator == fitted.separator
            reader.choose_mark(sheet, texts, fitted.decimal if alike else None)
    formats = {key(name): form for name, form in config.dates.items()}
    with (
        closing(ColumnSpool(folder / "numbers.npy", sheet.rows, np.float32)) as numbers,
        closing(ColumnSpool(folder / "places.npy", sheet.rows, np.int32)) as places,
    ):
        for offset, each in zip(fitted.offsets, fitted.features, strict=False):
            with faults.of(each.name):
                column = sheet.column(each.name)
                if isinstance(each, Numbers):
                    values = reader.read(column, each.spelling, "leave the cell empty")
                    numbers.append(each.scale(values))
                elif isinstance(each, Dates):
                    form = formats.get(key(each.name), each.format)
                    for feature in each.inputs(read_dates(column, form, each.order)[0]):
                        numbers.append(feature)
                else:
                    indices = indices_of(column, each.names)
                    places.append(np.where(indices < 0, -1, offset + indices))
                    notes += _notes_on_unseen(column, indices)
    ys: list[NDArray[Any]] = []
    for name, target in named:
        with faults.of(name):
            column = sheet.column(name, "which is `data.target`")
            if isinstance(target, Numbers):
                ys.append(target.scale(target_numbers(reader, column, target.spelling)))
            else:
                ys.append(_class_indices(column, target))
    faults.check()
    if ys:
        np.save(folder / "y", ys[0] if ys[0].dtype == np.int64 else np.stack(ys, axis=1))
    return notes


def id_columns(sheet: Sheet, fitted: Fitted) -> dict[str, list[str]]:
    """The columns that are named like ids and are no inputs, to go with the predictions."""
    inputs = {key(each.name) for each in fitted.features}
    found = {}
    for name in sheet.names:
        if is_id_name(name) and key(name) not in inputs:
            with suppress(JobError):  # One that cannot be read is only a further column.
                found[name] = sheet.column(name).cells.cast(pa.string()).fill_null("").to_pylist()
    return found


def target_numbers(reader: NumberReader, column: Column, spelling: Spelling) -> NDArray[np.float64]:
    remedy = "if the target holds classes, list it in `data.categorical` with a loss for them"
    values = reader.read(column, spelling, remedy)
    if (missing := np.isnan(values)).any():
        raise column.error(int(missing.argmax()), NO_TARGET.replace("empty", "missing"))
    return values


def _class_indices(column: Column, target: Categories) -> NDArray[np.int64]:
    indices = indices_of(column, target.names)
    if (unknown := indices < 0).any():
        row = int(unknown.argmax())
        if (cell := column.cells[row].as_py()) is None:
            raise column.error(row, NO_TARGET)
        raise column.error(
            row,
            f"is not one of the training rows' classes, {listed(target.names)}"
            f"{did_you_mean(str(cell), target.names)}",
        )
    return indices


def _notes_on_unseen(column: Column, indices: NDArray[np.int64]) -> list[str]:
    unseen = (indices < 0) & column.cells.is_valid().to_numpy()
    if not unseen.any():
        return []
    return [
        f"column {quoted(column.name)} has {unseen.sum():,} cells with a category that no training "
        f"row has, such as {quoted(column.cells[int(unseen.argmax())])}; they count as empty"
    ]
