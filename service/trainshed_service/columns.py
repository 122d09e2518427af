"""The columns of an uploaded table, so that a wrong target is refused before its job queues."""

import csv
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO, NamedTuple

from trainshed_core.config import JobConfig
from trainshed_core.config.data import Table
from trainshed_core.config.uploads import find_uploads
from trainshed_core.errors import Problem, did_you_mean
from trainshed_core.storage import Storage
from trainshed_core.table_text import HEAD_CHARACTERS, decode, key, likeliest_header, top_rows
from trainshed_service import layout

_GLANCE_BYTES = 2**14
_MAX_LISTED = 30
_LABELLED = {"training": ("train", "validation"), "evaluation": ("validation",)}


class _Top(NamedTuple):
    columns: list[str]
    """The likeliest header."""
    candidates: frozenset[str]
    """The keys of all cells that the workers might take for a column's name."""


def columns_of(storage: Storage, sha256: str) -> list[str]:
    """Empty unless the upload is Parquet, or CSV or TSV that is not compressed."""
    top = _read_top(storage, sha256, HEAD_CHARACTERS, None, None)
    return top.columns if top else []


def missing_targets(storage: Storage, config: JobConfig) -> Iterator[Problem]:
    """Only where the workers would surely fail. Any doubt is left to them, who read it all."""
    table = config.data
    if not isinstance(table, Table) or table.columns or table.target is None:
        return
    targets = [table.target] if isinstance(table.target, str) else table.target
    uploads = find_uploads({"data": table.model_dump(mode="json")})
    for name in _LABELLED.get(config.operation, ()):
        if sha256 := uploads.get(f"data.{name}"):
            # Most headers are in the first few bytes, and submitting should stay quick.
            how = table.separator, table.encoding
            glance = _read_top(storage, sha256, _GLANCE_BYTES, *how)
            missing = [t for t in targets if glance and key(t) not in glance.candidates]
            if missing and (top := _read_top(storage, sha256, HEAD_CHARACTERS, *how)):
                for target in missing:
                    if key(target) not in top.candidates:
                        yield Problem("data.target", _no_column(target, name, top.columns))


def _no_column(target: str, file: str, columns: list[str]) -> str:
    listed = ", ".join(name[:60] for name in columns[:_MAX_LISTED])
    more = ", …" if len(columns) > _MAX_LISTED else ""
    return (
        f'`data.{file}` has no column "{target[:60]}"{did_you_mean(target, columns)} '
        f"(its columns are {listed}{more}; without a header, name them in `data.columns`)"
    )


def _read_top(
    storage: Storage, sha256: str, size: int, separator: str | None, encoding: str | None
) -> _Top | None:
    """From the upload's first `size` bytes. None where they do not show its columns."""
    try:
        with storage.open(layout.upload(sha256)) as file:
            head = file.read(size)
            if head.startswith(b"PAR1"):
                return _parquet_top(file)
    except FileNotFoundError:
        return None
    end = len(head)
    while len(head) == size and end and head[end - 1] >= 0x80:
        end -= 4  # A character that is cut in two would not decode, in UTF-8, -16 or -32.
    text = decode(head[:end], encoding)
    # The keys of JSON Lines may first appear in any row.
    if not text or "\0" in text or text.lstrip().startswith(("{", "[")):
        return None
    try:
        tops = top_rows(text, separator)
    except csv.Error:
        return None
    cells = chain.from_iterable(cells for rows in tops.values() for _, cells in rows)
    return _Top([name for name in likeliest_header(tops) if name], frozenset(map(key, set(cells))))


def _parquet_top(file: BinaryIO) -> _Top | None:
    import pyarrow.parquet

    try:
        names = pyarrow.parquet.read_schema(file).names
    except (pyarrow.ArrowException, OSError):
        return None
    names = [name.strip() for name in names if not name.startswith("__index_level_")]
    return _Top(names, frozenset(map(key, names)))
