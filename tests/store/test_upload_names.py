"""An upload's name decides how a job reads it, so each job keeps the one that it was given."""

from contextlib import closing

import pytest
from sqlalchemy import text

from tests.support.api import CONFIG, problem, serve_api
from tests.support.released import RELEASED
from trainshed_client import Client, uploading
from trainshed_service import layout
from trainshed_service.housekeeping import collect_uploads
from trainshed_service.store.database import Database
from trainshed_service.store.migrate import upgrade
from trainshed_service.store.store import Store
from trainshed_service.store.uploads import MAX_NAMES


@pytest.fixture
def api(tmp_path, database_url):
    with serve_api(tmp_path, database_url=database_url) as served:
        yield served


def upload(api, name):
    return api.http.post("/v1/uploads", params={"filename": name}, content=b"rows").json()["ref"]


def submit(api, ref):
    return api.submit(data=CONFIG["data"] | {"train": ref})


def name_in(api, job_id):
    [used] = api.store.uploads.of_job(job_id)
    return used.names[0]


def test_a_job_and_its_forks_keep_the_name_that_it_was_submitted_with(api):
    job = api.start(submit(api, upload(api, "train.npz")))
    job.checkpoint(0)
    for number in range(MAX_NAMES + 1):
        ref = upload(api, f"copy{number}.bin")
    fork = api.http.post("/v1/jobs", json={"init_from": {"job": job.id}}).json()["id"]
    assert name_in(api, job.id) == name_in(api, fork) == "train.npz"
    assert name_in(api, submit(api, ref)) == f"copy{MAX_NAMES}.bin"


def test_a_stored_jobs_names_are_pinned_by_the_upgrade(database_url):
    with closing(Database(database_url)) as database:
        RELEASED[0].load(database)
        upgrade(database)
        store = Store(database)
        job = store.jobs.page().jobs[0]
        before = {used.sha256: used for used in store.uploads.of(job.config)}
        assert before
        for used in before.values():
            store.uploads.add(used.sha256, used.size, "other")
        assert {used.sha256: used for used in store.uploads.of_job(job.id)} == before


def test_a_file_that_need_not_be_sent_still_gets_the_clients_name(api, tmp_path, monkeypatch):
    ref = upload(api, "other.bin")
    (tmp_path / "mine.npz").write_bytes(b"rows")
    monkeypatch.setattr(uploading, "ASK_FIRST_BYTES", 1)
    monkeypatch.setattr(api.storage, "draft", None)
    with Client(api.url, api.token) as client:
        client.upload(tmp_path / "mine.npz")
    viewer = {"Authorization": f"Bearer {api.read_token}"}
    problem(api.http.get(f"/v1/uploads/{ref}?filename=theirs", headers=viewer), 403)
    assert name_in(api, submit(api, ref)) == "mine.npz"


def test_looking_an_upload_up_keeps_it(api):
    ref = upload(api, "train.npz")
    with api.store.database.write() as connection:
        connection.execute(text("UPDATE uploads SET time = 0"))
    assert api.http.get(f"/v1/uploads/{ref}").status_code == 200
    collect_uploads(api.store, api.storage, unused_seconds=3600)
    assert name_in(api, submit(api, ref)) == "train.npz"


def test_an_upload_whose_file_is_lost_is_asked_for_again(api):
    ref = upload(api, "train.npz")
    api.storage.remove(layout.UPLOADS)
    problem(api.http.get(f"/v1/uploads/{ref}"), 404)
