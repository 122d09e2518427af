import hashlib
import random
import socket
import tracemalloc
from functools import partial

import pytest

from tests.support.api import TOKEN, at_once, problem, serve_api, until
from trainshed_core.storage import INCOMING
from trainshed_service import layout
from trainshed_service.api.uploads import safe_name


def test_an_upload_is_stored_under_its_hash(each_api):
    content = random.Random(0).randbytes(9 * 2**20 + 1)
    sha256 = hashlib.sha256(content).hexdigest()
    assert each_api.http.head(f"/v1/uploads/{sha256}").status_code == 404
    response = each_api.http.post("/v1/uploads?filename=../my/model.py", content=content)
    assert response.status_code == 201
    assert response.json() == {"ref": f"upload:{sha256}", "size": len(content)}
    assert each_api.http.get(f"/v1/uploads/{sha256}").json() == response.json()
    assert each_api.http.head(f"/v1/uploads/{sha256}").status_code == 200
    assert each_api.storage.local_path(layout.upload(sha256)).read_bytes() == content
    assert each_api.store.uploads.of({"code": f"upload:{sha256}"})[0].names == ["model.py"]


def test_many_may_send_one_file_at_once(each_api):
    responses = at_once([partial(each_api.http.post, "/v1/uploads", content=b"same")] * 10)
    refs = {response.json()["ref"] for response in responses}
    assert refs == {f"upload:{hashlib.sha256(b'same').hexdigest()}"}
    assert each_api.storage.names_in(INCOMING) == []


def test_an_upload_is_never_whole_in_memory(tmp_path):
    with serve_api(tmp_path) as api:
        tracemalloc.start()
        try:
            response = api.http.post("/v1/uploads", content=(bytes(2**20) for _ in range(100)))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert response.json()["size"] == 100 * 2**20
    assert peak < 30 * 2**20


def test_an_upload_that_is_cut_off_leaves_nothing(api):
    head = f"POST /v1/uploads HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), timeout=30) as connection:
        connection.sendall(f"{head}Content-Length: 20000000\r\n\r\n".encode() + bytes(10_000_000))
        [draft] = until(api.stored_files)
        until(lambda: api.storage.local_path(draft).stat().st_size)
    until(lambda: not api.stored_files())
    assert api.store.uploads.forget_unused(-1) == []


def test_an_upload_past_the_limit_leaves_nothing(tmp_path):
    with serve_api(tmp_path, max_upload_bytes=1000) as api:
        refusal = problem(api.http.post("/v1/uploads", content=bytes(1001)), 413)
        assert "1,000 bytes" in refusal["detail"]
        problem(api.http.post("/v1/uploads", content=iter([bytes(600)] * 2)), 413)
        assert api.stored_files() == []
        assert api.http.post("/v1/uploads", content=bytes(1000)).status_code == 201


def test_storage_that_is_no_folder_takes_and_gives_files(tmp_path):
    with serve_api(tmp_path, storage_url=f"memory://{tmp_path.name}") as api:
        sha256 = api.http.post("/v1/uploads", content=b"rows").json()["ref"].partition(":")[2]
        assert api.storage.read(layout.upload(sha256), 0, 4) == b"rows"
        job = api.start()
        job.checkpoint(0, b"weights")
        assert api.http.get(f"{job.path}/model").content == b"weights"
        assert api.http.post("/v1/jobs", json={"init_from": {"job": job.id}}).status_code == 201
        api.storage.remove("")


@pytest.mark.parametrize(
    ("given", "safe"),
    [
        ("größe 1.csv", "größe 1.csv"),
        ("/etc/passwd", "passwd"),
        (r"C:\data\train.csv", "train.csv"),
        ("a/..", "upload"),
        ("a/", "upload"),
        ("a\nb\x1b.py", "a_b_.py"),
        ("é" * 300 + ".py", "é" * 98 + ".py"),
    ],
)
def test_a_file_name_becomes_a_safe_one(given, safe):
    assert safe_name(given) == safe
