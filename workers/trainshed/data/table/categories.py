"""Columns of names: the categories of an input, or the classes of a target."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainshed.data.table.names import key
from trainshed.data.table.sheet import Column, first

MAX_CATEGORIES = 1000
MAX_LISTED_CATEGORIES = 100_000
"""The limit for a column that `data.categorical` lists."""

_BOOLEANS = [("true", "false"), ("yes", "no"), ("1", "0"), ("t", "f"), ("y", "n"), ("on", "off")]
TRUTH = {word: word == pair[0] for pair in _BOOLEANS for word in pair}

_WHOLE = re.compile(r"([-+]?\d+)[.,]0{1,2}")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\u200b\ufeff]")
"""A terminal's colours, the padding of fixed-width exports, and spaces of no width."""


def are_booleans(names: Iterable[str]) -> bool:
    """Single letters are codes for much else, so they count only as the whole pair."""
    words = {key(_bare(name)) for name in names}
    letters = words.intersection("tfyn")
    return bool(words) and words <= TRUTH.keys() and letters in (set(), {"t", "f"}, {"y", "n"})


def has_leading_zeros(column: Column) -> bool:
    """Whether numbers are written as codes are: some as 007, and none with a sign or a fraction."""
    if not column.is_text:
        return False
    # Few cells begin with a zero, and most columns of amounts show it in their first rows.
    cells, amount = column.cells, r"^[-+]|[.,%\p{Sc}]"
    return (
        not _has_match(cells[:100], amount)
        and _has_match(cells.filter(pc.starts_with(cells, "0")), r"^0\d+$")
        and not _has_match(cells, amount)
    )


def _has_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    return first(pc.match_substring_regex(cells, pattern)) is not None


def fit_names(
    column: Column, rows: NDArray[np.int64] | None, listed: bool, remedy: str
) -> list[str]:
    """The column's names in these rows, sorted, each in its commonest spelling.

    Unless the column is `listed` as categorical, ids are refused.
    """
    cells = column.cells.cast(pa.string())
    present = (cells if rows is None else cells.take(rows)).drop_null()
    counts = pc.value_counts(present)
    count, total = len(counts), len(present)
    like_ids = count > MAX_CATEGORIES or count > max(20, total / 2) or count == total > 5
    if count > MAX_LISTED_CATEGORIES or (like_ids and not listed):
        limit = f", over the limit of {MAX_LISTED_CATEGORIES:,}" if listed else ""
        remedy = "Leave it out, or merge its rare values" if listed else remedy
        raise column.error(
            first(pc.is_valid(cells)) or 0,
            f"is one of {count:,} different values in {total:,} rows{limit}, so the column looks "
            f"like ids or free text. {remedy}",
        )
    spellings: dict[str, str] = {}
    identity = _truth if are_booleans(counts.field("values").to_pylist()) else _bare_identity
    for each in sorted(counts.to_pylist(), key=lambda each: (-each["counts"], each["values"])):
        spellings.setdefault(identity(each["values"]), _plain(each["values"]))
    names = spellings.values()
    if all(map(_NUMBER.fullmatch, names)):
        return sorted(names, key=lambda name: (float(name), name))
    return sorted(names)


def indices_of(column: Column, names: Sequence[str]) -> NDArray[np.int64]:
    """Each cell's index in `names`, or -1.

    Failing its own name, a cell takes the only one that is the same truth value, or the same but
    for stray marks and leading zeros, which spreadsheets strip.
    """
    cells = column.cells.cast(pa.string())
    unique = pc.unique(cells)
    known = {_identity(name): index for index, name in enumerate(names)}
    loose: Callable[[str], str] = _truth if are_booleans(names) else _without_zeros
    near: dict[str, int] = {}
    for index, name in enumerate(names):
        near[loose(name)] = -1 if loose(name) in near else index
    texts = (text or "" for text in unique.to_pylist())
    found = np.array([known.get(_identity(t), near.get(loose(t), -1)) for t in texts], np.int64)
    indices: NDArray[np.int64] = found[pc.index_in(cells, unique).to_numpy()]
    return indices


def _plain(name: str) -> str:
    """pandas writes 3 as 3.0 as soon as a column has an empty cell."""
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else unicodedata.normalize("NFC", name)


def _bare(name: str) -> str:
    """Without what cannot be seen, and without a period after a word."""
    return _plain(re.sub(r"(?<=\w)\.$", "", _INVISIBLE.sub("", name)))


def _truth(name: str) -> str:
    return str(TRUTH.get(key(_bare(name))))


def _bare_identity(name: str) -> str:
    return _identity(_bare(name))


def _without_zeros(name: str) -> str:
    return re.sub(r"^0+(?=\d+$)", "", _bare_identity(name))


def _identity(name: str) -> str:
    """What all spellings of one category share. In short codes, such as Aa and aa, case counts."""
    name = _plain(unicodedata.normalize("NFKC", name))
    return name if len(name) <= 2 and key(name) != "no" else key(name)
