import re

from playwright.sync_api import expect

from trainshed_core.schemas.cluster import Device


def job_of(api, job_id):
    return api.http.get(f"/v1/jobs/{job_id}").json()


def test_jobs_are_searched_filtered_and_paged(tab, api):
    ids = [api.submit(name=f"sweep-{n}", labels={"odd": str(n % 2)}) for n in range(52)]
    api.http.post(f"/v1/jobs/{ids[1]}/pause")
    names = tab.page.locator("tbody a.name")
    tab.open("/?search=sweep")
    expect(names).to_have_count(50)
    tab.link("Older").click()
    expect(names).to_have_text(["sweep-1", "sweep-0"])
    expect(tab.page.get_by_text(re.compile("^51.52 of 52 jobs"))).to_be_visible()
    tab.link("Newer").click()
    expect(names).to_have_count(50)

    tab.link("sweep-5").scroll_into_view_if_needed()
    scrolled = tab.page.evaluate("scrollY")
    tab.link("sweep-5").click()
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("sweep-5")
    tab.page.go_back()
    expect(names).to_have_count(50)
    tab.until(lambda: tab.page.evaluate("scrollY") == scrolled > 0)

    tab.page.get_by_label("Search").fill("sweep-5")
    expect(names).to_have_text(["sweep-51", "sweep-50", "sweep-5"])
    tab.link("odd=0").click()
    expect(names).to_have_count(26)
    tab.button("Paused").click()
    expect(tab.page.get_by_text("No job matches")).to_be_visible()
    tab.page.get_by_label("Labels").fill("odd")
    expect(names).to_have_text(["sweep-1"])


def test_search_ignores_case_and_accents_and_a_label_may_hold_any_character(tab, api):
    api.submit(name="Étude", labels={"sizes": "1, 2", "a:b": "c,d=e"})
    api.submit(name="etude 2", labels={"sizes": "1, 2"})
    names = tab.page.locator("tbody a.name")
    tab.open("/jobs")
    tab.page.get_by_label("Labels").fill("sizes=1, 2")
    expect(names).to_have_text(["etude 2", "Étude"])
    tab.page.get_by_label("Another label").fill("a:b=c,d=e")
    expect(names).to_have_text(["Étude"])
    tab.open("/jobs?search=étude")
    expect(names).to_have_text(["etude 2", "Étude"])
    tab.open("/no/such/view")
    expect(tab.page.get_by_role("heading", name="Not found")).to_be_visible()
    tab.tolerate("404")


def test_a_live_update_keeps_the_focus(tab, api):
    api.submit(name="focus-old")
    tab.open("/?search=focus")
    tab.link("focus-old").focus()
    api.submit(name="focus-new")
    expect(tab.link("focus-new")).to_be_visible()
    expect(tab.link("focus-old")).to_be_focused()


def test_files_download_and_a_checkpoint_forks(tab, api):
    job = api.start(api.submit(batch_size=7))
    job.checkpoint(4, model=b"early")
    job.checkpoint(9, model=b"late")
    job.artifact("plots/a #1?.png", b"picture")
    job.finish()
    tab.open(f"/jobs/{job.id}/files")
    early = tab.page.get_by_role("row").filter(has=tab.page.get_by_text("4", exact=True))
    for row, content in [(early, b"early"), (tab.page.get_by_role("row", name="#1"), b"picture")]:
        assert tab.downloaded(row.get_by_role("button", name="Download")) == content

    early.get_by_role("link", name="Fork").click()
    config = job_of(api, tab.submit())["config"]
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
