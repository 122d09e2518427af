import json

import pytest

from tests.support.api import CONFIG, SCRIPT, mistakes
from tests.support.sweeps import PlayedSweep, grid
from trainshed_service import layout


def job_of(api, job_id):
    return api.http.get(f"/v1/jobs/{job_id}").json()


def post_again(api, path, **query):
    yaml = api.http.get(f"{path}/config", params=query)
    assert yaml.headers["Content-Type"] == "application/yaml"
    return api.http.post(path.rpartition("/")[0], content=yaml.content)


def assert_copies(api, job_id, **query):
    copy = post_again(api, f"/v1/jobs/{job_id}", **query)
    assert copy.status_code == 201, copy.text
    assert json.dumps(copy.json()["config"]) == json.dumps(job_of(api, job_id)["config"])
    return copy.json()


def finished(api, **changes):
    job = api.start(api.submit(**changes))
    job.checkpoint(4, model=b"early")
    job.finish()
    return job


@pytest.mark.parametrize("defaults", [False, True])
def test_a_jobs_yaml_makes_the_same_job(each_api, defaults):
    model = {"type": "python", "factory": "a:b", "args": {"heat": 1.0, "big": 2**60 + 1, "n": None}}
    assert_copies(each_api, each_api.submit(model=model), defaults=defaults)


def test_the_yaml_is_short_and_has_the_present_name(api):
    job_id = api.submit(name="old")
    api.http.patch(f"/v1/jobs/{job_id}", json={"name": "new"})
    assert api.http.get(f"/v1/jobs/{job_id}/config").text == (
        "name: new\nmodel: {type: mlp}\ndata: {type: npz, train: /data/a.npz}\nepochs: 1\n"
    )


def test_a_sweeps_yaml_makes_the_same_sweep(api):
    sweep = PlayedSweep(api, grid(1.0, 0.1, prune="asha"))
    copy = post_again(api, sweep.path).json()
    assert json.dumps(copy["config"], sort_keys=True) == json.dumps(
        sweep.get()["config"], sort_keys=True
    )


def test_the_copy_of_a_scripts_fork_inherits_nothing(api):
    origin = finished(api, **SCRIPT, max_restarts=7)
    fork = api.http.post(
        "/v1/jobs", json={"init_from": {"job": origin.id}, "max_restarts": 3}
    ).json()
    assert assert_copies(api, fork["id"])["config"]["max_restarts"] == 3


def test_a_fork_can_be_copied_once_its_origin_is_deleted(each_api):
    origin = each_api.start()
    origin.checkpoint(4, model=b"early")
    each_api.http.patch(origin.path, json={"learning_rate_scale": 0.5})
    origin.finish()
    fork = each_api.submit(init_from={"job": origin.id}, epochs=5)
    assert each_api.http.delete(origin.path).status_code == 204

    copy = assert_copies(each_api, fork)
    assert copy["learning_rate_scale"] == 0.5
    for name, content in [("model", b"early"), ("state", b"state")]:
        with each_api.storage.open(f"{layout.init(copy['id'])}/{name}.safetensors") as file:
            assert file.read() == content


def test_a_copy_of_weights_alone_does_not_stand_in_for_a_whole_checkpoint(api):
    origin = finished(api)
    start = {"job": origin.id, "checkpoint": 4}
    tuned = api.submit(init_from=start | {"weights_only": True})
    api.http.delete(origin.path)
    assert_copies(api, tuned)
    for config in [CONFIG | {"init_from": start}, {"init_from": start | {"weights_only": True}}]:
        assert "init_from.job" in mistakes(api.http.post("/v1/jobs", json=config))


def test_a_replaced_checkpoint_is_refused_with_a_remedy_unless_a_fork_has_it(api):
    origin = api.start(api.submit(epochs=9))
    origin.checkpoint(4)
    fork = api.submit(init_from={"job": origin.id}, epochs=9)
    origin.checkpoint(9, keep_last=1)
    origin.checkpoint(14, keep_last=1)
    assert_copies(api, fork)
    late = api.http.post("/v1/jobs", json={"init_from": {"job": origin.id, "checkpoint": 9}})
    assert "it keeps 14. A job replaces its older" in mistakes(late)["init_from.checkpoint"]
