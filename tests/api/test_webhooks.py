import asyncio
import hashlib
import hmac
from contextlib import contextmanager

import pytest

from tests.support.api import CONFIG, mistakes, serve_api, until
from tests.support.users import add_user, receive_webhooks
from trainshed_service import webhooks
from trainshed_service.sweeps.reconciler import Reconciler
from trainshed_service.webhooks import WebhookSender, is_listed

SECRET_PATH = "/services/T0/B0/s3cret"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(webhooks, "PASS_SECONDS", 0.01)
    monkeypatch.setattr(webhooks, "FIRST_DELAY_SECONDS", 0.01)


@pytest.fixture
def receiver():
    with receive_webhooks() as receiver:
        yield receiver


@pytest.fixture
def notify(receiver):
    return {"url": receiver.url + SECRET_PATH}


@pytest.fixture
def api(tmp_path):
    with serve_api(tmp_path, webhook_hosts="127.0.0.1") as api:
        yield api


@contextmanager
def sending(api):
    tasks, sender = [], WebhookSender(api.store.webhooks, api.backend.settings)
    api.call_on_loop(lambda: tasks.append(asyncio.ensure_future(sender.run())))
    yield
    api.call_on_loop(lambda: tasks[0].cancel())


def stop_and_send(api):
    asyncio.run(WebhookSender(api.store.webhooks, api.backend.settings).finish())


def notes(api, job):
    return [e.reason for e in api.store.timeline.page(job.id).timeline if e.kind == "webhook"]


def signed(post, secret):
    digest = hmac.new(secret.encode(), post.body, hashlib.sha256).hexdigest()
    return post.headers["X-Trainshed-Signature"] == f"sha256={digest}"


def test_an_ending_is_posted_signed_with_a_text_for_slack(api, receiver, notify):
    job = api.start(api.submit(name="<!channel> & co", notify=notify))
    job.checkpoint(0, metrics={"loss": float("nan")})
    job.fail("out of memory")
    stop_and_send(api)
    [post] = receiver.posts
    assert (post.path, post.headers["Content-Type"]) == (SECRET_PATH, "application/json")
    assert signed(post, (api.home / "webhook-secret").read_text())
    assert post.json["text"] == f"Job &lt;!channel&gt; &amp; co ({job.id}) failed: out of memory"
    assert post.json["type"] == "job.failed"
    assert post.json["job"]["result"]["metrics"] == {"loss": "NaN"}
    assert notes(api, job) == ["the webhook to 127.0.0.1 was delivered"]


def test_only_the_endings_that_were_asked_for_are_posted(api, receiver, notify):
    api.http.post(f"/v1/jobs/{api.submit(notify=notify)}/cancel")
    api.start(api.submit(notify=notify | {"on": ["failed"]})).finish()
    api.start(api.submit(notify=notify)).end("queued", "a restart")
    wanted = api.submit(notify=notify | {"on": ["cancelled"], "secret": "mine"})
    api.http.post(f"/v1/jobs/{wanted}/cancel")
    api.http.delete(f"/v1/jobs/{wanted}")
    stop_and_send(api)
    [post] = receiver.posts
    assert post.json["job"]["id"] == wanted
    assert signed(post, "mine")


@pytest.mark.parametrize("key", ["on", "true", "True"])
def test_on_is_read_as_any_yaml_reader_leaves_it(api, notify, key):
    text = f"{str(CONFIG)[:-1]}, notify: {{url: '{notify['url']}', {key}: [failed]}}}}"
    assert api.http.post("/v1/jobs", content=text).json()["config"]["notify"]["on"] == ["failed"]


def test_a_sweep_posts_once_and_its_trials_never(api, receiver, notify):
    sweep_id = add_user(api).sweep(notify=notify)
    Reconciler(api.backend).reconcile()
    for job in api.store.jobs.page().jobs:
        api.start(job.id).fail()
    Reconciler(api.backend).reconcile()
    stop_and_send(api)
    [post] = receiver.posts
    assert (post.json["type"], post.json["sweep"]["id"]) == ("sweep.failed", sweep_id)


def test_a_post_is_tried_again_across_a_restart(tmp_path, database_url, receiver, notify):
    settings = {"webhook_hosts": "127.0.0.1", "database_url": database_url}
    receiver.statuses = [503, 429]
    with serve_api(tmp_path, **settings) as api:
        job = api.start(api.submit(notify=notify))
        job.finish()
        stop_and_send(api)
    assert len(receiver.posts) == 1
    with serve_api(tmp_path, **settings) as api, sending(api):
        until(lambda: len(notes(api, job)) == 2)
        assert "tried again: it answered 503" in notes(api, job)[0]
        assert api.store.webhooks.due(10) == []
    assert receiver.posts == [receiver.posts[0]] * 3


@pytest.mark.parametrize(("status", "tries"), [(302, 1), (307, 1), (404, 1), (500, 3)])
def test_no_redirect_is_followed_and_tries_come_to_an_end(
    api, receiver, notify, monkeypatch, caplog, status, tries
):
    monkeypatch.setattr(webhooks, "MAX_TRIES", 3)
    receiver.statuses = [status] * 5
    job = api.start(api.submit(notify=notify))
    job.finish()
    with sending(api):
        until(lambda: any(f"given up: it answered {status}" in note for note in notes(api, job)))
    assert [post.path for post in receiver.posts] == [SECRET_PATH] * tries
    assert "s3cret" not in caplog.text


def test_a_receiver_that_hangs_holds_up_no_other(api, receiver, notify, monkeypatch):
    monkeypatch.setattr(webhooks, "TRY_SECONDS", 3600)
    receiver.statuses = [None]
    with sending(api):
        api.start(api.submit(notify=notify)).finish()
        until(lambda: receiver.posts)
        second = api.start(api.submit(notify=notify))
        second.finish()
        until(lambda: notes(api, second))
    assert len(receiver.posts) == 2


def test_a_receiver_that_hangs_is_tried_again(api, receiver, notify, monkeypatch):
    monkeypatch.setattr(webhooks, "TRY_SECONDS", 0.2)
    receiver.statuses = [None]
    job = api.start(api.submit(notify=notify))
    job.finish()
    with sending(api):
        until(lambda: len(notes(api, job)) == 2)
    assert "did not answer" in notes(api, job)[0]


def test_a_host_that_was_taken_off_the_list_gets_nothing(tmp_path, receiver, notify):
    with serve_api(tmp_path, webhook_hosts="127.0.0.1") as api:
        job = api.start(api.submit(notify=notify))
        job.finish()
    with serve_api(tmp_path, webhook_hosts="127.0.0.1:1") as api:
        stop_and_send(api)
        assert "no longer in" in notes(api, job)[0]
    assert receiver.posts == []


def test_with_no_host_listed_notify_is_refused(tmp_path, notify):
    with serve_api(tmp_path) as api:
        refused = mistakes(api.http.post("/v1/jobs", json=CONFIG | {"notify": notify}))
        assert "TRAINSHED_WEBHOOK_HOSTS" in refused["notify.url"]
        with pytest.raises(AssertionError, match="TRAINSHED_WEBHOOK_HOSTS"):
            add_user(api).sweep(notify=notify)


@pytest.mark.parametrize(
    ("url", "listed"),
    [
        ("https://HOOKS.example/a", True),
        ("https://me:password@hooks.example:8443/a", True),
        ("https://only.example/a", True),
        ("http://[::1]:9000/a", True),
        ("http://only.example/a", False),
        ("https://hooks.example@other.example/", False),
        ("https://hooks.example.other.example/", False),
        ("https://other.example/hooks.example", False),
        ("https://other.example#@hooks.example/", False),
        ("https://hooks.example:99999/", False),
        ("https://hooks.example:port/", False),
        ("https:///a", False),
    ],
)
def test_a_host_must_be_listed_exactly(url, listed):
    assert is_listed(url, ["hooks.example", "only.example:443", "[::1]"]) == listed


def test_only_the_owner_and_admins_see_the_url(api, notify):
    ann, bob = add_user(api), add_user(api)
    job, sweep_id = api.start(ann.submit(notify=notify)), ann.sweep(notify=notify)
    job.checkpoint(0)
    Reconciler(api.backend).reconcile()
    fork = bob.submit(init_from={"job": job.id}, epochs=9)
    inherited = bob.post("/v1/jobs", json={"init_from": {"job": job.id}, "epochs": 9})
    for path in (job.path, f"/v1/sweeps/{sweep_id}"):
        for reader in (ann, api.http):
            assert reader.get(path).json()["config"]["notify"]["url"] == notify["url"]
        assert "s3cret" not in bob.get(path).text
    seen = [bob.get(path).text for path in ("/v1/jobs", "/v1/sweeps", f"/v1/jobs/{fork}")]
    assert "s3cret" not in str([*seen, inherited.text, job.claim])
