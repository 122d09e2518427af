"""Every route that the app has, called by everybody. A new route is covered as it is added."""

import re

import pytest
from fastapi.routing import iter_route_contexts

from tests.support.api import CONFIG, READ_TOKEN, mistakes, problem
from tests.support.users import As, add_user
from trainshed_service.api.guard import needs_token
from trainshed_service.sweeps.reconciler import Reconciler

EVERYBODY = {"viewer", "stranger", "owner", "admin"}
"""The stranger is a member who does not own the job."""


def who_may(method, path):
    """The rules, stated apart from what the routes declare."""
    if path.startswith("/v1/users"):
        return {"admin"}
    if path == "/v1/tokens/{token_id}":
        return {"owner", "admin"}
    if path in ("/v1/tokens", "/v1/tickets"):
        return EVERYBODY
    if method in ("GET", "HEAD"):
        shows_inputs = "/inputs" in path or path.endswith("/columns")
        return EVERYBODY - {"viewer"} if shows_inputs else EVERYBODY
    return {"owner", "admin"} if "{" in path else EVERYBODY - {"viewer"}


@pytest.fixture(scope="module")
def callers(api):
    roles = {"viewer": "viewer", "stranger": "member", "owner": "member", "admin": "admin"}
    return {who: add_user(api, role) for who, role in roles.items()}


@pytest.fixture(scope="module")
def routes(api):
    found = [
        (method, route.path)
        for route in iter_route_contexts(api.app.routes)
        for method in route.methods
        if needs_token(route.path)
    ]
    assert len(found) > 40
    return found


def things_of(api, owner):
    job = api.start(owner.submit())
    job.log_losses([1.0])
    job.checkpoint(0)
    return {
        "job_id": job.id,
        "sweep_id": owner.sweep(),
        "token_id": owner.post("/v1/tokens", json={}).json()["id"],
    }


def call(caller, method, path, things):
    filled = re.sub(r"\{(\w+).*?\}", lambda name: things.get(name[1], "0"), path)
    return caller.request(method, filled, json=None if method in ("GET", "HEAD") else {})


@pytest.mark.parametrize("who", sorted(EVERYBODY))
def test_each_route_refuses_exactly_those_who_may_not_call_it(api, callers, routes, who):
    things = things_of(api, callers["owner"])
    for method, path in routes:
        response = call(callers[who], method, path, things)
        assert response.status_code < 500, (method, path)
        assert response.status_code != 401, (method, path)
        assert (response.status_code == 403) == (who not in who_may(method, path)), (method, path)
    states = [
        api.http.get(f"/v1/{kind}s/{things[f'{kind}_id']}").json() for kind in ("job", "sweep")
    ]
    untouched = [each.get("state") for each in states] == ["running", "queued"]
    assert untouched == (who in ("viewer", "stranger"))


def test_a_revoked_token_fails_on_every_route_even_for_a_cached_answer(api, routes):
    user = add_user(api, "admin")
    things = things_of(api, user)
    history = f"/v1/jobs/{things['job_id']}/history"
    etag = user.get(history).headers["etag"]
    assert user.get(history, headers={"If-None-Match": etag}).status_code == 304
    ticket = user.post("/v1/tickets", json={"path": history}).json()["url"]

    first = user.get("/v1/tokens").json()["tokens"][0]
    assert user.delete(f"/v1/tokens/{first['id']}").status_code == 204
    problem(user.get(history, headers={"If-None-Match": etag}), 401)
    problem(As(api, "none").get(ticket), 401)
    for method, path in routes:
        assert call(user, method, path, things).status_code == 401, (method, path)


def test_a_changed_role_holds_from_the_next_request(api):
    user = add_user(api)
    job_id = user.submit()
    api.http.patch(f"/v1/users/{user.name}", json={"role": "viewer"})
    assert "needs the role member" in problem(user.post(f"/v1/jobs/{job_id}/cancel"), 403)["detail"]


def test_a_refusal_names_the_owner(callers):
    job_id = callers["owner"].submit()
    refusal = problem(callers["stranger"].post(f"/v1/jobs/{job_id}/cancel"), 403)
    assert callers["owner"].name in refusal["detail"]
    problem(callers["stranger"].post("/v1/jobs/jnothing/cancel"), 404)


def test_trials_belong_to_their_sweeps_owner(api, callers):
    owner = callers["owner"]
    sweep_id = owner.sweep()
    Reconciler(api.backend).reconcile([sweep_id])
    trials = owner.get("/v1/jobs", params={"sweep": sweep_id}).json()["jobs"]
    assert [trial["owner"] for trial in trials] == [owner.name] * 2
    problem(callers["stranger"].post(f"/v1/jobs/{trials[0]['id']}/cancel"), 403)
    listed = owner.get("/v1/sweeps", params={"owner": owner.name}).json()["sweeps"]
    assert (listed[0]["id"], listed[0]["owner"]) == (sweep_id, owner.name)
    assert owner.get("/v1/sweeps", params={"owner": "nobody"}).json()["sweeps"] == []


def test_a_fork_belongs_to_who_made_it(api, callers):
    source = api.start(add_user(api, max_priority=5).submit(priority=5))
    source.checkpoint(0)
    forker = add_user(api, max_priority=0)
    fork = forker.post("/v1/jobs", json={"init_from": {"job": source.id}, "epochs": 9}).json()
    assert (fork["owner"], fork["priority"]) == (forker.name, 0)


def test_an_idempotency_key_is_its_users_own(each_api):
    ann, bob = add_user(each_api), add_user(each_api)
    key = {"Idempotency-Key": "nightly"}
    first, second, again, services = (
        user.post("/v1/jobs", json=CONFIG | {"name": name}, headers=key).json()
        for user, name in [(ann, "a"), (bob, "b"), (ann, "a"), (each_api.http, "c")]
    )
    assert [job["owner"] for job in (first, second, services)] == [ann.name, bob.name, "service"]
    assert again["id"] == first["id"]


def test_an_upload_is_private_until_a_job_uses_it(each_api):
    ann, bob = add_user(each_api), add_user(each_api)
    ref = ann.post("/v1/uploads?filename=a.py", content=ann.name).json()["ref"]
    path = f"/v1/uploads/{ref.removeprefix('upload:')}"
    problem(bob.get(path), 404)
    problem(As(each_api, READ_TOKEN).get(path), 404)
    assert "no such upload" in mistakes(bob.post("/v1/jobs", json=CONFIG | {"code": ref}))["code"]
    replaced = {"metric": "loss", "sampler": "grid", "parameters": {"code": {"values": ["/a.py"]}}}
    with pytest.raises(AssertionError, match="no such upload"):
        bob.sweep(code=ref, sweep=replaced)
    assert ann.get(path).status_code == each_api.http.get(path).status_code == 200

    ann.submit(code=ref)
    assert bob.get(path).status_code == 200
    assert each_api.store.uploads.of_job(bob.submit(code=ref))[0].names == ["a.py"]


def test_nobody_renames_anothers_upload(each_api):
    ann, bob = add_user(each_api), add_user(each_api)
    ref = ann.post("/v1/uploads?filename=net.py", content=ann.name).json()["ref"]
    bob.post("/v1/uploads?filename=torch.py", content=ann.name)
    assert each_api.store.uploads.of_job(ann.submit(code=ref))[0].names == ["net.py"]
    assert each_api.store.uploads.of_job(bob.submit(code=ref))[0].names == ["torch.py"]


def test_the_timeline_says_who_did_each_thing(each_api):
    ann, root = add_user(each_api), add_user(each_api, "admin")
    job = each_api.start(ann.submit())
    root.patch(job.path, json={"name": "new", "priority": 2, "learning_rate_scale": 0.5})
    root.post(f"{job.path}/pause")
    job.end("queued")
    ann.post(f"{job.path}/resume")
    assert root.post(f"{job.path}/cancel").json()["reason"] == f"cancelled by {root.name}"
    timeline = ann.get(f"{job.path}/timeline").json()["timeline"]
    assert [(entry["by"], entry["reason"]) for entry in timeline if entry["by"]] == [
        (ann.name, "submitted"),
        (root.name, 'renamed to "new"'),
        (root.name, "priority changed from 0 to 2"),
        (root.name, "asked for a learning_rate_scale of 0.5"),
        (root.name, "asked to pause"),
        (ann.name, f"resumed by {ann.name}"),
        (root.name, f"cancelled by {root.name}"),
    ]


def test_a_trials_timeline_says_who_steered_its_sweep(api, callers):
    sweep_id = callers["owner"].sweep()
    Reconciler(api.backend).reconcile([sweep_id])
    admin = callers["admin"]
    for action in ("pause", "resume", "cancel"):
        assert admin.name in admin.post(f"/v1/sweeps/{sweep_id}/{action}").json()["reason"]
    trial = admin.get("/v1/jobs", params={"sweep": sweep_id}).json()["jobs"][0]
    timeline = admin.get(f"/v1/jobs/{trial['id']}/timeline").json()["timeline"]
    assert [entry["by"] for entry in timeline] == [callers["owner"].name, *[admin.name] * 3]
