import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from tests.support.data import load, whole, write_predictions
from trainshed.data.table import reading
from trainshed_core.errors import JobError

CLEAN = """\
size,price,city,label
1.5,1200,Zürich,café
-2.25,800,Oslo,tea
3,25000.5,Zürich,tea
0.125,,São Paulo,café
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def assert_is_the_clean_table(data):
    size, price = np.array([1.5, -2.25, 3, 0.125]), np.array([1200, 800, 25000.5])
    expected = np.column_stack(
        [
            (size - size.mean()) / size.std(),
            [*(price - price.mean()) / price.std(), 0],
            np.eye(3)[[2, 0, 2, 1]],
        ]
    )
    inputs, target = whole(data.train)
    torch.testing.assert_close(inputs, torch.tensor(expected, dtype=torch.float32))
    assert (target.tolist(), data.info.classes) == ([0, 1, 1, 0], ("café", "tea"))


@pytest.fixture
def read(tmp_path):
    def run(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(
            tmp_path, {"type": "table", "train": tmp_path / name, "target": "label"} | options
        )

    return run


SAVED = {
    "clean": CLEAN,
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows": SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "title": 'Drinks, by "label\n\n' + CLEAN,
    "padded title that is the target": "sep=;\nLabel;;;\n;;;\n" + SEMICOLONS,
    "blank rows": CLEAN.replace("tea\n", "tea\n\n  \n,,,\n") + "\n,\n",
    "stray spaces": CLEAN.replace(",", " , ").replace("Oslo ", '"Oslo"'),
    "letter case": CLEAN.replace("label", "LABEL").replace("3,25000.5,Zürich", "3,25000.5,ZÜRICH"),
    "decomposed accents": CLEAN.replace(
        "Paulo,café", "Paulo,cafe\N{COMBINING ACUTE ACCENT}"
    ).replace("Zürich,café", "Zürich,cafe\N{COMBINING ACUTE ACCENT}"),
    "thousands": CLEAN.replace("1200", '"1,200"').replace("25000.5", '"$25,000.50"'),
    "European thousands": SEMICOLONS.replace("1200", "1.200").replace("25000,5", "25 000,5 €"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "missing as a word": CLEAN.replace(",,", ",N/A,"),
    "separator after each row": CLEAN.replace("\n", ",\n"),
    "separator after the header": CLEAN.replace("label", "label,"),
    "separator after each data row": CLEAN.replace("\n", ",\n").replace("label,", "label"),
    "row labels": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_reads_like_the_clean_one(read, way):
    assert_is_the_clean_table(read(SAVED[way]))


def test_options_read_what_cannot_be_told_from_the_file(read):
    content = CLEAN.replace(",,", ",-999.0,").replace(",", ":").encode("mac_roman")
    assert_is_the_clean_table(read(content, separator=":", encoding="mac_roman", na_values=[-999]))


def test_a_compressed_table_is_unpacked(read):
    assert_is_the_clean_table(read(gzip.compress(CLEAN.encode()), "t.csv.gz"))


def test_parquet_reads_like_the_same_table_as_text(read):
    columns = {
        "size": pa.array([1.5, -2.25, 3, 0.125], pa.float32()),
        "price": [1200, 800, 25000.5, float("nan")],
        "tags": [[1], [2], [], None],
        "city": pa.array(["Zürich", "Oslo ", "Zürich", "São Paulo"]).dictionary_encode(),
        "Label": pa.array(["café", "tea", "tea", "café"], pa.large_string()),
        "__index_level_0__": [7, 8, 9, 10],
    }
    pyarrow.parquet.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    content = sink.getvalue().to_pybytes()
    assert_is_the_clean_table(read(content, drop=["tags"]))
    with pytest.raises(JobError, match=r'column "tags" is of type list.*data\.drop'):
        read(content)
    with pytest.raises(JobError, match="damaged or cut short"):
        read(content[:-20])


@pytest.mark.parametrize(("decimal", "mean"), [(",", 1.75), (".", 1750)])
def test_a_mark_that_may_mean_two_things_must_be_named(read, decimal, mean):
    content = "size;label\n1,250;a\n2,250;b\n"
    with pytest.raises(JobError, match=r'column "size", line 2: "1,250".*data\.decimal'):
        read(content)
    assert read(content, decimal=decimal).fitted["table"]["features"][0]["mean"] == mean


BROKEN = {
    'column "price", line 3: "8oo" is not a number': CLEAN.replace("800", "8oo"),
    'column "price", line 7: "8oo"': "Title\n\n"
    + CLEAN.replace("800", "8oo").replace("Zürich,café\n", '"Zü\nrich",café\n\n'),
    'column "size", line 4: "3,5" is not a number with the decimal mark "."': CLEAN.replace(
        "\n3,", '\n"3,5",'
    ),
    r'column "size", line 2: "\(10\)" is not a number': "size,label\n(10),a\n20,b\n",
    'column "city", line 2: a quote opens': CLEAN.replace("Zürich,c", '"Zürich,c').replace(
        "Oslo", 'Oslo"'
    ),
    'column "price", line 3: "inf" is infinite': CLEAN.replace("800", "inf"),
    'column "label", line 3: the cell is empty': CLEAN.replace("Oslo,tea", "Oslo,"),
    'line 3 has 5 cells.*after the column "label"': CLEAN.replace("Oslo", "Oslo, NO"),
    'line 3 has 3 cells.*before the column "label"': CLEAN.replace("Oslo,", ""),
    "line 3 has 3 cells.*a quote opens": CLEAN.replace("Oslo", '"Oslo'),
    'column "label", line 3: a quote opens': CLEAN.replace("Oslo,tea", 'Oslo,"tea'),
    'column "label", line 2: a quote opens': CLEAN.replace(",café", ',"café'),
    'line 6 begins with "Total"': CLEAN + "Total,27000.5,,\n",
    "column 3, line 2.*no name": CLEAN.replace("city", ""),
    '2 columns are named "size"': CLEAN.replace("price", "Size"),
    'header with the column "label".*did you mean "lable"': CLEAN.replace("label", "lable"),
    "header but no rows": "size,label\n\n",
    "it is empty": "",
    "no column with values": "label\na\nb\n",
    "workbook": b"PK\x03\x04",
    "neither Parquet nor readable text": b"\x81\x8d\xff\x00",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_table_is_refused_with_its_column_and_line(read, message):
    with pytest.raises(JobError, match=rf"^data\.train \(t\.csv\): .*{message}"):
        read(BROKEN[message])


def parquet_bytes(**columns):
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def test_parquet_that_unpacks_past_the_limit_is_refused_unless_its_bulk_is_dropped(
    read, monkeypatch
):
    monkeypatch.setattr(reading, "MAX_COLUMN_BYTES", 10**6)
    content = parquet_bytes(x=range(100), essay=["a" * 20_000] * 100, label=["a", "b"] * 50)
    with pytest.raises(JobError, match="would unpack to more than the limit"):
        read(content, "t.parquet")
    assert read(content, "t.parquet", drop=["Essay"]).info.input_shape == (1,)


def test_the_categories_of_a_parquet_column_count_once(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_COLUMN_BYTES", 10**6)
    monkeypatch.setattr(reading, "_BATCH_ROWS", 10)
    kinds = pa.array([f"{'kind' * 50}{n % 100}" for n in range(1000)]).dictionary_encode()
    content = parquet_bytes(kind=kinds, label=["a", "b"] * 500)
    assert read(content, "t.parquet").info.input_shape == (100,)


def test_a_parquet_target_is_read_even_if_it_is_dropped(read):
    data = read(parquet_bytes(x=[1, 2], label=["a", "b"]), "t.parquet", drop=["label"])
    assert whole(data.train)[1].tolist() == [0, 1]


@pytest.mark.parametrize(("field", "inputs"), [("drop", 1), ("categorical", 4)])
def test_an_input_of_a_trained_model_changes_only_in_fine_tuning(read, tmp_path, field, inputs):
    fitted = read(parquet_bytes(a=[1, 2, 4], x=[3, 5, 4], label=["a", "b", "a"]), "t.pq").fitted
    given = {"type": "table", "train": tmp_path / "t.pq", "target": "label", field: ["A"]}
    with pytest.raises(JobError, match=f'data.{field}: the model was trained on "A" as numbers'):
        load(tmp_path, given, fitted, init_from={"job": "j1"})
    tuned = load(tmp_path, given, fitted, init_from={"job": "j1", "weights_only": True})
    assert tuned.info.input_shape == (inputs,)


def test_text_that_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", len(CLEAN) - 1)
    with pytest.raises(JobError, match="over the limit"):
        read(gzip.compress(CLEAN.encode()), "t.csv.gz")


def test_a_quoted_cell_may_hold_lines_that_are_as_wide_as_rows(read):
    places = ['"7 Mill Lane\nUnit 4, York, North Yorkshire"', '"Dock ""B""\n2, Hull, East"']
    data = read("size,label,place\n" + "".join(f"{n},{'ab'[n]},{places[n]}\n" for n in (0, 1)))
    assert whole(data.train)[0].tolist() == [[-1, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("content", "target"),
    [
        ("4,0.5,1\n7,1.5,0\n2,2.5,1\n9,3.5,0\n", "2"),
        ("4,0.5,1\n7,1.5,0\n2,2.5,1\n9,3.5,0\n", "1"),
        ("4,0.5,spam\n7,1.5,ham\n2,2.5,spam\n", "spam"),
        ("4,0.5,spam\n7,1.5,ham\n2,2.5,spam\n", "label"),
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(read, content, target):
    with pytest.raises(JobError, match=r"no header, name its columns in `data\.columns`"):
        read(content, target=target)


@pytest.mark.parametrize("header", ["0,1,2,3", "w,x,2020,2", "2000,2010,2015,2016", "9,7,5,3"])
def test_columns_may_be_named_by_numbers(read, tmp_path, header):
    first, second, target, last = header.split(",")
    fitted = read(f"{header}\n4,0.5,1,6\n7,1.5,0,8\n", target=target).fitted
    (tmp_path / "new.csv").write_text(f"{first},{second},{last}\n7,0.5,8\n")
    given = {"type": "table", "predict": tmp_path / "new.csv"}
    new = load(tmp_path, given, fitted, operation="inference").predict
    assert whole(new)[0].tolist() == [[1, -1, 1]]


def test_the_target_may_be_named_like_one_of_its_classes(read):
    assert read("size,spam\n4,spam\n7,ham\n", target="spam").info.classes == ("ham", "spam")


def test_the_config_names_the_columns_of_a_file_without_a_header(read, tmp_path):
    names, _, rows = CLEAN.partition("\n")
    for content in (rows, CLEAN, rows.replace(",", "\t")):
        assert_is_the_clean_table(data := read(content, columns=names.split(",")))
    given = {"type": "table", "predict": tmp_path / "new.csv", "columns": names.split(",")}
    for content in ("1.5,1200,Zürich\n", "1.5,1200,Zürich,\n", "city,size,price\nZürich,1.5,1200"):
        given["predict"].unlink(missing_ok=True)
        given["predict"].write_text(content, encoding="utf-8")
        new = load(tmp_path, given, data.fitted, operation="inference")
        assert torch.equal(whole(new.predict)[0], whole(data.train)[0][:1])
    with pytest.raises(JobError, match=r"4 cells.*`data\.columns` has 2 names"):
        read(rows, columns=["size", "label"])


def test_predictions_carry_the_ids_of_their_rows(read, tmp_path):
    (tmp_path / "new.csv").write_text("size,Order ID,price,city\n1,007,2,Oslo\n,,,\n3,=A,4,Oslo\n")
    given = {"type": "table", "predict": tmp_path / "new.csv"}
    data = load(tmp_path, given, read(CLEAN).fitted, operation="inference")
    write_predictions(data, [torch.eye(2)], tmp_path)
    lines = (tmp_path / "predictions.csv").read_text().splitlines()
    assert [line.split(",")[:2] for line in lines] == [
        ["Order ID", "prediction"],
        ["007", "café"],
        ["'=A", "tea"],
    ]
