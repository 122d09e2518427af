"""From a file to a sheet, whichever format it has."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from trainshed.data.files import LocalFile
from trainshed.data.table.ids import is_id_name
from trainshed.data.table.names import key
from trainshed.data.table.sheet import Sheet, is_numeric
from trainshed.data.table.text import read_text
from trainshed_core.config.data import Table

MAX_TEXT_BYTES = 4 * 2**30
MAX_PARQUET_BYTES = 16 * 2**30
"""Unpacked, and without the columns that are dropped."""

_BATCH_ROWS = 8192
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_sheet(file: LocalFile, wanted: list[str], config: Table) -> Sheet:
    """A text file's header is the first row that holds one of the `wanted` columns."""
    with file.path.open("rb") as stream:
        magic = stream.read(4)
    if magic in _SPREADSHEETS:
        raise file.error("this is a workbook or a zip; save the table as CSV, TSV or Parquet")
    try:
        if magic == b"PAR1":
            return _read_parquet(file, wanted, config)
        return read_text(_read_bytes(file), file, wanted, config)
    except (pa.ArrowInvalid, OSError) as error:
        raise file.error(f"it is damaged or cut short ({error})") from None


def _read_bytes(file: LocalFile) -> bytes:
    def chunks() -> Iterator[bytes]:
        with pa.input_stream(file.path) as stream:  # Unpacks .gz, .bz2 and .zst.
            yield from iter(partial(stream.read, 2**24), b"")

    # Counted first, since a small file may unpack to more than the node's memory.
    if any(size > MAX_TEXT_BYTES for size in accumulate(map(len, chunks()))):
        raise file.error(
            f"it is over the limit of {MAX_TEXT_BYTES / 2**30:g} GiB for text; save it as Parquet"
        )
    return b"".join(chunks())


def _read_parquet(file: LocalFile, wanted: list[str], config: Table) -> Sheet:
    dropped = set(map(key, config.drop)) - set(map(key, wanted))
    with pyarrow.parquet.ParquetFile(file.path) as parquet:
        names, rows = parquet.schema_arrow.names, parquet.metadata.num_rows
        if not (rows and names):
            raise file.error("it has no rows")
        unread = [name for name in names if key(name) in dropped and not is_id_name(name)]
        read = [name for name in names if name not in unread]
        batches, size = [], 0
        for batch in parquet.iter_batches(_BATCH_ROWS, columns=read, use_threads=False):
            batches.append(_without_dictionaries(batch))
            size += batches[-1].nbytes
            # By the rows so far, so that most such files are refused after one batch.
            if size * rows > MAX_PARQUET_BYTES * min(len(batches) * _BATCH_ROWS, rows):
                raise file.error(
                    f"it would unpack to more than the limit of {MAX_PARQUET_BYTES / 2**30:g} GiB; "
                    "list its large columns in `data.drop`, or read it with a `python` factory"
                )
    table = pa.Table.from_batches(batches)
    for name in unread:
        table = table.append_column(name, pa.nulls(rows))
    columns = [
        (name.strip(), _as_text_or_numbers(cells))
        for name, cells in zip(table.column_names, table.columns, strict=True)
        if not name.startswith("__index_level_")  # The row labels of pandas.
    ]
    return Sheet(file, columns, lambda row: f"row {row + 1}", config.na_values)


def _without_dictionaries(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Each batch of a categorical column comes with its own copy of all the categories."""
    columns = [
        c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns
    ]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)


def _as_text_or_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Other types stay as they are, and are refused only if they are used."""
    if pa.types.is_floating(cells.type):
        return pc.if_else(pc.is_nan(cells := cells.cast(pa.float64())), None, cells)
    if not is_numeric(cells.type):
        with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
            return pc.utf8_trim_whitespace(cells.cast(pa.string()))
    return cells
