import io
import math

import pytest
from pyarrow import parquet

from tests.support.api import problem
from tests.support.events import Logged
from trainshed_core.at import Operation
from trainshed_core.schemas.jobs import State


@pytest.fixture
def job(each_api):
    job = each_api.start(devices=2)
    job.log([Logged(0, 1.0, weight=3), Logged(1, 2.0), Logged(2, math.nan)])
    job.log([Logged(0, 5.0, weight=1)], rank=1)
    return job


def test_history_takes_its_parameters(each_api, job):
    def means(query):
        return each_api.http.get(f"{job.path}/history?{query}").json()["mean"]

    assert means("") == [(3 * 1.0 + 5.0) / 4, 2.0, None]
    assert (means("rank=1"), means("start=1&end=1"), means("points=1")) == ([5.0], [2.0], [2.0])
    assert means("name=other") == means("operation=evaluation") == []


def test_every_format_holds_the_same_points(each_api, job):
    def get(format):
        return each_api.http.get(f"{job.path}/history", params={"format": format, "start": 1})

    rows = get("rows").json()
    assert [(row["iteration"], row["mean"], row["nonfinite"]) for row in rows] == [
        (1, 2.0, 0),
        (2, None, 1),
    ]
    assert get("csv").text.splitlines() == [
        "iteration,time,mean,min,max,nonfinite",
        '1,"2027-01-02T15:04:00.124Z",2,2,2,0',
        '2,"2027-01-02T15:04:00.125Z",,,,1',
    ]
    assert parquet.read_table(io.BytesIO(get("parquet").content))["max"].to_pylist() == [2.0, None]


def test_several_jobs_come_in_one_call(each_api, job):
    other = each_api.submit()
    found = each_api.http.get("/v1/history", params={"job": [job.id, other], "rank": 1}).json()
    assert found["histories"] == {
        job_id: each_api.http.get(f"/v1/jobs/{job_id}/history?rank=1").json()
        for job_id in (job.id, other)
    }
    problem(each_api.http.get(f"/v1/history?job={job.id}&job=jnothing"), 404)


def test_epochs_and_series(each_api, job):
    validation = Operation.TRAINING_VALIDATION
    job.log([Logged(2, 1.5, name="epoch_loss"), Logged(2, math.inf, operation=validation)])
    [epoch] = each_api.http.get(f"{job.path}/epochs").json()["epochs"]
    assert (epoch["training"], epoch[validation]) == ({"loss": 1.5}, {"loss": "Infinity"})
    series = each_api.http.get(f"{job.path}/series").json()["series"]
    assert [one["name"] for one in series] == ["epoch_loss", "loss", "loss"]


@pytest.mark.parametrize("call", ["", "/history", "/epochs", "/series", "list"])
def test_an_etag_holds_until_the_answer_changes(api, call):
    job = api.start()
    path = "/v1/jobs" if call == "list" else job.path + call
    held = {"If-None-Match": api.http.get(path).headers["etag"]}
    unchanged = api.http.get(path, headers=held)
    assert (unchanged.status_code, unchanged.content) == (304, b"")
    job.log([Logged(0), Logged(0, name="epoch_loss")])
    assert api.http.get(path, headers=held).status_code == 200


def test_a_curve_is_computed_once_but_never_outlives_its_events(api, monkeypatch):
    job = api.start()
    job.log_losses([1.0, 2.0])
    path = f"{job.path}/history"
    first = api.http.get(path).json()
    with monkeypatch.context() as patch:
        patch.setattr(api.store.history, "history", lambda *_: pytest.fail("computed again"))
        assert api.http.get(path).json() == first
    job.end(State.QUEUED)
    api.start(job.id).finish()
    assert api.http.get(path).json()["mean"] == []
    api.http.delete(job.path)
    problem(api.http.get(path), 404)
