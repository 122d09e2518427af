"""JSON Lines, and tables that are never in memory whole."""

import gzip
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from tests.support.data import global_batches, load, whole
from trainshed.data.table import jsonl, spool
from trainshed_core.errors import JobError

CSV = """\
n,late,mixed,on,day,label
1,,7,true,2024-01-01,a
2,,8,false,2024-01-02,b
2.5,x,9,true,,a
,y,10,,2024-01-04,b
"""
LINES = """\
{"n": 1, "late": null, "mixed": 7, "on": true, "day": "2024-01-01", "label": "a", "tags": []}
{"label": "b", "n": 2, "mixed": "8", "on": false, "day": "2024-01-02"}

{"n": 2.5, "late": "x", "mixed": 9, "on": true, "label": "a", "tags": {"k": 1}}
{"n": NaN, "late": " y", "mixed": 10, "on": null, "day": "2024-01-04", "label": "b"}
"""


@pytest.fixture
def read(tmp_path):
    def run(content, name="t.jsonl", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        config = {"type": "table", "train": tmp_path / name, "target": "label"}
        return load(tmp_path, config | options).train

    return run


@pytest.mark.parametrize("chunk", [1, 10**6])
@pytest.mark.parametrize(
    ("content", "name"),
    [
        (LINES, "t.jsonl"),
        (LINES.replace("\n", "\r\n").encode("utf-8-sig"), "t.json"),
        (gzip.compress(LINES.encode()), "t.jsonl.gz"),
    ],
    ids=["plain", "Windows", "gzip"],
)
def test_json_lines_read_like_the_same_table_as_csv(read, monkeypatch, content, name, chunk):
    monkeypatch.setattr(jsonl, "_CHUNK_CHARACTERS", chunk)
    torch.testing.assert_close(whole(read(content, name, drop=["tags"])), whole(read(CSV, "t.csv")))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES, r'column "tags" is of type list or object.*data\.drop'),
        (LINES.replace("2.5", '"2.5 kg"'), 'column "n", line 4: "2.5 kg" is not a number'),
        (LINES[:-9], "line 5 is not a JSON object"),
        ('[{"label": 1}]', "line 1 is not a JSON object"),
        (LINES.encode("utf-16"), r"not UTF-8.*data\.encoding"),
        ("\n", "no rows"),
    ],
    ids=range(6),
)
def test_broken_json_lines_are_refused_with_their_line(read, content, message):
    with pytest.raises(JobError, match=message):
        read(content)


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_a_table_is_encoded_in_a_small_part_of_its_size(tmp_path, monkeypatch, name):
    values = np.random.default_rng(0).normal(size=(4000, 60))
    rows = pa.table({f"x{n}": values[:, n] for n in range(59)} | {"label": values[:, 59]})
    if name == "t.parquet":
        pyarrow.parquet.write_table(rows, tmp_path / name, row_group_size=1000)
    else:
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows.to_pylist())))
    monkeypatch.setattr(jsonl, "_CHUNK_CHARACTERS", 2**17)
    monkeypatch.setattr(spool, "_BLOCK_BYTES", 2**16)
    peaks, append = [], spool.ColumnSpool.append

    def measured(self, column):
        peaks.append(pa.total_allocated_bytes())
        append(self, column)

    monkeypatch.setattr(spool.ColumnSpool, "append", measured)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        data = load(tmp_path, {"type": "table", "train": tmp_path / name, "target": "label"})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(peaks) - before < values.nbytes / 10
    assert peak < values.nbytes * 0.8
    expected = torch.tensor((values - values.mean(0)) / values.std(0))[:, :59].float()
    torch.testing.assert_close(torch.tensor(global_batches(data.train, 4000, ranks=2)[0]), expected)
