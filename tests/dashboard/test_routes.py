import re
import subprocess
import sys

import httpx
import pytest

from tests.support.api import problem
from trainshed_service.api.middleware import GZIP_FROM_BYTES
from trainshed_service.dashboard.assets import STATIC


@pytest.fixture(scope="module")
def stranger(api):
    with httpx.Client(base_url=api.url, trust_env=False) as http:
        yield http


def assets_of(page):
    return re.findall(r'="(/assets/[^"]+)"', page.text)


@pytest.mark.parametrize(
    "path",
    [
        "/jobs",
        "/jobs/j1/logs",
        "/sweeps",
        "/sweeps/s1/curves",
        "/compare",
        "/submit",
        "/cluster",
        "/users",
        "/users/ann/tokens",
        "/tokens",
    ],
)
def test_every_view_has_a_url_that_needs_no_token(stranger, path):
    page = stranger.get(path)
    assert page.status_code == 200
    assert page.text == stranger.get("/").text


def test_an_unknown_address_gives_a_browser_the_page_and_a_program_a_problem(stranger, api):
    browser = {"Accept": "text/html,*/*"}
    page = stranger.get("/job/j1", headers=browser)
    assert (page.status_code, page.text) == (404, stranger.get("/").text)
    problem(stranger.get("/job/j1"), 404)
    problem(api.http.get("/v1/job", headers=browser), 404)


def test_the_policy_allows_no_inline_script_and_no_other_site(stranger):
    header = stranger.get("/").headers["Content-Security-Policy"]
    policy = dict(directive.split(" ", 1) for directive in header.split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy["script-src"] == policy["connect-src"] == "'self'"
    assert "unsafe" not in header


def test_assets_are_compressed_and_kept_for_ever(stranger):
    assets = assets_of(stranger.get("/"))
    assert any(path.endswith("/plotly.min.js") for path in assets)
    for path in assets:
        response = stranger.get(path)
        is_large = len(response.content) >= GZIP_FROM_BYTES
        assert response.headers.get("Content-Encoding") == ("gzip" if is_large else None)
        assert "immutable" in response.headers["Cache-Control"]


def test_the_page_is_revalidated(stranger):
    page = stranger.get("/")
    assert page.headers["Cache-Control"] == "no-cache"
    assert stranger.get("/", headers={"If-None-Match": page.headers["ETag"]}).status_code == 304


def test_an_asset_under_another_version_is_served_but_not_kept(stranger):
    response = stranger.get("/assets/older/js/main.js", headers={"Accept-Encoding": "identity"})
    assert response.headers["Cache-Control"] == "no-cache"
    assert "Content-Encoding" not in response.headers
    assert response.content == (STATIC / "js/main.js").read_bytes()


@pytest.mark.parametrize("name", ["missing.js", "index.html", "%2e%2e/routes.py"])
def test_only_assets_are_served(stranger, name):
    assert stranger.get(f"/assets/any/{name}").status_code == 404


def test_plotly_is_found_without_importing_it():
    code = (
        "import sys; from trainshed_service.dashboard.assets import PLOTLY, find_asset; "
        "assert b'plotly.js' in find_asset(PLOTLY).content[:50] and 'plotly' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
