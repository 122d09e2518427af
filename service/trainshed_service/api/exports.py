"""CSV and Parquet files, streamed a batch at a time. PyArrow is loaded at the first one."""

import asyncio
import io
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal

from fastapi import Response

from trainshed_core.schemas.history import History, HistoryRow
from trainshed_core.spreadsheets import as_text
from trainshed_service.api.replies import PARQUET_TYPE, download
from trainshed_service.store.events.formats import export_schema

if TYPE_CHECKING:
    import pyarrow as pa

Format = Literal["csv", "parquet"]
MEDIA_TYPES = {"csv": "text/csv", "parquet": PARQUET_TYPE}

# Each thread that has built a batch keeps the memory for it, so all exports share two.
_builders = ThreadPoolExecutor(2, thread_name_prefix="export")


def export_events(batches: Iterable["pa.RecordBatch"], job_id: str, format: Format) -> Response:
    return _export(export_schema(), batches, f"{job_id}-events", format)


def export_history(history: History, job_id: str, format: Format) -> Response:
    import pyarrow as pa

    types = {"iteration": pa.int64(), "time": pa.timestamp("ms", "UTC"), "nonfinite": pa.int64()}
    schema = pa.schema([(name, types.get(name, pa.float64())) for name in HistoryRow.model_fields])
    columns = [pa.array(getattr(history, field.name)).cast(field.type) for field in schema]
    return _export(schema, [pa.record_batch(columns, schema=schema)], f"{job_id}-history", format)


def _export(
    schema: "pa.Schema", batches: Iterable["pa.RecordBatch"], stem: str, format: Format
) -> Response:
    write = _csv if format == "csv" else _parquet
    return download(_built(write(schema, batches)), f"{stem}.{format}", MEDIA_TYPES[format])


async def _built(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    loop = asyncio.get_running_loop()
    while (chunk := await loop.run_in_executor(_builders, next, chunks, None)) is not None:
        yield chunk


def _csv(schema: "pa.Schema", batches: Iterable["pa.RecordBatch"]) -> Iterator[bytes]:
    import pyarrow as pa
    from pyarrow import csv

    yield (",".join(schema.names) + "\n").encode()
    for batch in batches:
        cells = pa.record_batch([_cells(column) for column in batch.columns], names=schema.names)
        sink = io.BytesIO()
        csv.write_csv(cells, sink, csv.WriteOptions(include_header=False))
        yield sink.getvalue()


def _cells(column: "pa.Array") -> "pa.Array":
    """Times and numbers as the JSON spells them, and text that no spreadsheet would run."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_string(column.type):
        coded = column.dictionary_encode()
        texts = [as_text(text) for text in coded.dictionary.to_pylist()]
        return pa.array(texts, pa.string()).take(coded.indices)
    if pa.types.is_timestamp(column.type):
        return pc.replace_substring(column.cast(pa.string()), " ", "T")
    if pa.types.is_floating(column.type) and pc.all(pc.is_finite(column)).as_py() is False:
        text = pc.replace_substring(column.cast(pa.string()), "inf", "Infinity")
        return pc.replace_substring_regex(text, "-?nan", "NaN")
    return column


class _Pipe(io.RawIOBase):
    """A file whose writer counts on, while what it has written is taken away."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._parts.append(bytes(data))
        return len(self._parts[-1])

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


def _parquet(schema: "pa.Schema", batches: Iterable["pa.RecordBatch"]) -> Iterator[bytes]:
    from pyarrow import parquet

    pipe = _Pipe()
    with parquet.ParquetWriter(pipe, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
            yield pipe.take()
    yield pipe.take()
