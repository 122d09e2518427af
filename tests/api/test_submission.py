import json
from functools import partial

import pytest

from tests.support.api import CONFIG, NODE, at_once, mistakes, problem, raise_
from trainshed_core.config import JobConfig
from trainshed_core.protocol import MODEL_FILE
from trainshed_core.schemas.cluster import Cluster
from trainshed_service import layout
from trainshed_service.errors import Unavailable

YAML = """\
name: 2027-01-02
labels: {v: 1.10}
model: {type: mlp}
data: {type: npz, train: /data/a.npz}
epochs: 2
optimizer:
  type: adam
  learning_rate: 1e-4
"""


def count(api):
    return sum(api.store.jobs.counts().values())


def post(api, config, **options):
    return api.http.post("/v1/jobs", json=config, **options)


@pytest.mark.parametrize("content_type", ["application/yaml", "application/x-www-form-urlencoded"])
def test_yaml_is_queued_with_its_defaults_filled_in(each_api, content_type):
    wakes = each_api.scheduler.wakes
    response = each_api.http.post("/v1/jobs", content=YAML, headers={"Content-Type": content_type})
    job = response.json()
    assert response.status_code == 201
    assert (job["state"], job["name"], job["labels"]) == ("queued", "2027-01-02", {"v": "1.10"})
    assert job["config"]["optimizer"]["learning_rate"] == 0.0001
    assert job["config"]["batch_size"] == 32
    assert each_api.http.get(response.headers["location"]).json() == job
    assert each_api.scheduler.wakes == wakes + 1
    assert post(each_api, job["config"]).json()["config"] == job["config"]


def test_a_mistake_is_told_at_its_field_and_line_and_nothing_is_queued(api):
    before = count(api)
    document = problem(api.http.post("/v1/jobs", content=YAML.replace("_rate", "_rat")), 422)
    message = 'unknown key; did you mean "learning_rate"?'
    assert document["errors"] == [
        {"field": "optimizer.learning_rat", "message": message, "line": 8}
    ]
    assert document["detail"] == f"optimizer.learning_rat (line 8): {message}"
    assert count(api) == before


@pytest.mark.parametrize("text", ["\0", "\ud800"])
def test_text_that_a_database_refuses_never_reaches_it(each_api, text):
    for args in {"a": text}, {text: 1}:
        model = {"type": "python", "factory": "a:b", "args": args}
        response = each_api.http.post("/v1/jobs", content=json.dumps(CONFIG | {"model": model}))
        assert "not text" in problem(response, 422)["detail"]


def test_a_dry_run_checks_all_and_makes_nothing(api):
    before = count(api), api.scheduler.wakes
    options = {"params": {"dry_run": "true"}, "headers": {"Idempotency-Key": "dry"}}
    response = post(api, CONFIG, **options)
    assert response.status_code == 200
    assert response.json()["config"] == JobConfig(**CONFIG).model_dump(mode="json")
    assert "code" in mistakes(post(api, CONFIG | {"code": "upload:" + "0" * 64}, **options))
    assert (count(api), api.scheduler.wakes) == before


def test_uploads_must_be_there(each_api):
    ref = each_api.http.post("/v1/uploads", content=b"rows").json()["ref"]
    data = {"type": "npz", "train": ref, "validation": "upload:" + "0" * 64, "predict": ref[:20]}
    found = mistakes(post(each_api, CONFIG | {"data": data}))
    assert found.keys() == {"data.validation", "data.predict"}
    assert each_api.submit(data={"type": "npz", "train": ref})


def test_a_job_that_never_fits_is_refused_unless_the_cluster_may_grow(api, monkeypatch):
    assert "has 4" in mistakes(post(api, CONFIG | {"devices": {"count": 5}}))["devices.count"]
    assert "cuda" in mistakes(post(api, CONFIG | {"devices": {"kind": "cuda"}}))["devices.count"]
    assert api.submit(devices={"count": 5, "min_count": 4})
    monkeypatch.setattr(api.scheduler, "cluster", Cluster(ready=True, may_grow=True, nodes=[NODE]))
    assert api.submit(devices={"count": 5})


@pytest.fixture
def source(each_api):
    job_id = each_api.submit(
        name="source",
        labels={"a": "b"},
        priority=5,
        seed=7,
        data={"type": "npz", "train": "/a.npz", "validation_fraction": 0.1, "shuffle": False},
        listeners=[{"type": "early_stopping"}],
        validation={"max_batches": 2},
    )
    job = each_api.start(job_id)
    job.checkpoint(9, b"the best", best=True)
    job.checkpoint(19, b"the latest")
    job.finish()
    return job


def init_files(api, job):
    stored = api.storage.local_path(layout.init(job["id"]))
    files = {path.name: path.read_bytes() for path in stored.iterdir()}
    assert {file.name for file in api.store.files.of(job["id"], "init")} == files.keys()
    return files


@pytest.mark.parametrize("forks", [False, True])
def test_twenty_clients_with_one_key_make_one_job(each_api, source, forks):
    before, folders = count(each_api), set(each_api.storage.names_in("jobs"))
    config = {"init_from": {"job": source.id}} if forks else CONFIG
    headers = {"Idempotency-Key": f"race-{forks}"}
    responses = at_once([partial(post, each_api, config, headers=headers)] * 20)
    assert {response.status_code for response in responses} == {201}
    [job_id] = {response.json()["id"] for response in responses}
    assert count(each_api) == before + 1
    assert set(each_api.storage.names_in("jobs")) - folders == ({job_id} if forks else set())


def test_a_key_stands_for_one_config_even_once_its_source_is_gone(each_api, source):
    headers = {"Idempotency-Key": "once"}
    first = post(each_api, {"init_from": {"job": source.id}, "seed": 1}, headers=headers).json()
    each_api.http.delete(source.path)
    again = f"seed: 1\ninit_from: {{job: {source.id}}}"
    assert each_api.http.post("/v1/jobs", content=again, headers=headers).json() == first
    assert "another config" in mistakes(post(each_api, CONFIG, headers=headers))["Idempotency-Key"]


def test_a_fork_inherits_the_config_and_outlives_its_source(each_api, source):
    job = post(each_api, {"init_from": {"job": source.id}, "iterations": 50}).json()
    original = each_api.http.get(source.path).json()["config"]
    assert job["config"] == original | {
        "name": "",
        "labels": {},
        "priority": 0,
        "epochs": None,
        "iterations": 50,
        "init_from": {"job": source.id, "checkpoint": 9, "weights_only": False},
    }
    each_api.http.delete(source.path)
    assert init_files(each_api, job) == {MODEL_FILE: b"the best", "state.safetensors": b"state"}


def test_a_config_with_a_model_inherits_nothing(each_api, source):
    init_from = {"job": source.id, "checkpoint": "best", "weights_only": True}
    job = post(each_api, CONFIG | {"init_from": init_from}).json()
    assert (job["config"]["seed"], job["config"]["init_from"]["checkpoint"]) == (0, 9)
    assert init_files(each_api, job) == {MODEL_FILE: b"the best"}


def test_an_evaluation_takes_the_model_and_lays_its_data_over_the_sources(each_api, source):
    config = {"operation": "evaluation", "init_from": {"job": source.id}}
    job = post(each_api, config | {"data": {"validation": "/new.npz"}}).json()
    data = job["config"]["data"]
    assert (data["type"], data["shuffle"]) == ("npz", False)
    assert (data["validation"], data["validation_fraction"]) == ("/new.npz", None)
    assert (job["config"]["epochs"], job["config"]["listeners"]) == (None, [])
    assert job["config"]["validation"]["max_batches"] is None
    assert init_files(each_api, job) == {MODEL_FILE: b"the best"}
    assert source.id in problem(each_api.http.get(f"/v1/jobs/{job['id']}/model"), 404)["detail"]


def test_a_fork_with_nothing_left_to_do_is_refused(each_api):
    job = each_api.start(each_api.submit(epochs=2))
    job.progress(19, total=20)
    job.checkpoint(9)
    job.checkpoint(19, epoch=1)
    job.finish()
    fork = {"init_from": {"job": job.id}}
    assert "has done 2 already" in mistakes(post(each_api, fork))["epochs"]
    assert "has done 20" in mistakes(post(each_api, fork | {"iterations": 20}))["iterations"]
    for config in (fork | {"epochs": 3}, {"init_from": {"job": job.id, "checkpoint": 9}}):
        assert post(each_api, config).status_code == 201


def test_a_refusal_lists_twenty_mistakes_at_most(each_api):
    refs = {f"file{n}": f"upload:{n:064x}" for n in range(30)}
    model = {"type": "python", "factory": "a:b", "args": refs}
    assert len(mistakes(post(each_api, CONFIG | {"model": model}))) == 20


def test_init_from_must_name_a_kept_checkpoint(each_api, source):
    for init_from, field, words in [
        ({"job": "jnothing"}, "init_from.job", "no job"),
        ({"job": each_api.submit()}, "init_from.checkpoint", "is queued and has no checkpoint"),
        ({"job": source.id, "checkpoint": 10}, "init_from.checkpoint", "keeps 9, 19"),
        ({"jb": source.id}, "init_from.jb", 'did you mean "job"'),
        (source.id, "init_from", "should be a mapping"),
    ]:
        for rest in {}, CONFIG:
            found = mistakes(post(each_api, rest | {"init_from": init_from}))
            assert list(found) == [field]
            assert words in found[field]


def test_a_fork_that_cannot_be_made_leaves_no_files(each_api, source, monkeypatch):
    before = each_api.stored_files()
    with monkeypatch.context() as patch:
        patch.setattr(each_api.store.jobs, "create", raise_(Unavailable("down")))
        problem(post(each_api, {"init_from": {"job": source.id}}), 503)
    assert each_api.stored_files() == before

    lost = f"{each_api.store.checkpoints.find(source.id, None).folder}/state.safetensors"
    each_api.storage.remove(lost)
    problem(post(each_api, {"init_from": {"job": source.id}}), 409)
    assert each_api.stored_files() == [path for path in before if path != lost]
