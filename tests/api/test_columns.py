import gzip
import io

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.support.api import CONFIG, mistakes, problem
from tests.support.users import add_user

ROWS = "Größe,width,Kind\n" + "1.5,2,été\n" * 5000


def parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table({"Größe": [1], "width": [2], "Kind": ["a"]}), file)
    return file.getvalue()


def upload(api, content):
    return api.http.post("/v1/uploads", content=content).json()["ref"]


def columns(api, ref):
    return api.http.get(f"/v1/uploads/{ref.removeprefix('upload:')}/columns").json()["columns"]


def check(api, dry_run=True, **data):
    config = CONFIG | {"data": {"type": "table", **data}}
    return api.http.post("/v1/jobs", params={"dry_run": dry_run}, json=config)


@pytest.mark.parametrize(
    "content",
    [
        ROWS.encode(),
        ROWS.encode("utf-8-sig"),
        ROWS.replace(",", "\t").encode("utf-16"),
        ROWS.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        ("Measurements\n\n" + ROWS).encode(),
        parquet(),
    ],
    ids=["plain", "bom", "utf-16", "excel", "titled", "parquet"],
)
def test_a_tables_columns_are_listed_and_its_target_must_be_one(api, content):
    ref = upload(api, content)
    assert columns(api, ref) == ["Größe", "width", "Kind"]
    assert check(api, train=ref, target=["kind", "größe"]).status_code == 200
    for dry_run in (True, False):
        message = mistakes(check(api, dry_run, train=ref, target="Kinds"))["data.target"]
        assert 'no column "Kinds"; did you mean "Kind"?' in message
        assert "Größe, width, Kind" in message


def test_the_validation_file_needs_the_target_too(api):
    train, validation = upload(api, b"x,y\n1,2\n"), upload(api, b"x,z\n1,2\n")
    refusal = mistakes(check(api, train=train, validation=validation, target="y"))
    assert "`data.validation` has no column" in refusal["data.target"]


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (b"1,2\n3,4\n", {"columns": ["x", "label"]}),
        (b"x label\n3 4\n", {"separator": " "}),
        (b'{"x": 1}\n{"x": 2, "label": 3}\n', {}),
        (gzip.compress(b"x,label\n1,2\n", mtime=0), {}),
        ((",".join(f"pixel{n}" for n in range(9000)) + ",label\n").encode(), {}),
    ],
    ids=["headerless", "separator", "json", "gzip", "wide"],
)
def test_what_the_workers_can_read_is_not_refused(api, content, keys):
    assert check(api, train=upload(api, content), target="label", **keys).status_code == 200


def test_the_columns_of_another_users_upload_stay_hidden(api):
    owner, stranger = add_user(api), add_user(api)
    ref = owner.post("/v1/uploads", content=b"salary,bonus\n1,2\n").json()["ref"]
    path = f"/v1/uploads/{ref.removeprefix('upload:')}/columns"
    assert owner.get(path).json() == {"columns": ["salary", "bonus"]}
    problem(stranger.get(path), 404)
    config = CONFIG | {"data": {"type": "table", "train": ref, "target": "label"}}
    assert list(mistakes(stranger.post("/v1/jobs", json=config))) == ["data.train"]
