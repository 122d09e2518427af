import httpx
import pytest

from tests.support.api import problem
from trainshed_core.schemas.service import Ticket
from trainshed_service.api import replies
from trainshed_service.api.replies import BodyCache

# Uvicorn believes a proxy on loopback.
FROM_AFAR = {"X-Forwarded-For": "192.0.2.1"}


@pytest.fixture(scope="module")
def job(api):
    job = api.start()
    job.log_losses(range(200))
    job.checkpoint(199, model=bytes(50_000))
    return job


@pytest.mark.parametrize("call", ["/events", "/history", "/events/export"])
def test_a_large_answer_to_another_machine_is_gzipped(api, job, call):
    far, near = api.http.get(job.path + call, headers=FROM_AFAR), api.http.get(job.path + call)
    assert far.headers["content-encoding"] == "gzip"
    assert "content-encoding" not in near.headers
    assert (far.content, far.headers.get("etag")) == (near.content, near.headers.get("etag"))


@pytest.mark.parametrize(
    ("call", "accepts"), [("/series", "gzip"), ("/model", "gzip"), ("/events", "identity")]
)
def test_nothing_else_is(api, job, call, accepts):
    response = api.http.get(job.path + call, headers=FROM_AFAR | {"Accept-Encoding": accepts})
    assert response.status_code == 200
    assert "content-encoding" not in response.headers


def test_each_call_that_declares_a_304_gives_one(api, job):
    paths = api.http.get("/openapi.json").json()["paths"]
    tagged = [path for path in paths if "304" in paths[path].get("get", {}).get("responses", ())]
    assert len(tagged) >= 13
    required = {"/v1/history": {"job": job.id}, "/v1/jobs/{job_id}/axis": {"unit": "epochs"}}
    for path in tagged:
        url = httpx.URL(path.replace("{job_id}", job.id), params=required.get(path, {}))
        if "{" in url.path:
            continue
        etag = api.http.get(url).headers["etag"]
        again = api.http.get(url, headers={"If-None-Match": etag})
        assert (again.status_code, again.content, again.headers["etag"]) == (304, b"", etag), path
        assert api.http.get(url, headers={"If-None-Match": 'W/"other"'}).status_code == 200
        assert api.http.head(url).headers["etag"] == etag


def test_an_etag_spares_no_check_and_hides_no_change(api):
    job = api.start()
    held = {"If-None-Match": api.http.get(job.path).headers["etag"]}
    problem(api.http.get(job.path, headers=held | {"Authorization": "Bearer wrong"}), 401)
    job.finish()
    assert api.http.get(job.path, headers=held).json()["state"] == "succeeded"
    assert api.http.delete(job.path).status_code == 204
    problem(api.http.get(job.path, headers=held), 404)


def test_the_cache_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(replies, "CACHE_BYTES", 25_000)
    cache, made = BodyCache(), []
    for key in "abacab":
        cache.get(key, 0, lambda key=key: made.append(key) or Ticket(url="x" * 10_000))
    assert made == ["a", "b", "c", "b"]
