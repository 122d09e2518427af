"""Numbers as people write them. What could be read in two ways is refused, never guessed."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainshed.data.table.categories import TRUTH, are_booleans
from trainshed.data.table.fitted import Spelling
from trainshed.data.table.sheet import Column, Sheet, first, without_missing
from trainshed_core.config.data import Table

_SAMPLE_ROWS = 2000
_KEPT_BYTES = 2**28
"""So much of what was parsed for fitting is kept for encoding."""
_SPACING = r"\p{Zs}'\x{2019}"
_ANY_NUMBER = (
    rf"(?i)^[-+(\x{{2212}}\p{{Sc}}\p{{Zs}}]*([.,{_SPACING}\d]*\d[.,]?(e[-+]?\d+)?|inf|infinity)"
    r"[-)%\p{Sc}\p{Zs}]*$"
)
"""What a person would call a number, whether or not it can be read as one here."""
_OTHER = {".": ",", ",": "."}


def _number(mark: str) -> str:
    group = f"[{_OTHER[mark]}{_SPACING}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})"
    return rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def _bare(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    cells = pc.replace_substring_regex(cells, r"\p{Zs}*(\p{Sc}\p{Zs}*|%$)", "")
    return pc.replace_substring(cells, "\N{MINUS SIGN}", "-")


def _count(marks: pa.ChunkedArray) -> int:
    return pc.sum(marks).as_py() or 0


def is_mostly_numbers(column: Column) -> bool:
    if not column.is_text:
        return bool(column.cells.null_count < len(column.cells))
    sample = column.sample(_SAMPLE_ROWS)
    return 2 * _count(pc.match_substring_regex(sample, _ANY_NUMBER)) >= max(len(sample), 1)


def spelling_of(column: Column) -> Spelling:
    sample = column.sample(_SAMPLE_ROWS)
    if _count(pc.ends_with(sample, "%")):
        signless = _count(pc.invert(pc.match_substring_regex(sample, r"%$|^0*[.,]?0*$")))
        return "percent" if 2 * signless <= len(sample) else "plain"
    values = pc.unique(sample)
    return "boolean" if len(values) < 20 and are_booleans(values.to_pylist()) else "plain"


def _decimal_mark(sheet: Sheet, names: Sequence[str], usual: str | None) -> str | None:
    for rows in (_SAMPLE_ROWS, None):
        votes = {".": 0, ",": 0}
        unclear: dict[str, tuple[Column, int]] = {}
        for column in map(sheet.column, names):
            cells = column.cells[:rows]
            marked = pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ","))
            if first(marked) is None:
                continue
            cells = _bare(cells)
            point, comma = (pc.match_substring_regex(cells, _number(mark)) for mark in ".,")
            votes["."] += _count(pc.and_not(point, comma))
            votes[","] += _count(pc.and_not(comma, point))
            for mark in ".,":
                either = pc.and_(pc.and_(point, comma), pc.match_substring(cells, mark))
                if (row := first(either)) is not None:
                    unclear.setdefault(mark, (column, row))
        if any(votes.values()):
            return max(votes, key=votes.__getitem__)
    if usual is not None:
        return usual
    # Semicolons are the separator of those who write 1.234 for a thousand and more.
    if doubt := unclear.get(",") or (sheet.separator == ";" and unclear.get(".")):
        raise doubt[0].error(
            doubt[1],
            "has either a decimal mark or a mark between thousands, and no other number shows "
            'which. Set `data.decimal` to "." or ","',
        )
    return None


class NumberReader:
    """Reads the numbers of one file, which all have the same decimal mark."""

    def __init__(self, config: Table) -> None:
        self.mark: str | None = config.decimal
        self.has_chosen = config.decimal is not None
        self._na_values = config.na_values
        self._parsed: dict[str, NDArray[np.float64]] = {}

    def choose_mark(self, sheet: Sheet, names: Sequence[str], usual: str | None) -> None:
        """Take the mark that most numbers in these text columns can only have, if any shows it.

        `usual` settles a file whose only marks could also be between thousands, as in 1,234.
        """
        if not self.has_chosen:
            self.has_chosen = True
            self.mark = _decimal_mark(sheet, names, usual)

    def read(
        self, column: Column, spelling: Spelling, remedy: str, *, keep: bool = False
    ) -> NDArray[np.float64]:
        """NaN where a cell is missing. `keep` says that the column will be read once more."""
        if column.name in self._parsed:
            return self._parsed.pop(column.name)
        cells = self._parse(column, spelling, remedy) if column.is_text else column.cells
        numbers: NDArray[np.float64] = cells.cast(pa.float64(), safe=False).to_numpy()
        for text in self._na_values:
            with suppress(ValueError):  # So that -999 also stands for -999.0.
                numbers = np.where(numbers == float(text.replace(",", ".")), np.nan, numbers)
        if (huge := np.abs(numbers) > np.finfo(np.float32).max).any():
            raise column.error(
                int(huge.argmax()),
                "is infinite or too large to train on. Correct it, or list it in `data.na_values`",
            )
        _check_percent_signs(column, numbers, spelling)
        numbers = numbers / 100 if spelling == "percent" else numbers
        if keep and column.is_text and numbers.nbytes * (len(self._parsed) + 1) <= _KEPT_BYTES:
            self._parsed[column.name] = numbers
        return numbers

    def _parse(self, column: Column, spelling: Spelling, remedy: str) -> pa.ChunkedArray:
        cells, mark = without_missing(column.cells), self.mark or "."
        if spelling == "boolean":
            words = pc.index_in(pc.ascii_lower(cells), pa.array(list(TRUTH)))
            digits = pa.array([str(int(truth)) for truth in TRUTH.values()])
            cells = pc.coalesce(pc.take(digits, words), cells)
        with suppress(pa.ArrowInvalid):  # Plain numbers need no regular expression.
            if mark == ".":
                return cells.cast(pa.float64())
            if first(pc.match_substring(cells, ".")) is None:
                return pc.replace_substring(cells, ",", ".").cast(pa.float64())
        cells = _bare(cells)
        row = first(pc.invert(pc.match_substring_regex(cells, _number(mark))))
        if row is not None:
            marked = _OTHER[mark] in cells[row].as_py()
            how = f' with the decimal mark "{mark}" (`data.decimal`)' if marked else ""
            raise column.error(
                row,
                f"is not a number{how}. Correct it, list it in `data.na_values` if it means "
                f'"missing", or {remedy}',
            )
        cells = pc.replace_substring_regex(cells, f"[{_OTHER[mark]}{_SPACING}]", "")
        return pc.replace_substring(cells, ",", ".")


def _check_percent_signs(column: Column, numbers: NDArray[np.float64], spelling: Spelling) -> None:
    """Beside 12%, a bare 0.5 may be a half or half a percent."""
    signed = np.zeros(len(numbers), bool)
    if column.is_text:
        signed = pc.ends_with(column.cells, "%").fill_null(False).to_numpy()
    if (odd := (signed != (spelling == "percent")) & (np.abs(numbers) > 0)).any():
        has, others = ("no", "have one") if spelling == "percent" else ("a", "have none")
        raise column.error(
            int(odd.argmax()),
            f"has {has} percent sign, but the column's training rows {others}, so its scale is "
            "unclear. Write it as they are written",
        )
