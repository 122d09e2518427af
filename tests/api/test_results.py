"""A job's model, its result and run time, and the list that sorts by them."""

import math

import pytest

from tests.support.api import CONFIG, mistakes
from tests.support.events import Logged
from trainshed_core.at import At, Operation
from trainshed_core.protocol import ScaleChange
from trainshed_core.schemas.jobs import State
from trainshed_service.store import clock

VALIDATED = {"data": CONFIG["data"] | {"validation_fraction": 0.2}}
ASKS_FOR_THE_BEST = [
    {"listeners": [{"type": "early_stopping"}]},
    {"checkpoints": {"best": {"metric": "loss"}}},
]


def shown(api, job):
    return api.http.get(job.path).json()


@pytest.fixture
def now(monkeypatch):
    """A clock that moves only when `now[0]` is changed."""
    time = [clock.now()]
    monkeypatch.setattr(clock, "now", lambda: time[0])
    return time


@pytest.mark.parametrize("asks", ASKS_FOR_THE_BEST)
@pytest.mark.parametrize("state", ["running", "succeeded", "failed", "cancelled", "paused"])
def test_a_job_that_asks_for_its_best_gets_it_however_it_ends(api, asks, state):
    job = api.start(api.submit(**VALIDATED, **asks))
    job.checkpoint(4, b"best", best=True, metrics={"loss": 0.5})
    job.checkpoint(9, b"overfitted", metrics={"loss": 0.9})
    if state != "running":
        job.end(State(state))
    assert shown(api, job)["result"] == {"iteration": 4, "metrics": {"loss": 0.5}}
    assert api.http.get(f"{job.path}/model").content == b"best"
    for operation in ("training", "evaluation"):
        derived = {"init_from": {"job": job.id}, "operation": operation}
        config = api.http.post("/v1/jobs?dry_run=true", json=derived).json()["config"]
        assert config["init_from"]["checkpoint"] == 4


def test_any_other_jobs_result_is_that_of_its_latest_checkpoint(each_api):
    job = each_api.start()
    assert shown(each_api, job)["result"] is None
    job.checkpoint(4, best=True, metrics={"loss": 0.5})
    job.checkpoint(9, metrics={"loss": math.nan})
    job.checkpoint(11)
    assert shown(each_api, job)["result"] == {"iteration": 9, "metrics": {"loss": "NaN"}}
    each_api.http.post(f"{job.path}/cancel")
    assert shown(each_api, job)["result"] is None  # Its model was never validated.


def test_a_scripts_result_is_its_last_validation(each_api):
    response = each_api.http.post("/v1/jobs", json={"script": {"module": "train"}})
    job = each_api.start(response.json()["id"])
    validation = Operation.TRAINING_VALIDATION
    job.log([Logged(3, 0.25, name="accuracy", operation=validation)])
    job.progress(3, total=10)
    assert shown(each_api, job)["result"] == {"iteration": 3, "metrics": {"accuracy": 0.25}}
    job.checkpoint(3)
    job.log([Logged(9, 0.75, name="accuracy", operation=validation), Logged(9, 2.0)])
    job.finish()
    assert shown(each_api, job)["result"] == {"iteration": 9, "metrics": {"accuracy": 0.75}}


def test_an_evaluations_result_is_what_it_found(api):
    source = api.start(api.submit(**VALIDATED))
    source.checkpoint(7)
    config = {"operation": "evaluation", "init_from": {"job": source.id}}
    job = api.start(api.http.post("/v1/jobs", json=config).json()["id"])
    job.log([Logged(0, 0.5, operation=Operation.EVALUATION)])
    job.finish()
    assert shown(api, job)["result"] == {"iteration": 7, "metrics": {"loss": 0.5}}


@pytest.mark.parametrize("operation", ["evaluation", "inference"])
def test_a_built_in_model_is_not_applied_with_random_weights(api, operation):
    data = {"type": "npz", "validation": "/data/a.npz", "predict": "/data/a.npz"}
    config = {"operation": operation, "model": {"type": "mlp"}, "data": data}
    assert "random weights" in mistakes(api.http.post("/v1/jobs", json=config))["init_from"]
    pretrained = {"model": {"type": "python", "factory": "hub:load"}}
    assert api.http.post("/v1/jobs", json=config | pretrained).status_code == 201


def test_a_fork_keeps_the_scale_that_its_checkpoint_goes_on_with(each_api):
    job = each_api.start()
    job.checkpoint(4)
    each_api.http.patch(job.path, json={"learning_rate_scale": 0.5})
    each_api.store.attempts.scale_taken(job.claim, ScaleChange(0, 0.5, At(iteration=7)))
    job.checkpoint(9)
    job.checkpoint(14)
    each_api.http.patch(job.path, json={"learning_rate_scale": 0.1})

    def scales(**init_from):
        config = {"init_from": {"job": job.id} | init_from, "epochs": 2}
        fork = each_api.http.post("/v1/jobs", json=config).json()
        sent = each_api.store.attempts.scale_changes(fork["id"])
        return fork["learning_rate_scale"], [change.scale for change in sent]

    assert scales(checkpoint=4) == scales(weights_only=True) == (1, [])
    assert scales(checkpoint=9) == (0.5, [0.5])
    assert scales() == (0.1, [0.1])


def test_only_time_with_devices_is_run_time(each_api, now):
    job_id = each_api.submit()
    now[0] += 60_000
    job = each_api.start(job_id)
    now[0] += 2_000
    each_api.store.run_time.count()
    assert shown(each_api, job)["run_seconds"] == 2
    now[0] += 500
    job.end(State.PAUSED)
    now[0] += 60_000
    each_api.store.run_time.count()
    each_api.http.post(f"{job.path}/resume")
    job = each_api.start(job_id)
    now[0] += 1_000
    job.progress(1, total=10)
    now[0] += 60_000  # The service is down.
    each_api.store.run_time.stop_clocks()
    each_api.store.run_time.count()
    job.end(State.QUEUED)
    assert shown(each_api, job)["run_seconds"] == 3.5


@pytest.fixture(scope="module")
def ranked(each_api):
    """Names of jobs, from the oldest, for a function that lists them."""
    scores = {"b": 0.5, "": 0.7, "Étude": 0.9, "a": None, "D": 0.5, "c": math.nan}
    names = {}
    for name, score in scores.items():
        job = each_api.start(each_api.submit(name=name, labels={"ranked": "yes"}))
        if score is not None:
            job.checkpoint(0, metrics={"accuracy": score, "loss": score, "odd": score})
        job.finish()
        names[job.id] = name

    def listed(**query):
        page = each_api.http.get("/v1/jobs", params={"label": "ranked"} | query).json()
        best = {metric: names[job_id] for metric, job_id in page["best"].items()}
        return page | {"jobs": [job["name"] for job in page["jobs"]], "best": best}

    return listed


@pytest.mark.parametrize(
    ("sort", "expected"),
    [
        ("-result.accuracy", ["Étude", "", "D", "b", "c", "a"]),
        ("result.accuracy", ["D", "b", "", "Étude", "c", "a"]),
        ("result.absent", ["c", "D", "a", "Étude", "", "b"]),
        ("name", ["a", "b", "c", "D", "Étude", ""]),
        ("-name", ["Étude", "D", "c", "b", "a", ""]),
        ("created_at", ["b", "", "Étude", "a", "D", "c"]),
        ("-created_at", ["c", "D", "a", "Étude", "", "b"]),
    ],
)
def test_each_order_pages_both_ways(ranked, sort, expected):
    assert ranked(sort=sort)["jobs"] == expected
    pages = [ranked(sort=sort, limit=1)]
    while pages[-1]["cursor"]:
        pages.append(ranked(sort=sort, limit=1, after=pages[-1]["cursor"]))
    assert [(page["offset"], page["total"], *page["jobs"]) for page in pages] == [
        (offset, 6, name) for offset, name in enumerate(expected)
    ]
    assert pages[0]["previous"] is None
    for offset, page in enumerate(pages[1:], 1):
        earlier = ranked(sort=sort, limit=2, before=page["previous"])
        assert earlier["jobs"] == expected[max(offset - 2, 0) : offset]


def test_jobs_sort_by_run_time(each_api, now):
    for seconds in (2, 3, 1):
        job = each_api.start(each_api.submit(labels={"timed": ""}))
        now[0] += seconds * 1000
        job.finish()
    path = "/v1/jobs?label=timed&sort=-run_seconds&limit=2"
    first = each_api.http.get(path).json()
    second = each_api.http.get(f"{path}&after={first['cursor']}").json()
    assert [job["run_seconds"] for job in first["jobs"] + second["jobs"]] == [3, 2, 1]


def test_the_best_job_is_named_though_it_is_on_another_page(ranked):
    assert ranked(sort="created_at", limit=1)["best"] == {"accuracy": "Étude", "loss": "D"}


@pytest.mark.parametrize("search", ["étude", "ÉTU", "etude", "e\u0301tude"])
def test_search_minds_neither_case_nor_accents(ranked, search):
    assert ranked(search=search)["jobs"] == ["Étude"]


def test_a_renamed_job_is_found_by_its_new_name(api):
    job_id = api.submit(name="old")
    api.http.patch(f"/v1/jobs/{job_id}", json={"name": "Straße"})
    assert [job["id"] for job in api.http.get("/v1/jobs?search=STRASSE").json()["jobs"]] == [job_id]


@pytest.mark.parametrize("label", ["a:b", "a:b=1,2", "c,d", "c,d=x:y", "c,d:x:y"])
def test_labels_may_hold_commas_and_colons(each_api, label):
    job_id = each_api.submit(labels={"a:b": "1,2", "c,d": "x:y"})
    each_api.submit(labels={"a": "c"})
    assert each_api.http.get("/v1/jobs", params={"label": label}).json()["jobs"][0]["id"] == job_id


def test_a_bad_sort_or_cursor_is_refused(each_api, ranked):
    def refusal(**query):
        return mistakes(each_api.http.get("/v1/jobs", params=query))

    cursor = ranked(sort="name", limit=1)["cursor"]
    assert "run_seconds" in refusal(sort="-run_second")["sort"]
    assert refusal(sort="result.").keys() == {"sort"}
    assert refusal(after=cursor).keys() == refusal(after="é").keys() == {"after"}
    assert refusal(sort="name", after=cursor, before=cursor).keys() == {"before"}


def test_jobs_are_listed_by_id_with_the_best_of_those(each_api):
    ids = []
    for accuracy in (0.9, 0.5, 0.7):
        job = each_api.start()
        job.checkpoint(0, metrics={"accuracy": accuracy, "loss": accuracy, "mine": 1.0})
        ids.append(job.id)
    page = each_api.http.get("/v1/jobs", params={"id": [*ids[1:], "gone"]}).json()
    assert [job["id"] for job in page["jobs"]] == [ids[2], ids[1]]
    assert page["best"] == {"accuracy": ids[2], "loss": ids[1]}
    assert page["modes"] == {"accuracy": "max", "loss": "min"}
