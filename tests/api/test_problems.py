import errno

import pytest

from tests.support.api import CONFIG, mistakes, problem, raise_
from trainshed_core.config.parsing import MAX_CONFIG_BYTES
from trainshed_service.errors import DiskFull, Unavailable


def test_an_unknown_path_or_method_gets_a_problem(api):
    assert "/openapi.json" in problem(api.http.get("/v1/job"), 404)["detail"]
    problem(api.http.get("/docs"), 404)
    response = api.http.put("/v1/jobs/j1")
    problem(response, 405)
    assert response.headers["allow"] == "GET, PATCH, DELETE"


@pytest.mark.parametrize(
    "call",
    ["", "/events", "/events/export", "/history", "/epochs", "/series", "/logs", "/timeline",
     "/checkpoints", "/artifacts", "/artifacts/a", "/model", "/events?wait=30"],
)  # fmt: skip
def test_a_job_that_is_not_there_is_not_found(each_api, call):
    for job_id in "jnothing", "j%00", "%F0%9F%94%A5":
        assert "no job" in problem(each_api.http.get(f"/v1/jobs/{job_id}{call}"), 404)["detail"]


@pytest.mark.parametrize(
    ("query", "field", "words"),
    [
        ("jobs?stat=queued", "stat", 'did you mean "state"'),
        ("jobs?state=runing", "state", 'did you mean "running"'),
        ("jobs?limit=1001", "limit", "at most 1000"),
        ("jobs?after=x", "after", "not a cursor"),
        ("jobs?search=a%00", "search", "NUL"),
        ("jobs/{}/events?limit=10001", "limit", "at most 10000"),
        ("jobs/{}/events?wait=31", "wait", "at most 30"),
        ("jobs/{}/events?wait=nan", "wait", "at most 30"),
        ("jobs/{}/events?after=x", "after", "not a cursor"),
        ("jobs/{}/events?rank=99999999999999999999", "rank", "at most"),
        ("jobs/{}/history?points=0", "points", "at least 1"),
        ("jobs/{}/history?start=a", "start", "a whole number"),
        ("jobs/{}/history?format=cvs", "format", 'did you mean "csv"'),
        ("jobs/{}/model?checkpoint=last", "checkpoint", 'did you mean "latest"'),
        ("history", "job", "is missing"),
        ("history?points=100000&job=a,b,c,d,e,f,g,h,i,j,k", "points", "for 11 jobs"),
    ],
)
def test_a_bad_parameter_is_named(api, query, field, words):
    found = mistakes(api.http.get("/v1/" + query.format(api.submit())))
    assert list(found) == [field]
    assert words in found[field]


def test_an_empty_parameter_means_any(api):
    job = api.start()
    job.log_losses([1.0, 2.0])
    page = api.http.get(f"{job.path}/events?name=&operation=&rank=&epoch=&attempt=&after=&limit=")
    assert len(page.json()["events"]) == 2


def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_its_size(api):
    body = b"#" * (MAX_CONFIG_BYTES + 1)
    assert "1,048,576" in problem(api.http.post("/v1/jobs", content=body), 413)["detail"]
    problem(api.http.post("/v1/jobs", content=iter([body])), 413)
    problem(api.http.patch("/v1/jobs/j1", content=body), 413)


def test_a_form_or_a_compressed_body_is_refused(api):
    form = api.http.post("/v1/uploads", files={"file": b"a,b"})
    assert "--data-binary" in problem(form, 415)["detail"]
    problem(api.http.post("/v1/uploads", content=b"x", headers={"Content-Encoding": "gzip"}), 415)


def test_an_absent_database_asks_for_a_retry(api, stranger, monkeypatch):
    monkeypatch.setattr(api.store.database, "read", raise_(Unavailable("Cannot reach db.internal")))
    response = api.http.get("/v1/jobs")
    problem(response, 503)
    assert response.headers["retry-after"] == "1"
    assert "db.internal" not in problem(stranger.get("/readyz"), 503)["detail"]
    assert stranger.get("/healthz").status_code == 200
    assert "trainshed_database_up 0.0" in api.http.get("/metrics").text
    monkeypatch.undo()
    assert api.http.get("/v1/jobs").status_code == 200


def test_a_full_disk_says_so_and_leaves_nothing(api, monkeypatch):
    monkeypatch.setattr(api.storage, "publish", raise_(OSError(errno.ENOSPC, "No space left")))
    problem(api.http.post("/v1/uploads", content=b"x"), 507)
    assert api.stored_files() == []
    monkeypatch.setattr(api.store.jobs, "create", raise_(DiskFull("The disk is full")))
    problem(api.http.post("/v1/jobs", json=CONFIG), 507)


def test_a_fault_of_the_service_shows_no_detail(api, monkeypatch):
    monkeypatch.setattr(api.store.jobs, "get", raise_(RuntimeError("an inner secret")))
    assert "secret" not in problem(api.http.get("/v1/jobs/j1"), 500)["detail"]
    monkeypatch.undo()
    problem(api.http.get("/v1/jobs/j1"), 404)


def test_natural_slips_get_their_remedy(api):
    job = api.start()
    job.finish()
    short = mistakes(api.http.get(f"{job.path}/history?operation=validation"))
    assert 'did you mean "training_validation"' in short["operation"]
    joined = mistakes(api.http.post("/v1/jobs", content="name: aepochs: 3"))
    assert "--data-binary" in joined[""]
    assert "fork it" in problem(api.http.post(f"{job.path}/resume"), 409)["detail"]
