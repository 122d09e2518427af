"""From a sheet's columns to the model's inputs and targets."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainshed.data.request import NUMBER_LOSSES, Request
from trainshed.data.table.categories import fit_names, indices_of
from trainshed.data.table.fitted import Categories, Fitted, Numbers
from trainshed.data.table.ids import are_ids, is_id_name
from trainshed.data.table.names import key, listed, quoted
from trainshed.data.table.numbers import NumberReader, decimal_mark, is_mostly_numbers
from trainshed.data.table.sheet import Column, Sheet, first
from trainshed_core.config.data import Table
from trainshed_core.errors import JobError, did_you_mean

_CLASS_EVALUATORS = ("accuracy", "top_k_accuracy", "binary_accuracy", "f1", "auroc", "perplexity")
_NUMBER_EVALUATORS = ("mae", "rmse", "r2", "coverage")
_FEW = 20
_LISTED_FAULTS = 10
_NOT_NUMBERS = "list the column in `data.categorical` or `data.drop`"
_NO_TARGET = "is empty, but each row needs a target. Fill it in or remove the row"


class Encoder:
    """Fits on one sheet, or encodes one with what was fitted. Each column is parsed once."""

    def __init__(self, sheet: Sheet, targets: Sequence[str], config: Table) -> None:
        self._sheet, self._config = sheet, config
        self._targets = [sheet.column(name, "which is `data.target`") for name in targets]
        self._categorical = set(map(key, config.categorical))
        self._reader: NumberReader | None = None
        self._parsed: dict[str, NDArray[np.float64]] = {}

    def fit(self, request: Request) -> Fitted:
        sheet = self._sheet
        held_out = request.hold_out(sheet.rows)
        rows = None if held_out is None else held_out[0].numpy()
        features = self._feature_columns()
        numeric = [
            column
            for column in (*features, *self._targets)
            if key(column.name) not in self._categorical and is_mostly_numbers(column)
        ]
        mark = self._choose_mark(numeric, None)
        names = {column.name for column in numeric}
        ids = tuple(
            column.name
            for column in features
            if column.name in names and are_ids(column.name, self._numbers(column, _NOT_NUMBERS))
        )
        features = [column for column in features if column.name not in ids]
        fitted = Fitted(
            self._fit_features(features, names, rows),
            [self._fit_target(each, each.name in names, rows, request) for each in self._targets],
            sheet.separator,
            mark,
            ids,
        )
        if not fitted.offsets[-1]:
            raise sheet.file.error("it has no column with values to predict the target from")
        return fitted

    def encode(self, fitted: Fitted) -> dict[str, NDArray[Any]]:
        """The arrays `numbers` and `places` that `Fitted.expand` takes, and the target `y`."""
        features = [(each, self._sheet.column(each.name)) for each in fitted.features]
        targets = list(zip(fitted.targets, self._targets, strict=False))
        if self._reader is None:
            numeric = [column for each, column in features + targets if isinstance(each, Numbers)]
            alike = self._sheet.separator == fitted.separator
            self._choose_mark(numeric, fitted.decimal if alike else None)
        numbers, places = [], []
        for offset, (each, column) in zip(fitted.offsets, features, strict=False):
            if isinstance(each, Numbers):
                numbers.append(each.scale(self._numbers(column, "leave the cell empty")))
                del self._parsed[column.name]
            else:
                indices = indices_of(column, each.names)
                places.append(np.where(indices < 0, -1, offset + indices).astype(np.int32))
                _note_unseen(column, indices)
        arrays = {
            "numbers": self._side_by_side(numbers, np.float32),
            "places": self._side_by_side(places, np.int32),
        }
        if ys := [self._encode_target(each, column) for each, column in targets]:
            arrays["y"] = ys[0] if ys[0].dtype == np.int64 else np.stack(ys, axis=1)
        return arrays

    def ids(self, fitted: Fitted) -> dict[str, list[str]]:
        """The columns that are named like ids and are no inputs, to go with the predictions."""
        inputs = {key(each.name) for each in fitted.features}
        found = {}
        for name in self._sheet.names:
            if is_id_name(name) and key(name) not in inputs:
                with suppress(JobError):  # One that cannot be read is only a further column.
                    cells = self._sheet.column(name).cells
                    found[name] = cells.cast(pa.string()).fill_null("").to_pylist()
        return found

    def _side_by_side(self, columns: list[NDArray[Any]], dtype: type) -> NDArray[Any]:
        return np.stack(columns, axis=1) if columns else np.zeros((self._sheet.rows, 0), dtype)

    def _feature_columns(self) -> list[Column]:
        for field in ("drop", "categorical"):
            for name in getattr(self._config, field):
                self._sheet.expect(name, f"which `data.{field}` lists")
        unused = {*map(key, self._config.drop), *(key(each.name) for each in self._targets)}
        return [self._sheet.column(name) for name in self._sheet.names if key(name) not in unused]

    def _choose_mark(self, numeric: list[Column], usual: str | None) -> str | None:
        mark = self._config.decimal or decimal_mark(numeric, self._sheet.separator, usual)
        self._reader = NumberReader(mark or ".", self._config.na_values)
        return mark

    def _numbers(self, column: Column, remedy: str) -> NDArray[np.float64]:
        assert self._reader is not None
        if column.name not in self._parsed:
            self._parsed[column.name] = self._reader.read(column, remedy)
        return self._parsed[column.name]

    def _fit_features(
        self, columns: list[Column], numeric: set[str], rows: NDArray[np.int64] | None
    ) -> list[Numbers | Categories]:
        """Names several faulty columns at once, or each would cost a job of its own to find."""
        features, faults = [], []
        for column in columns:
            try:
                features.append(self._fit_feature(column, column.name in numeric, rows))
            except JobError as fault:
                faults.append(str(fault))
        if faults:
            raise JobError("\n".join(faults[:_LISTED_FAULTS]))
        return features

    def _fit_feature(
        self, column: Column, numeric: bool, rows: NDArray[np.int64] | None
    ) -> Numbers | Categories:
        if numeric:
            values = self._numbers(column, _NOT_NUMBERS)
            return Numbers.of(column.name, values if rows is None else values[rows])
        remedy = "List it in `data.drop`, or in `data.categorical` if they are categories"
        is_listed = key(column.name) in self._categorical
        return Categories(column.name, fit_names(column, rows, is_listed, remedy))

    def _fit_target(
        self, column: Column, numeric: bool, rows: NDArray[np.int64] | None, request: Request
    ) -> Numbers | Categories:
        if (row := first(pc.is_null(column.cells))) is not None:
            raise column.error(row, _NO_TARGET)
        several = len(self._targets) > 1
        if numeric or several or request.task == "regression":
            values = self._target_numbers(column)
            if several or not _are_classes(values, column, request):
                if not self._config.scale_target or request.loss not in (None, *NUMBER_LOSSES):
                    return Numbers(column.name)
                return Numbers.of(column.name, values if rows is None else values[rows])
        remedy = (
            "Set `data.task: regression` for numbers, or list it in `data.categorical` if they "
            "are classes"
        )
        # All rows of the file count here, so that chance cannot hold out a whole rare class.
        names = fit_names(column, None, key(column.name) in self._categorical, remedy)
        if len(names) < 2:
            raise column.error(0, "is the target of every row, so there is nothing to learn")
        return Categories(column.name, names)

    def _target_numbers(self, column: Column) -> NDArray[np.float64]:
        remedy = "if the target holds classes, list it in `data.categorical` with a loss for them"
        values = self._numbers(column, remedy)
        if (missing := np.isnan(values)).any():
            raise column.error(int(missing.argmax()), _NO_TARGET.replace("empty", "missing"))
        return values

    def _encode_target(self, target: Numbers | Categories, column: Column) -> NDArray[Any]:
        if isinstance(target, Numbers):
            return target.scale(self._target_numbers(column))
        indices = indices_of(column, target.names)
        if (unknown := indices < 0).any():
            row = int(unknown.argmax())
            if (cell := column.cells[row].as_py()) is None:
                raise column.error(row, _NO_TARGET)
            raise column.error(
                row,
                f"is not one of the training rows' classes, {listed(target.names)}"
                f"{did_you_mean(str(cell), target.names)}",
            )
        return indices


def _are_classes(values: NDArray[np.float64], column: Column, request: Request) -> bool:
    whole = bool((values == np.round(values)).all())
    if request.task != "auto":
        probabilities = request.loss == "bce_with_logits" and not whole
        return request.task == "classification" and not probabilities
    evaluators = {evaluator.type for evaluator in request.config.evaluators}
    if evaluators.intersection(_CLASS_EVALUATORS):
        return True
    if not whole or evaluators.intersection(_NUMBER_EVALUATORS):
        return False
    unique = np.unique(values)
    numbered = unique[0] in (0, 1) and unique[-1] - unique[0] == len(unique) - 1
    if len(unique) <= 2 or (numbered and len(unique) <= _FEW):
        return True
    if not numbered and len(unique) > _FEW:
        return False
    raise column.file.error(
        f"the target {quoted(column.name)} has {len(unique):,} different whole numbers, which may "
        "be classes or amounts. Set `data.task` to `classification` or `regression`"
    )


def _note_unseen(column: Column, indices: NDArray[np.int64]) -> None:
    if unseen := int((indices < 0).sum()) - column.cells.null_count:
        print(
            f"{column.file.where}: column {quoted(column.name)} has {unseen:,} cells with a "
            "category that no training row has; they count as empty"
        )
