import io
import json
import secrets

import pytest

from tests.support.api import CONFIG
from trainshed_client import Client, Unauthorized


@pytest.fixture
def name():
    return f"ann-{secrets.token_hex(3)}"


@pytest.fixture
def log_in(api, trainshed, monkeypatch):
    def log_in(token, url=api.url):
        monkeypatch.delenv("TRAINSHED_URL", raising=False)
        monkeypatch.delenv("TRAINSHED_TOKEN", raising=False)
        monkeypatch.setattr("sys.stdin", io.StringIO(token))
        return trainshed("login", url)

    return log_in


def test_a_user_is_added_logs_in_and_finds_their_jobs(api, trainshed, log_in, home, name):
    others = api.submit()
    token = trainshed("user", "add", name, "--max-devices", 2).out
    assert name in log_in(token).err
    assert (home / "login").stat().st_mode & 0o077 == 0
    assert trainshed("whoami").out.startswith(f"{name} (member)")
    own = Client().submit(CONFIG).id

    assert [job["id"] for job in json.loads(trainshed("jobs", "--mine", "--json").out)["jobs"]] == [
        own
    ]
    assert {"OWNER", name, "service"} <= set(trainshed("jobs").out.split())
    refused = trainshed("cancel", others, own)
    assert "belongs to service" in refused.err
    assert f"cancelled by {name}" in refused.out
    assert refused.code
    assert name in trainshed("usage").out
    assert "needs the role admin" in trainshed("user", "list").err

    trainshed("logout")
    assert not (home / "login").exists()


def test_a_name_means_ones_own_job_first(api, trainshed, log_in, client, name):
    log_in(client.users.add(name).token)
    own = Client().submit(CONFIG | {"name": name}).id
    api.submit(name=name)
    assert own in trainshed("cancel", name).out


def test_a_login_link_logs_in_and_a_wrong_token_is_not_kept(api, log_in, home):
    code, _, err = log_in("wrong")
    assert (code, "copy it again" in err) == (3, True)
    assert log_in("").code == 2
    assert not (home / "login").exists()
    assert log_in("", f"{api.url}/#token={api.read_token}").code == 0
    assert Client().whoami() == "read"


def test_a_logins_token_goes_to_no_other_service(api, log_in, wire):
    log_in(api.token)
    assert Client(api.url).whoami() == "write"
    with pytest.raises(Unauthorized, match="needs a token"):
        Client(f"{api.url}/v1/..".replace("127.0.0.1", "localhost")).whoami()
    assert "authorization" not in wire.requests[-1].headers


def test_an_admin_changes_and_removes_a_user(api, trainshed, client, name):
    trainshed("user", "add", name, "--role", "viewer", "--max-devices", 2, "--max-priority", -1)
    changed = json.loads(trainshed("user", "update", name, "--max-devices", "none", "--json").out)
    assert [changed[key] for key in ("role", "max_devices", "max_priority")] == ["viewer", None, -1]
    assert "whole number" in trainshed("user", "update", name, "--max-devices", "few").err
    assert name in trainshed("user", "list").out
    assert trainshed("user", "remove", name).code == 0
    assert name not in [user.name for user in client.users.list()]


def test_a_token_is_made_listed_and_revoked(api, trainshed, client, name):
    client.users.add(name)
    token = trainshed("token", "create", "nightly", "--days", 30, "--user", name).out.strip()
    theirs = Client(token=token)
    made = theirs.tokens.list()[-1]
    assert round((made.expires_at - made.created_at).total_seconds() / 86_400) == 30
    assert made.id in trainshed("token", "list", "--user", name).out
    trainshed("token", "revoke", made.id)
    with pytest.raises(Unauthorized, match="trainshed login"):
        theirs.whoami()
