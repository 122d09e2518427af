"""The dashboard of a service on PostgreSQL behind nginx. tests/system/test_cluster.py has more."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support.api import serve_api
from tests.support.browser import Tab
from tests.support.proxy import nginx


@pytest.fixture
def deployed(browser, postgres, tmp_path):
    """A logged-in tab, the API, and a call that stops the API."""
    with ExitStack() as service:
        api = service.enter_context(serve_api(tmp_path, database_url=postgres.create_database()))
        with nginx(tmp_path, api.url) as url, browser.new_context() as context:
            tab = Tab(context.new_page(), url)
            tab.open("/jobs/", token=api.token)
            expect(tab.page.get_by_text("No jobs yet")).to_be_visible()
            yield tab, api, service.close


def test_a_job_is_submitted_watched_and_downloaded_until_the_service_stops(deployed):
    tab, api, stop_service = deployed
    tab.link("Submit").click()
    tab.upload({"large.csv": b"x,label\n" + b"1,a\n" * 2**19})  # Past nginx's own limit.
    expect(tab.page.get_by_text("The config is valid")).to_be_visible()
    job = api.start(tab.submit())
    job.log_losses([2.0, 1.0])
    assert tab.until(lambda: tab.lines("loss"))[0]["y"] == [2, 1]

    tab.link("Logs").click()
    job.print("through the proxy")
    expect(tab.page.get_by_role("log")).to_contain_text("through the proxy")
    job.progress(1, total=2)
    job.checkpoint(1, model=b"weights", metrics={"accuracy": 0.75})
    job.finish()
    assert tab.downloaded(tab.button("Download model")) == b"weights"
    tab.open("/?sort=-result.accuracy")
    expect(tab.page.locator(".best")).to_contain_text("0.7500")
    assert tab.errors == []
    assert all(url.startswith(tab.url) for url in tab.requests)

    stop_service()
    expect(tab.page.get_by_text("The service does not answer")).to_be_visible()
