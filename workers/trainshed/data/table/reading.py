"""From a file to a sheet, whichever format it has."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from trainshed.data.files import LocalFile
from trainshed.data.table.jsonl import read_json_lines
from trainshed.data.table.names import quoted
from trainshed.data.table.sheet import Sheet, as_text_or_numbers
from trainshed.data.table.text import read_text
from trainshed_core.config.data import Table

MAX_TEXT_BYTES = 4 * 2**30
MAX_COLUMN_BYTES = 16 * 2**30
"""Of one Parquet column, unpacked."""

_BATCH_ROWS = 8192
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')


def read_sheet(
    file: LocalFile, wanted: list[str], targets: list[str], config: Table, scratch: Path
) -> Sheet:
    """A text file's header is the first row that holds one of the `wanted` columns.

    A file without a header may lack the `targets`. The sheet needs the folder `scratch` for as
    long as it is used.
    """
    with file.path.open("rb") as stream:
        magic = stream.read(4)
    if magic in _SPREADSHEETS:
        raise file.error("this is a workbook or a zip; save the table as CSV, TSV or Parquet")
    with _refusing_damage(file):
        if magic == b"PAR1":
            return _read_parquet(file, config)
        with pa.input_stream(file.path) as stream:
            start = stream.read(1024)
        if _JSON.match(start) or {".jsonl", ".ndjson"}.intersection(file.path.suffixes[-2:]):
            return read_json_lines(file, config, scratch)
        return read_text(_read_bytes(file), file, wanted, targets, config)


@contextmanager
def _refusing_damage(file: LocalFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # The disk's fault, not the file's.
            raise
        raise file.error(f"it is damaged or cut short ({error})") from None


def _read_bytes(file: LocalFile) -> bytes:
    def chunks() -> Iterator[bytes]:
        with pa.input_stream(file.path) as stream:  # Unpacks .gz, .bz2 and .zst.
            yield from iter(partial(stream.read, 2**24), b"")

    # Counted first, since a small file may unpack to more than the node's memory.
    if any(size > MAX_TEXT_BYTES for size in accumulate(map(len, chunks()))):
        raise file.error(
            f"it is over the limit of {MAX_TEXT_BYTES / 2**30:g} GiB for CSV; save it as Parquet"
        )
    return b"".join(chunks())


def _read_parquet(file: LocalFile, config: Table) -> Sheet:
    """Only one column at a time is in memory, and one that is not used is never read."""
    parquet = pyarrow.parquet.ParquetFile(file.path)
    names, rows = parquet.schema_arrow.names, parquet.metadata.num_rows
    if not (rows and names):
        raise file.error("it has no rows")

    def load(name: str) -> pa.ChunkedArray:
        parts, size = [], 0
        with _refusing_damage(file):
            for batch in parquet.iter_batches(_BATCH_ROWS, columns=[name], use_threads=False):
                cells = batch[name]
                # Each batch of a categorical column comes with its own copy of all the categories.
                parts.append(cells.dictionary_decode() if hasattr(cells, "dictionary") else cells)
                size += parts[-1].nbytes
                # By the rows so far, so that most such columns are refused after one batch.
                if size * rows > MAX_COLUMN_BYTES * min(len(parts) * _BATCH_ROWS, rows):
                    raise file.error(
                        f"column {quoted(name)} would unpack to more than the limit of "
                        f"{MAX_COLUMN_BYTES / 2**30:g} GiB; list it in `data.drop`, or read the "
                        "file with a `python` factory"
                    )
        return as_text_or_numbers(pa.chunked_array(parts), config.na_values)

    columns = [
        (name.strip(), partial(load, name))
        for name in names
        if not name.startswith("__index_level_")  # The row labels of pandas.
    ]
    return Sheet(file, columns, rows, lambda row: f"row {row + 1}")
