from datetime import UTC, datetime, timedelta

import pytest

from tests.support.api import CONFIG, READ_TOKEN, mistakes, problem, raise_, serve_api
from tests.support.released import rows_of
from tests.support.users import As, add_user
from trainshed_service.errors import Unavailable
from trainshed_service.store import clock, tokens, usage
from trainshed_service.sweeps.reconciler import Reconciler

HOUR = 3_600_000


@pytest.fixture
def advance(monkeypatch):
    """Stops the store's clock, and moves it by milliseconds."""
    now = [clock.now()]
    monkeypatch.setattr(clock, "now", lambda: now[0])
    return lambda milliseconds: now.__setitem__(0, now[0] + milliseconds)


def in_hours(hours):
    return (datetime.now(UTC) + timedelta(hours=hours)).isoformat()


def usage_of(api, name):
    return next(each for each in api.http.get("/v1/usage").json()["users"] if each["name"] == name)


def test_with_no_users_the_service_owns_every_job(tmp_path):
    with serve_api(tmp_path) as api:
        assert api.http.get("/v1/users").json() == {"users": []}
        job = api.http.post(f"/v1/jobs/{api.submit()}/cancel").json()
        assert (job["owner"], job["reason"]) == ("service", "cancelled by request")


def test_a_token_is_shown_once_and_stored_as_a_hash(each_api):
    ann = add_user(each_api, max_devices=2)
    assert ann.get("/v1/whoami").json() == {"access": "write", "name": ann.name, "role": "member"}
    listed = each_api.http.get("/v1/users")
    [shown] = [user for user in listed.json()["users"] if user["name"] == ann.name]
    assert (shown["role"], shown["max_devices"], shown["max_priority"]) == ("member", 2, 0)
    secret = ann.token.removeprefix(tokens.TOKEN_PREFIX)
    stored = str(rows_of(each_api.store.database))
    assert secret not in listed.text + ann.get("/v1/tokens").text + stored


def test_tokens_outlast_the_service(tmp_path):
    with serve_api(tmp_path) as api:
        kept, removed = add_user(api), add_user(api)
        api.http.delete(f"/v1/users/{removed.name}")
    with serve_api(tmp_path) as api:
        assert As(api, kept.token).get("/v1/whoami").json()["name"] == kept.name
        problem(As(api, removed.token).get("/v1/whoami"), 401)


def test_a_request_finds_its_user_without_the_database(api, monkeypatch):
    ann = add_user(api)
    ann.get("/v1/whoami")
    monkeypatch.setattr(api.store.database, "read", raise_(Unavailable("it is away")))
    assert ann.get("/v1/whoami").status_code == 200
    problem(As(api, ann.token[:-1]).get("/v1/whoami"), 401)
    api.store.tokens.known_holders = None
    problem(ann.get("/v1/whoami"), 503)


@pytest.mark.parametrize("name", ["", "a b", "../a", "a~1", "ann\n", "\u0430nn", "a" * 65])
def test_a_bad_name_is_refused(api, name):
    assert "name" in mistakes(api.http.post("/v1/users", json={"name": name}))


def test_a_name_is_taken_whatever_its_case(each_api):
    ann = add_user(each_api)
    for name in (ann.name, ann.name.upper(), "Service", "read-token"):
        problem(each_api.http.post("/v1/users", json={"name": name}), 409)
    problem(each_api.http.delete("/v1/users/service"), 409)
    problem(each_api.http.patch("/v1/users/service", json={"role": "viewer"}), 409)


def test_a_change_sets_only_what_it_names(each_api):
    path = f"/v1/users/{add_user(each_api, 'viewer', max_devices=2, max_priority=3).name}"
    changed = each_api.http.patch(path, json={"max_devices": None}).json()
    assert [changed[key] for key in ("role", "max_devices", "max_priority")] == ["viewer", None, 3]
    assert "role" in mistakes(each_api.http.patch(path, json={"role": None}))
    problem(each_api.http.patch("/v1/users/nobody", json={}), 404)


def test_a_removed_users_jobs_stay_and_a_namesake_does_not_get_them(each_api):
    ann, key = add_user(each_api), {"Idempotency-Key": "k"}
    job_id = ann.post("/v1/jobs", json=CONFIG, headers=key).json()["id"]
    assert each_api.http.delete(f"/v1/users/{ann.name}").status_code == 204
    problem(ann.get("/v1/whoami"), 401)
    [job] = each_api.http.get("/v1/jobs", params={"owner": ann.name}).json()["jobs"]
    assert (job["id"], job["state"]) == (job_id, "queued")

    namesake = add_user(each_api, name=ann.name)
    problem(ann.get("/v1/whoami"), 401)
    problem(namesake.post(f"/v1/jobs/{job_id}/cancel"), 403)
    assert namesake.post("/v1/jobs", json=CONFIG, headers=key).json()["id"] != job_id


def test_each_token_is_revoked_by_itself(each_api):
    ann = add_user(each_api, "viewer")
    made = ann.post("/v1/tokens", json={"name": "laptop"}).json()
    laptop = As(each_api, made["token"])
    assert [t["name"] for t in laptop.get("/v1/tokens").json()["tokens"]] == ["first", "laptop"]
    assert ann.delete(f"/v1/tokens/{made['id']}").status_code == 204
    problem(laptop.get("/v1/whoami"), 401)
    problem(ann.delete(f"/v1/tokens/{made['id']}"), 404)


def test_a_token_expires_and_makes_none_that_outlives_it(api, advance):
    ann = add_user(api)
    short = As(api, ann.post("/v1/tokens", json={"expires_at": in_hours(1)}).json()["token"])
    child = As(api, short.post("/v1/tokens", json={}).json()["token"])
    for caller, time in [
        (short, in_hours(2)),
        (ann, in_hours(-1)),
        (ann, "9999-12-31T23:59:59-12:00"),
    ]:
        assert "expires_at" in mistakes(caller.post("/v1/tokens", json={"expires_at": time}))
    advance(2 * HOUR)
    assert [user.get("/v1/whoami").status_code for user in (ann, short, child)] == [200, 401, 401]


def test_only_an_admin_reaches_anothers_tokens(api):
    ann, bob = add_user(api), add_user(api)
    for caller in (bob, As(api, READ_TOKEN)):
        problem(caller.post("/v1/tokens", json={"user": ann.name}), 403)
        problem(caller.get("/v1/tokens", params={"user": ann.name}), 403)
    problem(As(api, READ_TOKEN).post("/v1/tokens", json={}), 403)
    made = api.http.post("/v1/tokens", json={"user": ann.name}).json()
    assert As(api, made["token"]).get("/v1/whoami").json()["name"] == ann.name


def test_a_user_has_only_so_many_tokens(api, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_TOKENS", 1)
    assert "revoke one" in problem(add_user(api).post("/v1/tokens", json={}), 409)["detail"]


def test_what_a_limit_forbids_is_refused_at_once(api):
    ann = add_user(api, max_devices=2, max_priority=3)
    refused = mistakes(ann.post("/v1/jobs", json=CONFIG | {"priority": 4, "devices": {"count": 3}}))
    assert "max_priority" in refused["priority"]
    assert "max_devices" in refused["devices.count"]
    wide = CONFIG | {"devices": {"kind": "cpu", "cpus_per_device": 3}}
    assert "as 3 devices" in mistakes(ann.post("/v1/jobs", json=wide))["devices.cpus_per_device"]
    with pytest.raises(AssertionError, match="max_priority"):
        ann.sweep(priority=4)
    path = f"/v1/jobs/{ann.submit(priority=3, devices={'count': 3, 'min_count': 2})}"
    assert "max_priority" in mistakes(ann.patch(path, json={"priority": 4}))["priority"]
    assert api.http.patch(path, json={"priority": 9}).json()["priority"] == 9
    assert ann.patch(path, json={"priority": 9, "name": "kept"}).json()["name"] == "kept"


def test_nobody_becomes_a_member_who_can_preempt_unless_an_admin_says_so(api):
    urgent = CONFIG | {"priority": 1}
    assert "max_priority of 0" in mistakes(add_user(api).post("/v1/jobs", json=urgent))["priority"]
    add_user(api, max_priority=None).submit(priority=1)
    admin = add_user(api, "admin")
    job_id = admin.submit(priority=1)
    demoted = api.http.patch(f"/v1/users/{admin.name}", json={"role": "member"}).json()
    assert demoted["max_priority"] == api.store.jobs.get(job_id).priority == 0


@pytest.mark.parametrize(
    ("method", "body", "state"),
    [("DELETE", None, "cancelled"), ("PATCH", {"role": "viewer"}, "paused")],
)
def test_the_sweep_of_a_user_who_may_no_longer_submit_starts_no_trial(api, method, body, state):
    ann = add_user(api, max_devices=1)
    sweep_id, reconciler = ann.sweep(), Reconciler(api.backend)
    reconciler.reconcile([sweep_id])
    api.http.request(method, f"/v1/users/{ann.name}", json=body)
    reconciler.reconcile([sweep_id])
    assert "starts no further trial" in api.store.sweeps.get(sweep_id).reason
    [trial] = api.http.get(f"/v1/sweeps/{sweep_id}/trials").json()["trials"]
    api.start(trial["job"]).finish()
    reconciler.reconcile([sweep_id])
    sweep = api.store.sweeps.get(sweep_id)
    assert (sweep.state, sum(sweep.counts.values())) == (state, 1)


def test_a_sweep_opens_no_trial_that_its_cores_would_put_past_max_devices(api):
    sweep_id = add_user(api, max_devices=3).sweep(devices={"cpus_per_device": 2})
    Reconciler(api.backend).reconcile([sweep_id])
    assert api.store.sweeps.get(sweep_id).counts["queued"] == 1


def test_device_hours_count_each_core(api, advance):
    ann = add_user(api)
    job = api.start(ann.submit(devices={"cpus_per_device": 2}))
    advance(HOUR)
    assert usage_of(api, ann.name)["devices"] == 2
    job.finish()
    assert usage_of(api, ann.name)["device_hours"] == 2


def test_a_lower_max_priority_reaches_open_jobs_and_later_trials(each_api):
    ann = add_user(each_api, max_priority=5)
    job_id, sweep_id = ann.submit(priority=5), ann.sweep(priority=5)
    each_api.http.patch(f"/v1/users/{ann.name}", json={"max_priority": -1, "max_devices": 1})
    Reconciler(each_api.backend).reconcile([sweep_id])
    ann.submit()
    jobs = ann.get("/v1/jobs", params={"owner": ann.name}).json()["jobs"]
    assert [(job["priority"], job["sweep"]) for job in jobs] == [
        (-1, None),
        (-1, sweep_id),
        (-1, None),
    ]
    assert ann.get(f"/v1/jobs/{job_id}/timeline").json()["timeline"][-1]["by"] == "service"


def test_device_hours_count_each_device_and_outlast_the_job(each_api, advance):
    ann = add_user(each_api)
    job = each_api.start(ann.submit(), devices=3)
    advance(HOUR)
    each_api.store.run_time.count()
    assert usage_of(each_api, ann.name).items() >= {"devices": 3, "device_hours": 3}.items()
    advance(HOUR // 2)
    job.end("queued")
    advance(HOUR)
    job = each_api.start(job.id, devices=1)
    advance(HOUR)
    job.finish()
    ann.delete(job.path)
    before = usage_of(each_api, ann.name)
    assert (before["devices"], before["device_hours"]) == (0, 3 * 1.5 + 1)

    advance(usage.HALF_LIFE_SECONDS * 1000)
    after = usage_of(each_api, ann.name)
    assert after["recent_device_hours"] == pytest.approx(before["recent_device_hours"] / 2)
