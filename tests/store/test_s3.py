"""The storage on S3, as moto serves it."""

import random
import secrets
from contextlib import ExitStack
from datetime import timedelta
from unittest.mock import Mock

import pytest
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

from tests.support.api import problem, raise_, serve_api
from trainshed_core import s3
from trainshed_core.storage import CHUNK_BYTES, Storage
from trainshed_service import housekeeping
from trainshed_service.settings import Settings

CONTENT = random.Random(0).randbytes(2**20) * 3


@pytest.fixture(scope="module")
def fs():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield S3FileSystem(use_listings_cache=False)
    S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def bucket(fs):
    name = secrets.token_hex(8)
    fs.mkdir(name)
    return name


@pytest.fixture
def storage(bucket):
    return Storage(f"s3://{bucket}/shed")


def unfinished(fs, bucket):
    return [upload["Key"] for upload in fs.list_multipart_uploads(bucket)]


def test_a_download_is_whole_even_if_its_job_is_deleted_meanwhile(fs, bucket, tmp_path):
    weights = CONTENT * 20  # More than s3fs reads ahead.
    with serve_api(tmp_path, storage_url=f"s3://{bucket}") as api:
        job = api.start()
        job.checkpoint(0, weights)
        job.finish()
        part = api.http.get(f"{job.path}/model", headers={"Range": "bytes=5000-5999"})
        assert part.content == weights[5000:6000]
        with api.http.stream("GET", f"{job.path}/model") as response:
            assert api.http.delete(job.path).status_code == 204
            assert fs.find(bucket) == []
            assert response.read() == weights


def test_stalled_readers_hold_up_nobody_and_go_on_after_a_lost_connection(fs, bucket, storage):
    fs.pipe(f"{bucket}/shed/file", CONTENT)
    with ExitStack() as stack:
        readers = [stack.enter_context(storage.open("file")) for _ in range(12)]
        assert storage.read("file", 0, 4) == CONTENT[:4]
        start = readers[0].read(10)
        fs.loop.call_soon_threadsafe(readers[0].raw._body.close)
        assert start + readers[0].read() == CONTENT
    with pytest.raises(FileNotFoundError):
        storage.open("missing")


def test_a_draft_that_fails_leaves_no_parts(fs, bucket, storage, monkeypatch):
    def write():
        with storage.draft(max_bytes=1) as (file, _):
            file.write(bytes(CHUNK_BYTES))
            assert unfinished(fs, bucket)
            monkeypatch.setattr(file, "commit", raise_(TimeoutError()))
            file.close()

    with pytest.raises(TimeoutError):
        write()
    assert (unfinished(fs, bucket), fs.find(bucket)) == ([], [])


def test_the_parts_of_a_killed_writer_go_and_those_of_other_programs_stay(fs, bucket, storage):
    for key in ("shed/incoming/a", "shed/jobs/j1/init/b", "shed/theirs", "shed-2/jobs/c"):
        fs.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
    # moto dates every upload to 2010.
    storage.remove_unfinished(["jobs"], older_than=timedelta(days=365 * 50))
    assert len(unfinished(fs, bucket)) == 4
    housekeeping.clear_at_start(storage)
    assert sorted(unfinished(fs, bucket)) == ["shed-2/jobs/c", "shed/theirs"]


def test_the_largest_upload_fits_in_the_parts_that_s3_allows(fs, bucket, tmp_path, monkeypatch):
    limit = Settings.model_fields["max_upload_bytes"].default
    with Storage(f"s3://{bucket}").draft() as (file, _):
        assert file.blocksize * 10_000 >= limit

    monkeypatch.setattr(s3, "MAX_PARTS", 2)
    content = CONTENT * 9
    with serve_api(tmp_path, storage_url=f"s3://{bucket}", max_upload_bytes=len(content)) as api:
        spy = Mock(wraps=api.storage._fs.call_s3)
        monkeypatch.setattr(api.storage._fs, "call_s3", spy)
        ref = api.http.post("/v1/uploads", content=content).json()["ref"]
    assert [call.args[0] for call in spy.call_args_list].count("upload_part") == 2
    assert fs.cat(f"{bucket}/uploads/{ref.removeprefix('upload:')}") == content


def test_a_bucket_that_forbids_deleting_keeps_the_job(bucket, tmp_path, monkeypatch):
    with serve_api(tmp_path, storage_url=f"s3://{bucket}") as api:
        job = api.start()
        job.checkpoint(0)
        job.finish()
        monkeypatch.setattr(api.storage._fs, "rm_file", raise_(PermissionError("Access Denied")))
        assert "denies" in problem(api.http.delete(job.path), 507)["detail"]
        assert api.http.get(f"{job.path}/model").content == b"weights"


def test_a_server_that_calls_an_empty_list_of_uploads_missing_is_no_fault(
    storage, monkeypatch, caplog
):
    monkeypatch.setattr(storage._fs, "call_s3", raise_(FileNotFoundError("NoSuchUpload")))
    housekeeping.clear_at_start(storage)
    assert "could not" not in caplog.text
