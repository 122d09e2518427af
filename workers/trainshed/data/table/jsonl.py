"""JSON Lines: one object for each row. Its columns wait on disk until they are used."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.ipc

from trainshed.data.files import MAX_DATA_BYTES, LocalFile
from trainshed.data.table.sheet import Sheet, as_text_or_numbers, is_numeric
from trainshed_core.config.data import Table

MAX_LINE_CHARACTERS = 2**26
MAX_KEYS = 100_000

_CHUNK_CHARACTERS = 2**22
_NESTED = pa.list_(pa.null())


def read_json_lines(file: LocalFile, config: Table, scratch: Path) -> Sheet:
    """A key that a row lacks is a missing cell."""
    spool = scratch / "columns.arrow"
    sizes: list[int] = []
    places: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)  # Key, chunk: offset, size.
    with pa.OSFile(str(spool), "wb") as sink:
        for rows in _chunks(file, config):
            for name in dict.fromkeys(name for row in rows for name in row):
                start, batch = sink.tell(), pa.table([_cells(rows, name)], ["cells"])
                with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
                    writer.write_table(batch)
                places[name][len(sizes)] = start, sink.tell() - start
            sizes.append(len(rows))
            if len(places) > MAX_KEYS:
                raise file.error(f"its rows have more than {MAX_KEYS:,} different keys")
            file.expect_room(sink.tell(), MAX_DATA_BYTES, scratch)
    if not places:
        raise file.error("it has no rows")

    def load(name: str) -> pa.ChunkedArray:
        parts = [pa.nulls(size) for size in sizes]
        with pa.OSFile(str(spool)) as source:
            for chunk, (start, size) in places[name].items():
                parts[chunk] = pyarrow.ipc.open_stream(source.read_at(size, start)).read_all()[0]
        kinds = {part.type for part in parts} - {pa.null()}
        if _NESTED in kinds:
            return pa.chunked_array([], _NESTED)
        if kinds != {pa.int64()}:
            kinds = {pa.float64() if all(map(is_numeric, kinds)) else pa.string()}
        (kind,) = kinds
        cells = pa.chunked_array([part.cast(kind, safe=False) for part in parts], kind)
        return as_text_or_numbers(cells, config.na_values)

    def place(row: int) -> str:
        return f"line {next(islice(_lines(file, config), row, None))[0]}"

    columns = [(name.strip(), partial(load, name)) for name in places]
    return Sheet(file, columns, sum(sizes), place)


def _lines(file: LocalFile, config: Table) -> Iterator[tuple[int, str]]:
    """The number and the text of each line that is not blank."""
    with io.TextIOWrapper(pa.input_stream(file.path), config.encoding or "utf-8-sig") as text:
        lines = iter(partial(text.readline, MAX_LINE_CHARACTERS), "")
        try:
            yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        except UnicodeError:
            raise file.error("it is not UTF-8; save it so, or name its `data.encoding`") from None


def _chunks(file: LocalFile, config: Table) -> Iterator[list[dict[str, Any]]]:
    rows, size = [], 0
    for number, line in _lines(file, config):
        try:
            if len(line) == MAX_LINE_CHARACTERS:
                raise ValueError(f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters")
            if not isinstance(row := json.loads(line), dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            raise file.error(
                f"line {number} is not a JSON object ({getattr(error, 'msg', error)}). JSON Lines "
                "has one whole object on each line"
            ) from None
        rows.append(row)
        if (size := size + len(line)) >= _CHUNK_CHARACTERS:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _cells(rows: list[dict[str, Any]], name: str) -> pa.Array:
    values = [row.get(name) for row in rows]
    kinds = set(map(type, values)) - {type(None)}
    if kinds & {list, dict}:
        return pa.array([], _NESTED)
    if len(kinds) <= 1 or kinds == {int, float}:
        with suppress(pa.ArrowInvalid, OverflowError, UnicodeError):
            return pa.array(values, from_pandas=True)  # Takes NaN as missing.
    texts = (None if value is None or value != value else str(value) for value in values)
    return pa.array(
        [text and text.encode(errors="replace").decode() for text in texts], pa.string()
    )
