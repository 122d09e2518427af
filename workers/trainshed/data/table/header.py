"""Finding a text table's header, and with it the separator."""

import re
from dataclasses import dataclass
from itertools import pairwise

from trainshed.data.files import LocalFile
from trainshed.data.table.names import key, listed, quoted
from trainshed_core.config.data import Table
from trainshed_core.errors import did_you_mean
from trainshed_core.table_text import HEADER_ROWS, likeliest_header, top_rows

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")
_NO_HEADER = "If the file has no header, name its columns in `data.columns`"


@dataclass(frozen=True, slots=True)
class Header:
    names: list[str]
    separator: str
    line: int
    """The last line that it takes up, from 1. It is 0 where the config gave the names."""


def number_places(cells: list[str]) -> list[bool]:
    return [bool(_NUMBER.fullmatch(cell.strip())) for cell in cells]


def find_header(
    head: str, file: LocalFile, wanted: list[str], targets: list[str], config: Table
) -> Header:
    """The first row of `head` that holds one of the `wanted` columns, or `data.columns`."""
    tops = top_rows(head, config.separator)
    if not any(tops.values()):
        raise file.error("it is empty")
    keys = set(map(key, wanted))
    found = [
        Header(cells, separator, line)
        for separator, rows in tops.items()
        for line, cells in rows
        if keys.intersection(map(key, cells))
    ]
    # A title may be the very word that names the target, but it stands alone in its row.
    header = min(
        found, key=lambda h: (sum(map(bool, h.names)) < 2, h.line, -len(h.names)), default=None
    )
    if config.columns:
        if header and _repeats(header, config.columns):
            return header
        firsts = {separator: rows[0][1] for separator, rows in tops.items() if rows}
        return _given_header(firsts, file, targets, config.columns)
    if header is None:
        likely = likeliest_header(tops)
        raise file.error(
            f"none of its first {HEADER_ROWS} rows is a header with the column "
            f"{quoted(wanted[0])}; the likeliest has {listed(likely)}. {_NO_HEADER}. Otherwise "
            f"check the name, `data.separator` and `data.encoding`{did_you_mean(wanted[0], likely)}"
        )
    if _is_data(header, tops[header.separator], keys):
        raise file.error(
            f"line {header.line} is the first to hold {quoted(wanted[0])}, but it looks like a row "
            f"of data: {listed(header.names)}. {_NO_HEADER}; if this is its header, list these "
            "names there"
        )
    return header


def _is_data(header: Header, rows: list[tuple[int, list[str]]], keys: set[str]) -> bool:
    """Whether the row holds a wanted name only as one of its values."""
    names, places = header.names, number_places(header.names)
    if len(keys) > 1 and keys <= set(map(key, names)):
        return False
    index = next(index for index, name in enumerate(names) if key(name) in keys)
    alike = [(line, cells) for line, cells in rows if len(cells) == len(names)]
    if not places[index]:
        same_class = (
            cells for _, cells in alike if cells[index] == names[index] and cells != names
        )
        return any(places) and places in map(number_places, same_class)
    if any(line < header.line and number_places(cells)[index] for line, cells in alike):
        return True
    # Columns may be numbered, as by pandas, or named for years.
    numbers = [name for name, is_number in zip(names, places, strict=True) if is_number]
    if all(map(_YEAR.fullmatch, numbers)):
        return False
    if len(numbers) > 1 and all(map(str.isdecimal, numbers)):
        steps = {int(later) - int(earlier) for earlier, later in pairwise(numbers)}
        if len(steps) == 1 and 0 not in steps:
            return False
    return any(line > header.line and number_places(cells) == places for line, cells in alike)


def _repeats(header: Header, columns: list[str]) -> bool:
    """Whether a file has a header after all, as one to predict for may."""
    names, given = [key(name) for name in header.names if name], list(map(key, columns))
    known = [name for name in set(names).intersection(given) if not _NUMBER.fullmatch(name)]
    return names == given or 2 * len(known) > len(names)


def _given_header(
    firsts: dict[str, list[str]], file: LocalFile, targets: list[str], columns: list[str]
) -> Header:
    """`firsts` has the first row's cells under each separator."""
    inputs = [name for name in columns if key(name) not in map(key, targets)]
    for names in (columns, inputs):
        for separator, cells in firsts.items():
            if len(cells) >= len(names) and not any(cells[len(names) :]):
                return Header(names, separator, 0)
    widest = max(firsts.values(), key=len)
    raise file.error(
        f"its first row has {len(widest)} cells ({listed(widest)}), but `data.columns` has "
        f"{len(columns)} names. Name every column, or check `data.separator`"
    )
