"""Deciding what each column of the training file is, and learning its scale or its categories."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainshed.data.request import NUMBER_LOSSES, Request
from trainshed.data.table.categories import fit_names, has_leading_zeros
from trainshed.data.table.dates import is_mostly_dates, read_dates
from trainshed.data.table.encoding import NO_TARGET, target_numbers
from trainshed.data.table.faults import Faults
from trainshed.data.table.fitted import Categories, Dates, Feature, Fitted, Numbers
from trainshed.data.table.ids import are_ids
from trainshed.data.table.names import key, quoted
from trainshed.data.table.numbers import NumberReader, is_mostly_numbers, spelling_of
from trainshed.data.table.sheet import Column, Sheet, first
from trainshed.data.targets import are_classes
from trainshed_core.config.data import Table


class Fitter:
    def __init__(
        self,
        sheet: Sheet,
        reader: NumberReader,
        targets: list[str],
        config: Table,
        request: Request,
    ) -> None:
        self._sheet, self._reader, self._targets = sheet, reader, targets
        self._config, self._request = config, request
        self._categorical = set(map(key, config.categorical))
        self._numeric = set(map(key, config.numeric))
        self._formats = {key(name): form for name, form in config.dates.items()}
        held_out = request.hold_out(sheet.rows)
        self._rows = None if held_out is None else held_out[0].numpy()

    def fit(self) -> Fitted:
        """Raises one `JobError` for all faulty columns."""
        sheet, faults = self._sheet, Faults()
        for field in ("drop", "categorical", "numeric", "dates"):
            for name in getattr(self._config, field):
                with faults.of(name):
                    sheet.expect(name, f"which `data.{field}` lists")
        unused = {*map(key, self._config.drop), *map(key, self._targets)}
        inputs = [name for name in sheet.names if key(name) not in unused]
        kinds, texts, constants = {}, [], []
        for name in (*inputs, *self._targets):
            with faults.of(name):
                column = sheet.column(name, "which is `data.target`")
                if name not in self._targets and self._is_idle(column):
                    constants.append(name)
                    continue
                kinds[name] = self._kind(column, is_target=name in self._targets)
                if column.is_text and kinds[name] is Numbers:
                    texts.append(name)
        with faults.of(""):
            self._reader.choose_mark(sheet, texts, None)
        features, targets, ids = [], [], []
        for name, kind in kinds.items():
            with faults.of(name):
                if name in self._targets:
                    targets.append(self._fit_target(sheet.column(name), kind is Numbers))
                elif feature := self._fit_feature(sheet.column(name), kind):
                    features.append(feature)
                else:
                    ids.append(name)
        faults.check()
        fitted = Fitted(
            features, targets, sheet.separator, self._reader.mark, (*ids,), (*constants,)
        )
        if not fitted.offsets[-1]:
            raise sheet.file.error(
                "it has no column with values that differ, to predict the target from"
            )
        return fitted

    def _is_idle(self, column: Column) -> bool:
        """A column that never varies teaches nothing, and another value later meets random weights.

        A model of the job's own keeps it, since its code has counted the columns.
        """
        is_listed = key(column.name) in {*self._categorical, *self._numeric, *self._formats}
        if is_listed or not self._request.builtin_model:
            return False
        return all(len(pc.unique(cells)) == 1 for cells in (column.cells[:100], column.cells))

    def _kind(self, column: Column, is_target: bool) -> type[Feature]:
        name = key(column.name)
        if name in self._categorical:
            return Categories
        if name in self._numeric:
            return Numbers
        if not is_target and (name in self._formats or is_mostly_dates(column)):
            return Dates
        return Numbers if is_mostly_numbers(column) else Categories

    def _trained_on(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return values if self._rows is None else values[self._rows]

    def _fit_feature(self, column: Column, kind: type[Feature]) -> Feature | None:
        """None for a column of ids."""
        name = key(column.name)
        if kind is Dates:
            seconds, order = read_dates(column, form := self._formats.get(name), None)
            return Dates.of(column.name, self._trained_on(seconds), form, order)
        remedy = (
            "List it in `data.drop`, in `data.categorical` if they are categories, or with its "
            "format in `data.dates`"
        )
        if kind is Numbers:
            is_listed = name in self._numeric
            if not is_listed and are_ids(column):
                return None
            if is_listed or not has_leading_zeros(column):
                spelling = spelling_of(column)
                remedy = "list the column in `data.categorical` or `data.drop`"
                values = self._reader.read(column, spelling, remedy, keep=True)
                return Numbers.of(column.name, self._trained_on(values), spelling)
            remedy = (
                "Its leading zeros mark it as codes. List it in `data.drop`, in `data.categorical` "
                "if they are categories, or in `data.numeric` if they are amounts"
            )
        names = fit_names(column, self._rows, name in self._categorical, remedy)
        return Categories(column.name, names)

    def _fit_target(self, column: Column, numeric: bool) -> Numbers | Categories:
        if (row := first(pc.is_null(column.cells))) is not None:
            raise column.error(row, NO_TARGET)
        request = self._request
        must_be_numbers = len(self._targets) > 1 or key(column.name) in self._numeric
        if numeric or must_be_numbers or request.task == "regression":
            spelling = spelling_of(column)
            values = target_numbers(self._reader, column, spelling)
            if must_be_numbers or not _holds_classes(column, values, request):
                if not self._config.scale_target or request.loss not in (None, *NUMBER_LOSSES):
                    return Numbers(column.name, spelling=spelling)
                return Numbers.of(column.name, self._trained_on(values), spelling)
        remedy = (
            "Set `data.task: regression` for numbers, or list it in `data.categorical` if they "
            "are classes"
        )
        # All rows of the file count here, so that chance cannot hold out a whole rare class.
        names = fit_names(column, None, key(column.name) in self._categorical, remedy)
        if len(names) < 2:
            raise column.error(0, "is the target of every row, so there is nothing to learn")
        return Categories(column.name, names)


def _holds_classes(column: Column, values: NDArray[np.float64], request: Request) -> bool:
    found = are_classes(values, request, marked=has_leading_zeros(column) or None)
    if found is None:
        raise column.file.error(
            f"the target {quoted(column.name)} has {len(np.unique(values)):,} different whole "
            "numbers, which may be classes or amounts. Set `data.task` to `classification` or "
            "`regression`"
        )
    return found
