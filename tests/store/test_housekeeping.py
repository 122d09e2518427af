"""After a crash the storage loses what is surely nobody's, and nothing else."""

import errno
import shutil
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.api import CONFIG, problem, raise_, serve_api
from trainshed_core.schemas.jobs import State
from trainshed_service import housekeeping, layout
from trainshed_service.errors import Unavailable

ROOT = Path(__file__).parents[2]
KILLED = """
import os, pathlib, sys
from tests.support.api import serve_api
from trainshed_service import housekeeping

home, source = pathlib.Path(sys.argv[1]), sys.argv[2]
die = lambda *_, **__: os.kill(os.getpid(), 9)
with serve_api(home) as api:
    {}
"""


@pytest.fixture
def api(tmp_path):
    with serve_api(tmp_path) as served:
        yield served


def keep_house(api, unused_upload_seconds=3600):
    housekeeping.clear_at_start(api.storage)
    housekeeping.keep_house(api.store, api.storage, unused_upload_seconds)


def add_job(api):
    """A finished job with an upload and a checkpoint."""
    ref = api.http.post("/v1/uploads", content=b"rows").json()["ref"]
    job = api.start(api.submit(data=CONFIG["data"] | {"train": ref}))
    job.checkpoint(0)
    job.finish()
    return job


@pytest.mark.parametrize(
    "steps",
    [
        "api.store.jobs.create = die;"
        "api.http.post('/v1/jobs', json={'init_from': {'job': source}})",
        "api.store.uploads.add = die; api.http.post('/v1/uploads', content=b'new')",
        "api.storage.publish = die; api.http.post('/v1/uploads', content=b'new')",
        "api.http.post('/v1/uploads', content=b'new'); api.storage.remove = die;"
        "housekeeping.collect_uploads(api.store, api.storage, -1)",
        "job = api.start(); job.finish(); api.http.delete(job.path);"
        "job._put(f'jobs/{job.id}/checkpoints/late/model', 'model', b'late'); die()",
    ],
    ids=["fork", "upload", "draft", "collection", "deletion"],
)
def test_what_a_killed_service_left_goes_at_the_next_start(steps, tmp_path):
    with serve_api(tmp_path) as api:
        source = add_job(api).id
        before = api.stored_files()
    killed = subprocess.run(
        [sys.executable, "-c", KILLED.format(steps), tmp_path, source], cwd=ROOT
    )
    assert killed.returncode == -signal.SIGKILL
    with serve_api(tmp_path) as api:
        assert api.stored_files() != before
        keep_house(api)
        assert api.stored_files() == before
        assert api.storage.names_in(layout.JOBS) == [source]
        assert api.store.leftovers.noted() == []


@pytest.mark.parametrize("database", ["an older copy", "another"])
def test_files_that_the_database_never_knew_are_kept_and_reported(database, tmp_path, caplog):
    with serve_api(tmp_path) as api:
        api.submit()
    if database == "an older copy":
        shutil.copyfile(tmp_path / "trainshed.db", tmp_path / "wrong.db")
    with serve_api(tmp_path) as api:
        job_id = add_job(api).id
        before = api.stored_files()
    with serve_api(tmp_path, database_url=f"sqlite:///{tmp_path}/wrong.db") as api:
        housekeeping.report_unknown_files(api.store, api.storage)
        assert job_id in caplog.text
        assert api.http.post("/v1/uploads", content=b"rows").status_code == 201
        keep_house(api, unused_upload_seconds=-1)
        assert api.stored_files() == before


def test_a_fork_that_is_being_copied_is_left_alone(tmp_path, monkeypatch):
    with serve_api(tmp_path) as api:
        source, create = add_job(api), api.store.jobs.create

        def create_slowly_and_lose_the_answer(*arguments):
            housekeeping.keep_house(api.store, api.storage, 3600)
            create(*arguments)
            raise Unavailable("the connection broke after the commit")

        monkeypatch.setattr(api.store.jobs, "create", create_slowly_and_lose_the_answer)
        problem(api.http.post("/v1/jobs", json={"init_from": {"job": source.id}}), 503)
        keep_house(api)
        fork = api.store.jobs.page().jobs[0]
        assert "model.safetensors" in api.storage.names_in(layout.init(fork.id))


def test_a_running_service_removes_a_draft_only_once_it_is_abandoned(tmp_path, monkeypatch):
    with serve_api(tmp_path) as api, api.storage.draft() as (_, draft):
        housekeeping.keep_house(api.store, api.storage, 3600)
        assert api.stored_files() == [draft]
        monkeypatch.setattr(housekeeping, "ABANDONED_AFTER", timedelta(seconds=-1))
        housekeeping.keep_house(api.store, api.storage, 3600)
        assert api.stored_files() == []


def test_files_that_cannot_be_removed_at_once_are_said_to_go_later(tmp_path, monkeypatch):
    with serve_api(tmp_path) as api:
        job = add_job(api)
        with monkeypatch.context() as patch:
            patch.setattr(api.storage, "remove", raise_(OSError(errno.EIO, "I/O error")))
            assert api.http.delete(job.path).status_code == 202
        keep_house(api)
        assert api.storage.names_in(layout.JOBS) == []


ON_READ_ONLY_STORAGE = """
import pathlib, subprocess, sys
from tests.store.test_housekeeping import add_job, problem, serve_api

with serve_api(pathlib.Path(sys.argv[1])) as api:
    job, storage = add_job(api), api.home / "storage"
    without_files = api.start()
    without_files.finish()
    subprocess.run(["mount", "--bind", "--read-only", storage, storage], check=True)
    for response in (
        api.http.post("/v1/uploads", content=b"new"),
        api.http.post("/v1/jobs", json={"init_from": {"job": job.id}}),
        api.http.delete(job.path),
    ):
        assert "read-only" in problem(response, 507)["detail"]
    assert api.http.get(f"{job.path}/model").content == b"weights"
    assert api.http.delete(without_files.path).status_code == 204
    subprocess.run(["umount", storage], check=True)
    assert api.http.delete(job.path).status_code == 204
    assert api.storage.names_in("jobs") == []
"""


def test_read_only_storage_is_named_and_a_refused_deletion_keeps_the_job(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mounting takes root")
    command = ["unshare", "--mount", sys.executable, "-c", ON_READ_ONLY_STORAGE, tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)


def test_cancelling_clears_what_a_killed_attempt_was_storing(api):
    job = api.start()
    job.checkpoint(0)
    job.artifact("kept", b"kept")
    whole = api.stored_files()
    job._put(f"{layout.checkpoint(job.id, 9, 0, 1)}/model", "model", b"cut off")
    job._put(layout.artifact(job.id, "0" * 64), "late", b"cut off")
    job.end(State.QUEUED)
    api.http.post(f"{job.path}/cancel")
    keep_house(api)
    assert (api.stored_files(), api.store.leftovers.noted()) == (whole, [])


def test_a_cancelled_script_may_still_store_its_artifacts(api):
    job = api.start(api.http.post("/v1/jobs", json={"script": {"path": "/train.py"}}).json()["id"])
    api.http.post(f"{job.path}/cancel")
    job._put(layout.artifact(job.id, "0" * 64), "late", b"not yet recorded")
    stored = api.stored_files()
    keep_house(api)
    assert api.stored_files() == stored


def test_a_clearing_that_hung_takes_nothing_of_the_next_attempt(api, monkeypatch):
    job, names_in = api.start(), api.storage.names_in

    def answer_late(folder):
        monkeypatch.setattr(api.storage, "names_in", names_in)
        job.end(State.QUEUED)
        api.start(job.id).checkpoint(9, b"newer")
        return names_in(folder)

    monkeypatch.setattr(api.storage, "names_in", answer_late)
    assert housekeeping.remove_unrecorded(api.store, api.storage, job.id, 0) == set()
    assert api.http.get(f"{job.path}/model").content == b"newer"
