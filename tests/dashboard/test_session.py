import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab


@pytest.fixture
def new_tab(browser, api):
    """Opens tabs in a browser that has never logged in."""
    tabs = []

    def open_tab(path, token=None):
        tabs.append(Tab(context.new_page(), api.url))
        tabs[-1].open(path, token)
        return tabs[-1]

    with browser.new_context() as context:
        yield open_tab
        for tab in tabs:
            tab.tolerate("401")
            assert tab.errors == []


def heading(tab):
    return tab.page.get_by_role("heading", level=1)


def test_the_form_takes_only_a_right_token(new_tab, api):
    tab = new_tab("/cluster", token="stale")
    expect(tab.page.get_by_text("The service does not accept that token.")).to_be_visible()
    tab.page.get_by_label("Token").fill(api.token)
    tab.page.keyboard.press("Enter")
    expect(heading(tab)).to_have_text("Cluster")


def test_logging_out_reaches_other_tabs_at_once_and_back_too(new_tab, api):
    job = api.start(api.submit(name="private"))
    job.finish()
    tab = new_tab(f"/jobs/{job.id}/config", token=api.token)
    expect(heading(tab)).to_have_text("private")
    other, wall = new_tab("/cluster"), new_tab("/cluster", token=api.read_token)
    for each in (other, wall):
        expect(heading(each)).to_have_text("Cluster")
        each.page.route("**/v1/**", lambda _: None)  # No answer shall tell them.
    tab.open("/cluster")
    tab.button("Log out").click()
    for each in (tab, other, wall):
        expect(heading(each)).to_have_text("Log in")
    tab.page.go_back()
    expect(heading(tab)).to_have_text("Log in")
    assert tab.page.evaluate("localStorage.length") == 0


def test_a_page_that_back_brings_out_of_the_cache_checks_its_login(new_tab, api):
    tab = new_tab("/cluster", token=api.token)
    expect(heading(tab)).to_have_text("Cluster")
    # Playwright turns that cache off, so this does what a logout and a return to the page would.
    tab.page.evaluate(
        "localStorage.clear(); setTimeout(() => dispatchEvent(new Event('pageshow')))"
    )
    expect(heading(tab)).to_have_text("Log in")


def test_a_wall_link_or_a_stale_one_leaves_the_login_of_other_tabs(new_tab, api):
    expect(new_tab("/cluster", token=api.token).link("Submit")).to_be_visible()
    wall = new_tab("/cluster", token=api.read_token)
    expect(wall.page.get_by_text("Read only")).to_be_visible()
    stale = new_tab("/cluster", token="stale")
    expect(stale.page.get_by_text("The link's token is not accepted")).to_be_visible()
    expect(stale.link("Submit")).to_be_visible()
    wall.page.reload()
    expect(wall.page.get_by_text("Read only")).to_be_visible()


def test_the_read_link_leaves_no_trace_offers_no_actions_and_stays_one(new_tab, api):
    path = f"/jobs/{api.submit(name='on the wall')}"
    wall = new_tab(path, token=api.read_token)
    expect(heading(wall)).to_have_text("on the wall")
    assert wall.page.url == api.url + path
    assert not any(api.read_token in url for url in wall.requests)
    expect(wall.page.get_by_role("main").get_by_role("button")).to_have_count(0)

    expect(new_tab("/cluster", token=api.token).link("Submit")).to_be_visible()
    wall.page.reload()
    expect(wall.page.get_by_text("Read only")).to_be_visible()
    expect(wall.link("Submit")).to_have_count(0)
