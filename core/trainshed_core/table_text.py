"""The top of a CSV or TSV file. The workers read it, and the service checks configs against it."""

import csv
import io
import math
import unicodedata
from collections.abc import Iterator
from itertools import islice

import charset_normalizer

HEADER_ROWS = 200
"""How far down the header is looked for."""
HEAD_CHARACTERS = 2**22
"""How much of a file's text those rows may take."""

Tops = dict[str, list[tuple[int, list[str]]]]
"""Under each separator, the last line and the cells of each of the first rows."""

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
_SEPARATORS = ",;\t|"


def key(name: str) -> str:
    """What two spellings of one name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def decode(raw: bytes, encoding: str | None) -> str | None:
    """The text, with `\\n` at each line's end. None if it is no text."""
    # How odd a table's text looks is no guide, so next to none is judged: what decodes, counts.
    decoded = charset_normalizer.from_bytes(
        raw,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=[encoding] if encoding else _ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    return None if decoded is None else str(decoded).replace("\r\n", "\n").replace("\r", "\n")


def records(text: str, separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, the last line and the cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ")
    done = 0
    for cells in reader:
        if any(trimmed := [cell.strip() for cell in cells]):
            yield done + 1, reader.line_num, trimmed
        done = reader.line_num


def top_rows(head: str, separator: str | None) -> Tops:
    return {
        each: [(line, cells) for _, line, cells in islice(records(head, each), HEADER_ROWS)]
        for each in separator or _SEPARATORS
    }


def likeliest_header(tops: Tops) -> list[str]:
    """The first of the rows that have the most cells with letters in them."""
    seen = (cells for rows in tops.values() for _, cells in rows)
    return max(seen, key=lambda c: (sum(any(map(str.isalpha, x)) for x in c), len(c)), default=[])
