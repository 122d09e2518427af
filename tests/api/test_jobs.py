from functools import partial

import pytest

from tests.support.api import at_once, mistakes, problem
from trainshed_core.schemas.jobs import State

CONFLICT, GONE = "conflict", "gone"
OUTCOMES = {
    #             cancel       pause      resume    delete
    "queued":    ("cancelled", "paused",  CONFLICT, CONFLICT),
    "starting":  ("cancelled", "paused",  CONFLICT, CONFLICT),
    "running":   ("cancelled", "running", CONFLICT, CONFLICT),
    "paused":    ("cancelled", CONFLICT,  "queued", CONFLICT),
    "succeeded": (CONFLICT,    CONFLICT,  CONFLICT, GONE),
    "failed":    (CONFLICT,    CONFLICT,  "queued", GONE),
    "cancelled": (CONFLICT,    CONFLICT,  CONFLICT, GONE),
}  # fmt: skip
ACTIONS = ("cancel", "pause", "resume", "delete")


def job_in(api, state):
    job_id = api.submit()
    if state != "queued":
        attempt = api.start(job_id, running=state != "starting")
        if state not in ("starting", "running"):
            attempt.end(State(state))
    return f"/v1/jobs/{job_id}"


def act(api, path, action):
    return api.http.delete(path) if action == "delete" else api.http.post(f"{path}/{action}")


@pytest.mark.parametrize("state", OUTCOMES)
def test_each_action_in_each_state(each_api, state):
    for action, outcome in zip(ACTIONS, OUTCOMES[state], strict=True):
        path = job_in(each_api, state)
        wakes = each_api.scheduler.wakes
        response = act(each_api, path, action)
        after = each_api.http.get(path)
        if outcome == CONFLICT:
            assert state in problem(response, 409)["detail"]
            assert after.json()["state"] == state
        elif outcome == GONE:
            assert (response.status_code, after.status_code) == (204, 404)
        else:
            assert response.json()["state"] == after.json()["state"] == outcome
        assert each_api.scheduler.wakes == wakes + (outcome != CONFLICT)


@pytest.mark.parametrize("state", OUTCOMES)
def test_all_actions_at_once_take_turns(each_api, state):
    path = job_in(each_api, state)
    actions = ACTIONS * 3
    responses = at_once([partial(act, each_api, path, action) for action in actions])
    assert {response.status_code for response in responses} <= {200, 204, 404, 409}
    done = [action for action, reply in zip(actions, responses, strict=True) if reply.is_success]
    assert done.count("cancel") <= 1
    assert done.count("delete") <= 1
    after = each_api.http.get(path)
    assert (after.status_code == 404) == ("delete" in done)
    if "cancel" in done and "delete" not in done:
        assert after.json()["state"] == "cancelled"


def test_a_running_job_pauses_once_it_has_its_checkpoint(api):
    job = api.start()
    api.http.post(f"{job.path}/pause")
    job.end(State.QUEUED)
    assert api.http.get(job.path).json()["state"] == "paused"


def test_deleting_frees_the_files_and_the_events(each_api):
    job = each_api.start()
    job.log_losses([1.0] * 10)
    job.checkpoint(9)
    job.artifact("a", b"a")
    job.finish()
    assert each_api.http.delete(job.path).status_code == 204
    assert [path for path in each_api.stored_files() if job.id in path] == []
    with each_api.store.database.read() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM track_events").scalar() == 0


def test_a_change_touches_only_its_keys(each_api):
    path = f"/v1/jobs/{each_api.submit(name='old', labels={'a': '1'}, priority=2)}"
    job = each_api.http.patch(path, json={"labels": {"b": 2}, "learning_rate_scale": 0.5}).json()
    assert (job["name"], job["labels"], job["priority"]) == ("old", {"b": "2"}, 2)
    job = each_api.http.patch(path, content="name: new\npriority: 3").json()
    assert (job["name"], job["priority"], job["learning_rate_scale"]) == ("new", 3, 0.5)
    timeline = each_api.http.get(f"{path}/timeline").json()["timeline"]
    assert timeline[-1]["reason"] == "priority changed from 2 to 3"


def test_a_bad_change_is_refused(api):
    path = job_in(api, "succeeded")
    found = mistakes(api.http.patch(path, json={"priorty": 1, "learning_rate_scale": -1}))
    assert found.keys() == {"priorty", "learning_rate_scale"}
    problem(api.http.patch(path, json={"learning_rate_scale": 2}), 409)


def test_jobs_are_found_by_state_label_and_name_and_paged(each_api):
    first, second, third = (
        each_api.submit(name=name, labels={"listed": value})
        for name, value in [("Wide 100%", "a=b"), ("wide net", "x"), ("deep", "x")]
    )
    each_api.start(third)

    def listed(query):
        page = each_api.http.get(f"/v1/jobs?label=listed&{query}").json()
        return [job["id"] for job in page["jobs"]], page["cursor"]

    assert listed("state=running,queued") == ([third, second, first], None)
    assert listed("state=running&state=failed")[0] == [third]
    assert listed("label=listed=x")[0] == listed("label=listed:x")[0] == [third, second]
    assert listed("label=listed=a=b")[0] == listed("search=%25")[0] == [first]
    assert listed("search=WIDE")[0] == [second, first]
    page, cursor = listed("limit=2")
    assert page == [third, second]
    assert listed(f"limit=2&after={cursor}") == listed(f"cursor={cursor}") == ([first], None)
