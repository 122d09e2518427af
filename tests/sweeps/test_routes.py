from functools import partial

import pytest

from tests.support.api import at_once, mistakes, problem
from tests.support.sweeps import JOB, RATE, PlayedSweep, grid, validate
from trainshed_core.at import At
from trainshed_core.protocol import Progress
from trainshed_core.schemas.jobs import State
from trainshed_service import housekeeping


def rate_of(parameters):
    return parameters[RATE]


def test_a_grid_runs_each_point_as_a_job_and_names_the_best(each_api):
    sweep = PlayedSweep(each_api, grid(0.2, 0.9, 0.4, 0.1, 0.6), name="rates", labels={"a": "b"})
    assert (sweep.get()["state"], sweep.get()["trials"], sweep.get()["best"]) == ("queued", 5, None)
    done = sweep.score(rate_of)
    assert (done["state"], done["counts"]["succeeded"], done["mode"]) == ("succeeded", 5, "max")
    trials = sweep.trials()
    assert [(t["number"], t["value"]) for t in trials] == [*enumerate([0.2, 0.9, 0.4, 0.1, 0.6])]
    assert done["best"] == trials[1]
    job = each_api.http.get(f"/v1/jobs/{done['best']['job']}").json()
    assert (job["name"], job["sweep"], job["labels"]) == ("rates-1", sweep.id, {"a": "b"})
    assert job["config"]["optimizer"]["learning_rate"] == 0.9
    assert [trial["number"] for trial in sweep.trials(sort="best", limit=3)] == [1, 4, 2]
    page = each_api.http.get(f"{sweep.path}/trials?sort=value&limit=3").json()
    assert [t["number"] for t in sweep.trials(sort="value", after=page["cursor"])] == [4, 1]

    listed = each_api.http.get("/v1/sweeps?search=RATES&state=succeeded").json()
    assert (listed["sweeps"], listed["total"]) == ([done], 1)
    assert each_api.http.get(f"/v1/jobs?sweep={sweep.id}").json()["total"] == 5
    assert each_api.http.get("/v1/jobs?sweep=none&search=rates").json()["total"] == 0


def test_only_the_best_few_keep_their_checkpoints(each_api):
    sweep = PlayedSweep(each_api, grid(0.5, 0.9, 0.1, 0.7, keep=2))
    sweep.score(rate_of)
    stored = each_api.stored_files()
    for trial, kept in zip(sweep.trials(), [False, True, False, True], strict=True):
        path = f"/v1/jobs/{trial['job']}"
        assert trial["has_model"] == each_api.http.get(f"{path}/model").is_success == kept
        assert any(trial["job"] in file for file in stored) == kept
        assert each_api.http.get(path).json()["result"]["metrics"] == {"accuracy": trial["value"]}


def test_a_refusal_names_the_field_and_its_line(api):
    text = "model: {type: mlp}\ndata: {type: npz, train: /a, validation: /b}\nepochs: 1\n"
    text += "sweep:\n  trials: 2\n  parameters:\n    model.hiden: {values: [[1]]}\n"
    [error] = problem(api.http.post("/v1/sweeps", content=text), 422)["errors"]
    assert (error["field"], error["line"]) == ("sweep.parameters.model.hiden", 7)
    assert "/v1/sweeps" in mistakes(api.http.post("/v1/jobs", content=text))["sweep"]
    assert "is missing" in mistakes(api.http.post("/v1/sweeps", json=JOB))["sweep"]
    too_wide = grid(1) | {"parameters": {"devices.count": {"values": [1, 99]}}}
    found = mistakes(api.http.post("/v1/sweeps", json=JOB | {"sweep": too_wide}))
    assert "the cluster has 4" in found["sweep.parameters.devices.count"]
    problem(api.http.get("/v1/sweeps/snothing/trials"), 404)


def test_a_dry_run_stores_nothing_and_a_key_makes_one_sweep(each_api):
    post = partial(each_api.http.post, json=JOB | {"name": "once", "sweep": grid(1, 2)})
    dry = post("/v1/sweeps?dry_run=true")
    assert (dry.status_code, dry.json()["id"], dry.json()["trials"]) == (200, "", 2)
    key = {"Idempotency-Key": "the key"}
    [sweep_id] = {r.json()["id"] for r in at_once([partial(post, "/v1/sweeps", headers=key)] * 6)}
    listed = each_api.http.get("/v1/sweeps?search=once").json()["sweeps"]
    assert [sweep["id"] for sweep in listed] == [sweep_id]
    other = post("/v1/sweeps", json=JOB | {"sweep": grid(3)}, headers=key)
    assert "another config" in mistakes(other)["Idempotency-Key"]


def test_the_read_token_may_read_and_not_steer(api):
    sweep = PlayedSweep(api, grid(1))
    reader = {"Authorization": f"Bearer {api.read_token}"}
    assert api.http.get(f"{sweep.path}/trials", headers=reader).is_success
    problem(api.http.post(f"{sweep.path}/cancel", headers=reader), 403)


def test_a_pause_waits_for_running_trials_and_a_resume_goes_on(each_api):
    sweep = PlayedSweep(each_api, grid(1, 2, 3, parallel=2)).reconcile()
    job = sweep.start(0)
    assert sweep.reconcile().get()["state"] == "running"
    assert each_api.http.post(f"{sweep.path}/pause").json()["state"] == "running"
    assert sweep.reconcile().states() == ["running", "paused"]
    validate(job, 0, 0.5)
    job.end(State.QUEUED)
    assert (sweep.reconcile().get()["state"], sweep.states()) == ("paused", ["paused", "paused"])
    assert sweep.trials()[0]["value"] == 0.5
    problem(each_api.http.post(f"{sweep.path}/pause"), 409)
    problem(each_api.http.delete(sweep.path), 409)
    assert each_api.http.post(f"{sweep.path}/resume").json()["counts"]["queued"] == 2
    assert sweep.score(rate_of)["best"]["value"] == 3


def test_a_pause_reaches_scripts_that_could_not_take_it_at_once(each_api):
    settings = grid(mode="max", parameters={"script.args.q": {"values": [1, 2]}})
    sweep = PlayedSweep(each_api, settings, script={"path": "/train.py"}).reconcile()
    late, restarting = (sweep.start(number) for number in range(2))
    each_api.http.post(f"{sweep.reconcile().path}/pause")
    restarting.end(State.QUEUED)
    assert sweep.reconcile().states() == ["running", "paused"]
    each_api.store.attempts.report(late.claim, Progress(At(), None, None, suspendable=True), None)
    assert sweep.reconcile().get()["state"] == "running"
    late.end(State.QUEUED)
    assert (sweep.reconcile().get()["state"], sweep.states()) == ("paused", ["paused", "paused"])


def test_a_trial_without_a_checkpoint_has_no_model(each_api):
    sweep = PlayedSweep(each_api, grid(1)).reconcile()
    sweep.start(0).end(State.FAILED)
    assert [trial["has_model"] for trial in sweep.reconcile().trials()] == [False]


def test_a_cancel_ends_the_trials_and_a_delete_removes_them(each_api):
    sweep = PlayedSweep(each_api, grid(1, 2, 3, parallel=2)).reconcile()
    validate(sweep.start(0), 0, 0.5)
    assert each_api.http.post(f"{sweep.path}/cancel").json()["counts"]["cancelled"] == 2
    trials = sweep.reconcile().trials()
    assert [(t["state"], t["value"]) for t in trials] == [("cancelled", 0.5), ("cancelled", None)]
    for action in ("cancel", "pause", "resume"):
        problem(each_api.http.post(f"{sweep.path}/{action}"), 409)
    assert each_api.http.delete(sweep.path).status_code == 204
    for path in (sweep.path, *(f"/v1/jobs/{trial['job']}" for trial in trials)):
        problem(each_api.http.get(path), 404)
    assert not any(trials[0]["job"] in file for file in each_api.stored_files())


def test_a_sweep_takes_more_trials_and_fewer_at_once(each_api):
    sweep = PlayedSweep(each_api, grid(1, 2, 3, 4, trials=2))
    assert sweep.score(rate_of)["state"] == "succeeded"
    changed = each_api.http.patch(sweep.path, json={"trials": 99, "parallel": 1}).json()
    assert (changed["state"], changed["trials"], changed["ended_at"]) == ("running", 4, None)
    assert sweep.reconcile().states() == ["succeeded", "succeeded", "queued"]
    assert each_api.http.patch(sweep.path, json={"trials": 1}).json()["trials"] == 3
    assert sweep.score(rate_of)["counts"]["succeeded"] == 3
    assert mistakes(each_api.http.patch(sweep.path, json={"trials": 0})).keys() == {"trials"}


def test_a_trial_outlives_its_deleted_job(each_api):
    sweep = PlayedSweep(each_api, grid(1, 2, parallel=1)).reconcile()
    first = sweep.trials()[0]["job"]
    each_api.http.post(f"/v1/jobs/{first}/cancel")
    each_api.http.delete(f"/v1/jobs/{first}")
    each_api.http.delete(f"/v1/jobs/{sweep.score(rate_of)['best']['job']}")
    trials = [(t["job"], t["state"], t["value"], t["has_model"]) for t in sweep.trials()]
    assert trials == [(None, "cancelled", None, False), (None, "succeeded", 2, False)]


def test_uploads_are_kept_under_their_names_for_trials_to_come(each_api):
    def upload(name):
        return each_api.http.post(f"/v1/uploads?filename={name}", content=b"code").json()["ref"]

    parameters = {"code": {"values": [None, upload("mine.py")]}}
    sweep = PlayedSweep(each_api, grid(parameters=parameters, parallel=1))
    housekeeping.collect_uploads(each_api.store, each_api.storage, unused_seconds=-60)
    upload("theirs.py")
    assert sweep.score(lambda _: 1)["counts"]["succeeded"] == 2
    [used] = each_api.store.uploads.of_job(sweep.trials()[1]["job"])
    assert used.names == ["mine.py"]


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_importance_finds_the_parameter_that_matters(api, sampler):
    parameters = {
        "seed": {"values": [1, 2, 3]},
        RATE: {"min": 0.01, "max": 1},
        "model.dropout": {"min": 0, "max": 0.5},
    }
    sweep = PlayedSweep(api, grid(parameters=parameters, sampler=sampler, trials=30))
    assert api.http.get(f"{sweep.path}/importance").json() == {"importance": {}, "trials": 0}
    sweep.score(rate_of)
    shares = api.http.get(f"{sweep.path}/importance").json()["importance"]
    assert next(iter(shares)) == RATE
    assert sum(shares.values()) == pytest.approx(1)
