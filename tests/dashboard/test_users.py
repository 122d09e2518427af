import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab
from tests.support.users import As, add_user


@pytest.fixture
def tab_of(browser, api):
    """A tab in a browser of that token's holder."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        tab = Tab(context.new_page(), api.url)

        def open_as(token, path):
            tab.open(path, token)
            return tab

        yield open_as
        assert tab.errors == []


def test_an_admin_adds_changes_and_removes_a_user(tab, api):
    tab.open("/users")
    tab.button("Add a user").click()
    tab.page.get_by_label("Name").fill("ann")
    tab.page.get_by_label("Max devices").fill("4")
    tab.button("Add the user").click()
    ann = As(api, tab.page.get_by_role("textbox", name="Token Give").input_value())
    tab.button("Done").click()
    assert ann.get("/v1/whoami").json()["role"] == "member"

    row = tab.page.get_by_role("row").filter(has=tab.link("ann"))
    row.get_by_role("button", name="Edit").click()
    tab.page.get_by_label("Role").select_option("viewer")
    tab.button("Save").click()
    expect(row).to_contain_text("viewer")
    assert api.store.users.account("ann").max_devices == 4

    row.get_by_role("button", name="Remove").click()
    tab.button("Remove the user").click()
    expect(row).to_have_count(0)
    assert ann.get("/v1/whoami").status_code == 401


def test_a_member_sees_owners_and_steers_only_their_own(tab_of, api):
    ann, bob = add_user(api), add_user(api)
    anns, bobs = ann.submit(name="anns"), bob.submit(name="bobs")
    tab = tab_of(ann.token, "/")
    expect(tab.column("Jobs", "Owner")).to_have_text([bob.name, ann.name])
    tab.page.get_by_label("Only mine").check()
    expect(tab.link("bobs")).to_have_count(0)

    tab.open(f"/jobs/{bobs}/timeline")
    expect(tab.column("Timeline", "By")).to_have_text([bob.name])
    expect(tab.link("Copy")).to_be_visible()
    expect(tab.page.get_by_role("button", name=re.compile("Pause|Edit|Cancel"))).to_have_count(0)
    tab.open(f"/jobs/{anns}/timeline")
    expect(tab.button("Cancel")).to_be_visible()

    tab.link("Users").click()
    expect(tab.link(bob.name)).to_be_visible()
    expect(tab.button("Add a user")).to_have_count(0)


def test_revoking_a_token_ends_the_session_that_uses_it(tab_of, api):
    tab = tab_of(add_user(api, "viewer").token, "/tokens")
    tab.button("New token").click()
    tab.page.get_by_label("What it is for").fill("<b>laptop</b>")
    tab.page.get_by_label("Days until it expires").fill("30")
    tab.button("Make the token").click()
    tab.button("Done").click()
    expect(tab.column("Tokens", "Token")).to_contain_text(["first", "<b>laptop</b>"])

    tab.button("Revoke").first.click()
    tab.button("Revoke the token").click()
    expect(tab.button("Log in")).to_be_visible()
    tab.tolerate("401")
