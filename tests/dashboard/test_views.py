import hashlib
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab
from trainshed_core.schemas.cluster import Device


@pytest.fixture
def newcomer(browser, api):
    """A tab in a browser that has never logged in."""
    with browser.new_context() as context:
        tab = Tab(context.new_page(), api.url)
        yield tab
        assert tab.errors == []


def job_of(api, job_id):
    return api.http.get(f"/v1/jobs/{job_id}").json()


def submitted(tab, api):
    tab.button("Submit").click()
    expect(tab.page).to_have_url(re.compile("/jobs/"))
    return job_of(api, tab.page.url.rpartition("/")[2])


def test_the_form_takes_only_a_right_token(newcomer, api):
    page = newcomer.page
    newcomer.open("/cluster", token="stale")
    expect(page.get_by_text("The service does not accept that token.")).to_be_visible()
    page.get_by_label("Token").fill(api.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Cluster")).to_be_visible()
    newcomer.button("Log out").click()
    expect(page.get_by_role("heading", name="Log in")).to_be_visible()
    assert page.evaluate("localStorage.length") == 0
    newcomer.tolerate("401")


def test_the_read_link_logs_in_leaves_no_trace_and_offers_no_actions(newcomer, api):
    path = f"/jobs/{api.submit(name='on the wall')}"
    newcomer.open(path, token=api.read_token)
    expect(newcomer.page.get_by_role("heading", name="on the wall")).to_be_visible()
    assert newcomer.page.url == api.url + path
    assert not any(api.read_token in url for url in newcomer.requests)
    expect(newcomer.page.get_by_text("Read only")).to_be_visible()
    expect(newcomer.page.get_by_role("main").get_by_role("button")).to_have_count(0)
    expect(newcomer.link("Submit")).to_have_count(0)


def test_jobs_are_searched_filtered_and_paged(tab, api):
    ids = [api.submit(name=f"sweep-{n}", labels={"odd": str(n % 2)}) for n in range(52)]
    api.http.post(f"/v1/jobs/{ids[1]}/pause")
    names = tab.page.locator("tbody a.name")
    tab.open("/?search=sweep")
    expect(names).to_have_count(50)
    tab.link("Older").click()
    expect(names).to_have_text(["sweep-1", "sweep-0"])
    tab.page.get_by_label("Search").fill("sweep-5")
    expect(names).to_have_text(["sweep-51", "sweep-50", "sweep-5"])
    tab.link("odd=0").click()
    expect(names).to_have_count(26)
    tab.button("Paused").click()
    expect(tab.page.get_by_text("No job matches")).to_be_visible()
    tab.page.get_by_label("Labels").fill("odd")
    expect(names).to_have_text(["sweep-1"])


def test_a_live_update_keeps_the_focus(tab, api):
    api.submit(name="focus-old")
    tab.open("/?search=focus")
    tab.link("focus-old").focus()
    api.submit(name="focus-new")
    expect(tab.link("focus-new")).to_be_visible()
    expect(tab.link("focus-old")).to_be_focused()


def test_an_upload_fills_the_starter_and_a_problem_shows_at_its_line(tab, api):
    tab.open("/submit")
    editor = tab.page.get_by_label("Config")
    content = b"x,label\n1,a\n"
    file = {"name": "rows.csv", "mimeType": "text/csv", "buffer": content}
    tab.page.locator("input[type=file]").set_input_files(file)
    expect(tab.page.get_by_text("The config is valid")).to_be_visible()
    good = editor.input_value()

    editor.fill(good.replace("learning_rate", "lerning_rate"))
    wrong = tab.page.locator(".line.wrong")
    expect(wrong).to_have_text(re.compile(r'lerning_rate: 1e-3.*did you mean "learning_rate"'))
    tab.tolerate("422")

    editor.fill(good)
    train = submitted(tab, api)["config"]["data"]["train"]
    assert train == f"upload:{hashlib.sha256(content).hexdigest()}"


def test_every_starter_is_valid_once_it_has_its_file(tab):
    tab.open("/submit")
    editor = tab.page.get_by_label("Config")
    for starter in ["Arrays", "Images", "Own code"]:
        tab.button(starter).click()
        editor.fill(re.sub("# upload .*", "/data/file.zip", editor.input_value()))
        expect(tab.page.get_by_text("The config is valid")).to_be_visible()


def test_a_copy_has_the_same_config(tab, api):
    awkward = ["1e-3", "true", "a: b", "x #y", "", " ", "2027-01-02", "é\n'\"", "a,b", 1e-8, None]
    model = {
        "type": "python",
        "factory": "a:b",
        "args": {"all": awkward, "7": [[1], {}], "n": None},
    }
    source = job_of(api, api.submit(name="null", model=model, listeners=[{"type": "memory"}]))
    tab.open(f"/jobs/{source['id']}")
    tab.link("Copy").click()
    assert submitted(tab, api)["config"] == source["config"] | {"name": "null-copy"}


def test_files_download_and_a_checkpoint_forks(tab, api):
    job = api.start(api.submit(batch_size=7))
    job.checkpoint(4, model=b"early")
    job.checkpoint(9, model=b"late")
    job.artifact("plots/a #1?.png", b"picture")
    job.finish()
    tab.open(f"/jobs/{job.id}/files")
    early = tab.page.get_by_role("row").filter(has=tab.page.get_by_text("4", exact=True))
    for row, content in [(early, b"early"), (tab.page.get_by_role("row", name="#1"), b"picture")]:
        with tab.page.expect_download() as download:
            row.get_by_role("button", name="Download").click()
        assert download.value.path().read_bytes() == content

    early.get_by_role("link", name="Fork").click()
    config = submitted(tab, api)["config"]
    assert config["init_from"] == {"job": job.id, "checkpoint": 4, "weights_only": False}
    assert config["batch_size"] == 7


def test_a_job_is_paused_changed_resumed_cancelled_and_deleted(tab, api):
    job_id = api.submit()
    state = tab.page.locator(".heading .badge")
    tab.open(f"/jobs/{job_id}")
    tab.button("Pause").click()
    expect(state).to_have_text("paused")

    tab.button("Edit").click()
    edits = {"Name": "new", "Labels": "a=b=c", "Priority": "5", "Learning rate scale": "0.5"}
    for label, text in edits.items():
        tab.page.get_by_role("dialog").get_by_label(re.compile(f"^{label}")).fill(text)
    tab.button("Save").click()
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("new")
    job = job_of(api, job_id)
    assert (job["labels"], job["priority"], job["learning_rate_scale"]) == ({"a": "b=c"}, 5, 0.5)

    tab.button("Resume").click()
    expect(state).to_have_text("queued")
    tab.button("Cancel").click()
    tab.button("Cancel the job").click()
    expect(state).to_have_text("cancelled")
    tab.button("Delete").click()
    tab.button("Delete the job").click()
    expect(tab.page.get_by_role("heading", name="Jobs")).to_be_visible()
    tab.page.go_back()
    expect(tab.page.get_by_role("heading", name="Not found")).to_be_visible()
    tab.tolerate("404")


def test_logs_follow_and_filter_by_rank(tab, api):
    job = api.start(api.submit(devices={"count": 2}), devices=2)
    job.print(*(f"line {number}" for number in range(200)))
    tab.open(f"/jobs/{job.id}/logs")
    lines = tab.page.get_by_role("log").locator(".text")
    expect(lines).to_have_count(200)
    job.print("\x1b[31mred\x1b[0m", rank=1)
    expect(lines.last).to_have_text("red")
    expect(lines.last).to_be_in_viewport()
    tab.page.get_by_role("combobox").select_option("Rank 1")
    expect(lines).to_have_text(["red"])


def test_the_cluster_shows_who_holds_a_device(tab, api):
    job = api.start(api.submit(name="holder"))
    device = Device(id="d", node="n1", kind="cpu", cpus=1, state="busy", job=job.id, rank=0)
    api.scheduler.cluster = api.scheduler.cluster.model_copy(update={"devices": [device]})
    tab.open("/cluster")
    expect(tab.page.get_by_role("listitem")).to_contain_text(re.compile("busy.*holder.*rank 0"))


def test_an_outage_is_announced_and_polling_recovers_with_etags(tab, api):
    job = api.start()
    with tab.page.expect_response(lambda response: response.status == 304):
        tab.open(f"/jobs/{job.id}/config")
    banner = tab.page.get_by_text("The service does not answer")
    tab.page.route("**/v1/**", lambda route: route.abort())
    expect(banner).to_be_visible()
    job.finish()
    tab.page.unroute("**/v1/**")
    expect(tab.page.locator(".heading .badge")).to_have_text("succeeded")
    expect(banner).to_be_hidden()
    tab.tolerate("ERR_FAILED")


def test_a_hidden_tab_stops_polling(tab, api):
    job = api.start()
    hide = (
        "hidden => Object.defineProperty(document, 'hidden', {value: hidden, configurable: true})"
    )
    tab.page.add_init_script(f"({hide})(true)")
    tab.page.clock.install()
    tab.open(f"/jobs/{job.id}/config")
    expect(tab.page.locator(".code")).to_be_visible()
    job.finish()
    tab.page.evaluate("() => { const f = fetch; calls = 0; fetch = (...a) => (calls++, f(...a)) }")
    tab.page.clock.run_for(60_000)
    assert tab.page.evaluate("calls") == 0

    tab.page.evaluate(hide, False)
    tab.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(tab.page.locator(".heading .badge")).to_have_text("succeeded")


def test_a_narrow_screen_never_scrolls_sideways_and_the_theme_is_kept(tab, api):
    job = api.start(api.submit(name="n" * 200, labels={"k" * 200: "v" * 200}))
    job.checkpoint(0)
    job.fail("m" * 500)
    tab.page.set_viewport_size({"width": 360, "height": 700})
    tab.open("/")
    tab.page.get_by_label("Switch between light and dark").click()
    for path, last in [("/", "table"), (f"/jobs/{job.id}/files", "table"), ("/submit", "textarea")]:
        tab.open(path)
        expect(tab.page.locator(last)).to_be_visible()
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(tab.page.locator("html")).to_have_css("color-scheme", "dark")
