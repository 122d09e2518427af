import socket

import pytest

from trainshed_client import Client, Invalid, Unauthorized, Unreachable
from trainshed_core.home import Home


def announce(home, api, url=None):
    home.url_file.write_text(url or api.url)
    home.token_file.write_text(api.token)


@pytest.fixture
def held(home):
    with Home(home).hold():
        yield Home(home)


@pytest.fixture
def closed_url():
    """A port of the test's own on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def test_the_home_folder_gives_the_url_and_the_token(shared_api, held):
    announce(held, shared_api)
    assert Client().whoami() == "write"
    assert Client(shared_api.url.replace("127.0.0.1", "localhost") + "/").whoami() == "write"
    assert Client(token=shared_api.read_token).whoami() == "read"


def test_the_homes_token_goes_to_no_other_service(shared_api, held, closed_url, wire):
    announce(held, shared_api, closed_url)
    with pytest.raises(Unauthorized, match="needs a token"):
        Client(shared_api.url).whoami()
    assert "authorization" not in wire.requests[0].headers


def test_the_url_of_a_killed_service_is_not_called(shared_api, home, wire):
    with Home(home).hold():
        announce(Home(home), shared_api)
    with pytest.raises(Unreachable, match="trainshed serve"):
        Client().whoami()
    assert wire.requests == []


def test_loopback_ignores_proxies(api, closed_url, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", closed_url)
    assert Client(retries=0).whoami() == "write"


def test_a_service_that_never_answered_is_not_waited_for(closed_url):
    with pytest.raises(Unreachable, match=closed_url):
        Client(closed_url, "token", retries=1).wait("j1")


@pytest.mark.parametrize("url", ["localhost:8642", "http://", "http://host:port/#token=secret"])
def test_a_bad_url_is_refused_without_being_quoted(url, monkeypatch):
    with pytest.raises(Invalid, match=r"^url: "):
        Client(url)
    monkeypatch.setenv("TRAINSHED_URL", url)
    with pytest.raises(Invalid, match=r"^TRAINSHED_URL: ") as error:
        Client()
    assert "secret" not in str(error.value)
