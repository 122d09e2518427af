import csv
import math
import os
import pickle
from functools import partial
from pathlib import Path

import httpx
import pytest

from tests.support.api import CONFIG
from tests.support.events import Logged
from trainshed_client import (
    Client,
    Conflict,
    Invalid,
    NotFound,
    TrainshedError,
    Unauthorized,
    Unreachable,
)
from trainshed_core.at import Operation
from trainshed_core.config import JobConfig
from trainshed_core.schemas.jobs import Artifact


def test_a_dict_a_model_and_a_file_make_the_same_job(client):
    config = CONFIG | {"listeners": [{"type": "time_limit", "seconds": 5}]}
    Path("job.yaml").write_text(
        "model: {type: mlp}\ndata: {type: npz, train: /data/a.npz}\nepochs: 1\n"
        "listeners: [{type: time_limit, seconds: 5}]"
    )
    jobs = [client.submit(each) for each in (config, JobConfig(**config), "job.yaml")]
    assert jobs[0].config == jobs[1].config == jobs[2].config
    assert len({job.id for job in jobs}) == 3


def test_it_reads_all_that_a_job_stored(api, client):
    job = api.start(api.submit(name="read me", labels={"test": "reads"}))
    job.log_losses([2.0, math.nan, 1.0])
    job.log([Logged(2, 1.5, name="epoch_loss")])
    job.print("hello")
    job.checkpoint(1, b"older", best=True)
    job.checkpoint(2, b"newer")
    job.artifact("plots/a b#?.txt", b"art")
    job.finish()

    assert [found.id for found in client.jobs("succeeded", "test=reads").jobs] == [job.id]
    assert client.jobs("failed", "test=reads").jobs == []
    assert math.isnan(client.events(job.id, "loss").events[1].value)
    assert client.history(job.id).mean == [2.0, None, 1.0]
    assert client.histories([job.id], start=2)[job.id].mean == [1.0]
    assert [series.events for series in client.series(job.id)] == [1, 3]
    assert [epoch.training["loss"] for epoch in client.epochs(job.id)] == [1.5]
    assert [line.text for line in client.logs(job.id).lines] == ["hello"]
    assert [kept.best for kept in client.checkpoints(job.id)] == [True, False]
    assert client.timeline(job.id).timeline[-1].state == "succeeded"
    assert client.download_model(job.id, "new/m").read_bytes() == b"newer"
    assert client.download_model(job.id, "new/m", "best").read_bytes() == b"older"
    assert client.download_artifacts(job.id, "out") == [Path("out/plots/a b#?.txt")]
    assert Path("out/plots/a b#?.txt").read_bytes() == b"art"
    assert client.export_history(job.id, "h.parquet").read_bytes()[:4] == b"PAR1"
    with client.export_events(job.id, "e.csv", name="loss").open() as file:
        assert [row["iteration"] for row in csv.DictReader(file)] == ["0", "1", "2"]


def test_it_reads_the_service_itself(api, client):
    assert client.healthy()
    assert client.ready()
    assert client.cluster().nodes[0].hostname == "lab"
    assert "epochs" in client.schema()["properties"]
    assert "trainshed_" in client.metrics()
    assert (client.whoami(), Client(token=api.read_token).whoami()) == ("write", "read")


def test_refusals_are_typed_and_carry_the_problem(api, client):
    with pytest.raises(Invalid) as invalid:
        client.submit(CONFIG | {"devices": {"count": 99}})
    assert (invalid.value.status, list(invalid.value.fields)) == (422, ["devices.count"])
    assert pickle.loads(pickle.dumps(invalid.value)).problem == invalid.value.problem
    with pytest.raises(NotFound):
        client.delete("../cluster")
    with pytest.raises(Conflict, match="cancel it"):
        client.delete(api.submit())
    with pytest.raises(Unauthorized):
        Client(token=api.read_token).submit(CONFIG)
    with pytest.raises(Unauthorized, match="does not accept this token"):
        Client(token="wrong").jobs()


def test_a_submission_whose_answer_is_lost_makes_one_job(client, wire):
    wire.to_lose = ["POST"]
    job = client.submit(CONFIG | {"name": "only once"})
    assert len(wire.paths("POST")) == 2
    assert [found.id for found in client.jobs(search="only once").jobs] == [job.id]


def test_a_change_whose_answer_is_lost_is_no_error(api, client, wire):
    job = api.submit()
    for call, state in {"pause": "paused", "resume": "queued", "cancel": "cancelled"}.items():
        wire.to_lose = ["POST"]
        assert getattr(client, call)(job).state == state
    with pytest.raises(Conflict):
        client.cancel(job)
    wire.to_lose = ["DELETE"]
    client.delete(job)
    with pytest.raises(NotFound):
        client.delete(job)


def test_a_repeated_cancel_of_a_job_that_succeeded_is_still_refused(api, client, wire):
    job = api.start()
    job.finish()
    wire.to_lose = ["POST"]
    with pytest.raises(Conflict):
        client.cancel(job.id)


def test_a_curve_comes_from_the_first_operation_that_has_it(api, client):
    job, empty = api.start(), api.submit()
    validated = partial(Logged, 0, operation=Operation.TRAINING_VALIDATION)
    job.log([validated(0.5, name="accuracy"), validated(3.0), Logged(0, 2.0)])
    assert client.history(job.id).mean == [2.0]
    assert client.history(job.id, "accuracy").mean == [0.5]
    assert client.history(job.id, "accuracy", operation="training").mean == []
    assert client.histories([empty, job.id], "accuracy")[job.id].mean == [0.5]
    assert ",0.5," in client.export_history(job.id, "a.csv", "accuracy").read_text()


def test_a_download_that_breaks_off_leaves_the_earlier_file(api, monkeypatch):
    job = api.start()
    job.checkpoint(0)
    Path("model").write_text("earlier")

    def break_off(response):
        yield b"wei"
        raise httpx.ReadError("connection reset")

    monkeypatch.setattr(httpx.Response, "iter_bytes", break_off)
    with pytest.raises(Unreachable):
        Client(retries=0).download_model(job.id, "model")
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"model": "earlier"}


@pytest.mark.parametrize("name", ["../up", "a/../../up", "{here}/up", "link/up", "."])
def test_an_artifact_cannot_land_outside_the_folder(client, monkeypatch, tmp_path, name):
    Path("out").mkdir()
    Path("out/link").symlink_to(tmp_path)
    named = [Artifact(name=name.format(here=tmp_path), size=1)]
    monkeypatch.setattr(client, "artifacts", lambda job: named)
    with pytest.raises(TrainshedError, match="outside out"):
        client.download_artifacts("j1", "out")


@pytest.mark.parametrize("replaced", [False, True])
def test_a_broken_download_goes_on_where_it_was(api, client, monkeypatch, tmp_path, replaced):
    job, statuses, whole = api.start(), [], httpx.Response.iter_bytes
    job.checkpoint(0, b"the weights")

    def break_once(response):
        statuses.append(response.status_code)
        if len(statuses) > 1:
            yield from whole(response)
            return
        yield next(whole(response, 4))
        if replaced:
            job.checkpoint(1, b"new weights")
        raise httpx.ReadError("connection reset")

    monkeypatch.setattr(httpx.Response, "iter_bytes", break_once)
    saved = client.download_model(job.id, tmp_path / "model").read_bytes()
    expected = ([200, 200], b"new weights") if replaced else ([200, 206], b"the weights")
    assert (statuses, saved) == expected


def test_an_export_takes_no_false_suffix_and_replaces_no_pipe(api, client, tmp_path):
    job = api.submit()
    with pytest.raises(Invalid, match=r"\.json"):
        client.export_events(job, tmp_path / "events.json")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Invalid, match="not a regular file"):
        client.export_events(job, tmp_path / "pipe")
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]
