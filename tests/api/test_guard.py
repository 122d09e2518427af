import re
import socket

import pytest
from fastapi.routing import iter_route_contexts

from tests.support.api import CONFIG, READ_TOKEN, TOKEN, mistakes, problem, serve_api
from trainshed_core.schemas.service import Role
from trainshed_service.api import tickets
from trainshed_service.api.callers import STRANGER, Caller

PUBLIC = {"/healthz", "/readyz", "/openapi.json", "/v1/schema"}
AS_READER = {"Authorization": f"Bearer {READ_TOKEN}"}


@pytest.fixture(scope="module")
def job(api):
    job = api.start(api.submit(name="a-private-name"))
    job.log_losses([1.0])
    job.checkpoint(0)
    job.artifact("x", b"an artifact")
    return job


@pytest.fixture(scope="module")
def calls(api, job):
    """Each method and path that the router has, and whether it is the dashboard's."""
    sha256 = api.http.post("/v1/uploads", content=b"a file").json()["ref"].partition(":")[2]
    values = {"job_id": job.id, "sha256": sha256}
    found = [
        (
            method,
            re.sub(r"\{(\w+).*?\}", lambda name: values.get(name[1], "x"), route.path),
            route.endpoint.__module__.startswith("trainshed_service.dashboard"),
        )
        for route in iter_route_contexts(api.app.routes)
        for method in route.methods
    ]
    assert len(found) > 30
    return found


@pytest.mark.parametrize(
    "header",
    [
        None,
        "Bearer",
        "Bearer wrong",
        f"Bearer {TOKEN[:-1]}",
        f"Basic {TOKEN}",
        TOKEN,
        b"Bearer \xe9",
    ],
)
def test_no_route_gives_data_without_a_token(stranger, calls, header):
    headers = {"Authorization": header} if header else {}
    for method, path, is_dashboard in calls:
        response = stranger.request(method, path, headers=headers)
        assert "a-private-name" not in response.text
        if path in PUBLIC:
            assert response.status_code == 200, path
        elif not is_dashboard:
            problem(response, 401)
            assert response.headers["www-authenticate"] == "Bearer"


def test_the_read_token_reads_everything_and_changes_nothing(api, job, calls):
    before = api.http.get("/v1/jobs").json(), api.stored_files()
    for method, path, is_dashboard in calls:
        if is_dashboard or path == "/v1/tickets":
            continue
        query = {"job": job.id} if path == "/v1/history" else {}
        body = None if method in ("GET", "HEAD") else CONFIG
        response = api.http.request(method, path, params=query, json=body, headers=AS_READER)
        if body or path == "/v1/users" or "/inputs/" in path or path.endswith("/columns"):
            assert response.status_code == 403, (method, path)
        else:
            assert response.status_code == api.http.request(method, path, params=query).status_code
        assert TOKEN not in response.text
    assert (api.http.get("/v1/jobs").json(), api.stored_files()) == before


def test_a_role_is_checked_before_the_body_and_the_parameters(api):
    response = api.http.post("/v1/jobs?nothing=1", content=b"{", headers=AS_READER)
    assert "needs the role member" in problem(response, 403)["detail"]


def test_each_call_that_takes_a_token_declares_its_role(api):
    for path, operations in api.http.get("/openapi.json").json()["paths"].items():
        for operation in operations.values():
            assert ("security" in operation) == (path not in PUBLIC), path
            assert ("needs the role" in operation["description"]) == (path not in PUBLIC), path


def test_whoami_tells_the_tokens_apart(api):
    assert api.http.get("/v1/whoami").json() == {
        "access": "write",
        "name": "service",
        "role": "admin",
    }
    assert api.http.get("/v1/whoami", headers=AS_READER).json() == {
        "access": "read",
        "name": "read-token",
        "role": "viewer",
    }


@pytest.mark.parametrize("read_token", [None, ""])
def test_an_unset_read_token_is_not_an_empty_one(tmp_path, read_token):
    with serve_api(tmp_path, read_token=read_token) as api:
        problem(api.http.get("/v1/jobs", headers={"Authorization": "Bearer"}), 401)


def test_a_token_is_taken_from_neither_a_url_nor_a_cookie(stranger):
    problem(stranger.get("/v1/jobs", params={"token": TOKEN}), 401)
    problem(stranger.get("/v1/jobs", params={"ticket": TOKEN}), 401)
    problem(stranger.get("/v1/jobs", headers={"Cookie": f"token={TOKEN}"}), 401)


def test_another_site_is_given_no_leave_to_call(stranger):
    headers = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    response = stranger.options("/v1/jobs", headers=headers)
    assert response.status_code == 401
    assert "access-control-allow-origin" not in response.headers


def test_a_stranger_is_refused_before_its_body_is_read(api):
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/uploads HTTP/1.1\r\nHost: x\r\nContent-Length: 999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_answers_and_refusals_have_the_security_headers(api, stranger):
    for response in api.http.get("/v1/whoami"), stranger.get("/v1/whoami"):
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["cache-control"] == "no-store"
        assert "default-src 'none'" in response.headers["content-security-policy"]
    assert "script-src 'self'" in stranger.get("/").headers["content-security-policy"]


def ticket_for(api, path):
    return api.http.post("/v1/tickets", json={"path": path}, headers=AS_READER).json()["url"]


def test_a_ticket_is_good_once(api, job, stranger):
    url = ticket_for(api, f"{job.path}/model?checkpoint=latest")
    assert READ_TOKEN not in url
    assert stranger.get(url).content == b"weights"
    assert "expired" in problem(stranger.get(url), 401)["detail"]


@pytest.mark.parametrize("name", ["plots/größe 1.png", "plots/gr%C3%B6%C3%9Fe%201.png"])
def test_a_ticket_takes_a_path_encoded_or_not(api, job, stranger, name):
    job.artifact("plots/größe 1.png", b"a plot")
    assert stranger.get(ticket_for(api, f"{job.path}/artifacts/{name}")).content == b"a plot"


def test_a_ticket_is_good_for_its_own_get_alone(api, job, stranger):
    problem(stranger.get(ticket_for(api, f"{job.path}/model").replace("/model", "/logs")), 401)
    problem(stranger.get(ticket_for(api, f"{job.path}/logs?rank=0").replace("=0", "=1")), 401)
    problem(stranger.post(ticket_for(api, f"{job.path}/cancel")), 401)
    assert "path" in mistakes(api.http.post("/v1/tickets", json={"path": "//other.example/"}))


def test_a_ticket_expires(api, job, stranger, monkeypatch):
    monkeypatch.setattr(tickets, "TICKET_SECONDS", 0)
    problem(stranger.get(ticket_for(api, f"{job.path}/model")), 401)


def test_unused_tickets_do_not_pile_up():
    issuer, maker = tickets.Tickets(), Caller("ann", Role.MEMBER)
    issued = [
        issuer.issue("/a", maker).partition("=")[2].encode() for _ in range(tickets.MAX_TICKETS + 1)
    ]
    assert issuer.redeem(issued[0], "/a", b"") == STRANGER
    assert issuer.redeem(issued[1], "/a", b"") == maker
