"""Columns of numbers that only tell the rows apart.

A model that is given one learns the order of the file, which is often sorted by the target.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshed.data.table.sheet import Column

_ID = re.compile(r"(?i:(^|[\W_])id$|^id[\W_])|[a-z]I[dD]$")
_ROW_NUMBER = re.compile(r"(?i)index|idx|row([\W_]?(no|num|number))?|no\.?|nr\.?|#|unnamed: 0")
_WHOLE = r"^[-+]?(\d+|\d{1,3}(\D\d{3})+)([.,]0{1,2})?$"


def is_id_name(name: str) -> bool:
    return bool(_ROW_NUMBER.fullmatch(name) or _ID.search(name))


def are_ids(column: Column) -> bool:
    """Both the name and the values must say so: days and years count up too."""
    if not is_id_name(column.name) or column.cells.null_count:
        return False
    cells = column.cells.cast(pa.string())
    if not pc.all(pc.match_substring_regex(cells, _WHOLE)).as_py():
        return False
    digits = pc.unique(pc.replace_substring_regex(cells, r"[.,]0{1,2}$|[^-\d]", ""))
    if len(digits) < len(cells):
        return False
    numbered = _ROW_NUMBER.fullmatch(column.name)
    return not numbered or np.ptp(digits.cast(pa.float64()).to_numpy()) == len(digits) - 1
