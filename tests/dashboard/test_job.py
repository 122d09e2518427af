import hashlib
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.api import SCRIPT
from tests.support.events import Logged
from trainshed_core.schemas.jobs import State
from trainshed_service.store import clock

STEP = {
    "model": {"type": "python", "factory": "gan:networks"},
    "step": {"type": "python", "factory": "gan:Gan"},
    "optimizers": {name: {"type": "adam", "parameters": [f"{name}.*"]} for name in "dg"},
    "data": None,
    "epochs": None,
    "iterations": 10,
}


def png(width):
    file = io.BytesIO()
    Image.new("L", (width, 4)).save(file, "png")
    return file.getvalue()


def actions(tab):
    return tab.page.locator(".actions > *")


@pytest.mark.parametrize(
    ("verb", "operation", "key"),
    [("Predict", "inference", "predict"), ("Evaluate", "evaluation", "validation")],
)
def test_a_model_is_applied_to_a_file(tab, api, verb, operation, key):
    job = api.start()
    job.checkpoint(4)
    job.finish()
    tab.open(f"/jobs/{job.id}/config")
    tab.button(verb).click()
    confirm = tab.page.get_by_role("dialog").get_by_role("button", name=verb)
    confirm.click()
    expect(tab.page.get_by_role("dialog").get_by_role("alert")).to_have_text("Choose a file.")
    tab.upload({"new.npz": b"rows"})
    confirm.click()
    expect(tab.page).not_to_have_url(re.compile(job.id))

    made = api.start(tab.page.url.rpartition("/")[2])
    config = api.http.get(made.path).json()["config"]
    assert (config["operation"], config["init_from"]["job"]) == (operation, job.id)
    assert config["data"][key] == f"upload:{hashlib.sha256(b'rows').hexdigest()}"
    if operation == "inference":
        made.artifact("predictions.csv", b"1,2")
        made.finish()
        assert tab.downloaded(tab.button("Download predictions")) == b"1,2"


def test_the_second_click_of_a_double_click_does_not_reach_the_next_button(tab, api):
    job_id = api.submit()
    api.http.post(f"/v1/jobs/{job_id}/pause")
    tab.open(f"/jobs/{job_id}/config")
    tab.button("Resume").click()
    tab.button("Pause").hover()
    tab.page.mouse.down(click_count=2)
    tab.page.mouse.up(click_count=2)
    tab.link("Timeline").click()
    expect(tab.page.get_by_text("resumed by request").last).to_be_visible()
    assert not any(url.endswith("/pause") for url in tab.requests)


def test_a_paused_jobs_time_stands_still(tab, api, monkeypatch):
    now = clock.now()
    monkeypatch.setattr(clock, "now", lambda: now - 3_600_000)
    job = api.start()
    monkeypatch.setattr(clock, "now", lambda: now - 3_570_000)
    api.http.post(f"{job.path}/pause")
    job.end(State.QUEUED)
    monkeypatch.undo()
    tab.open(f"/jobs/{job.id}/config")
    expect(tab.page.locator(".heading .badge")).to_have_text("paused")
    expect(tab.stat("time")).to_have_text("30 s")


def test_logs_mark_a_restart(tab, api):
    first = api.start()
    first.print("before")
    first.checkpoint(9)
    tab.open(f"/jobs/{first.id}/logs")
    rows = tab.page.get_by_role("log").locator("> div")
    expect(rows).to_have_count(1)
    first.end(State.QUEUED, "restarting")
    api.start(first.id).print("after")
    expect(rows).to_have_text(
        [re.compile(text) for text in ("before", "Restart: attempt 1, .*9", "after")]
    )
    assert re.search(rb"before\n--- Restart.*\n.*after", tab.downloaded(tab.button("Download")))


def test_images_and_texts_have_a_slider_that_follows_the_job(tab, api):
    job = api.start()
    job.show("digits", 0, png(10), caption="<b>first")
    job.show("digits", 5, png(20))
    job.show("story", 5, "<i>once</i>\nupon")
    tab.open(f"/jobs/{job.id}/media")
    digits = tab.page.get_by_role("region", name="digits")
    expect(digits.locator("img")).to_have_js_property("naturalWidth", 20)
    expect(tab.page.get_by_role("region", name="story").locator("pre")).to_have_text(
        "<i>once</i>\nupon"
    )
    job.show("digits", 9, png(30))
    expect(digits.locator("img")).to_have_js_property("naturalWidth", 30)

    digits.get_by_role("slider").press("Home")
    expect(digits).to_contain_text(re.compile("iteration 0.*<b>first"))
    job.show("digits", 12, png(40))
    expect(digits.get_by_role("slider")).to_have_attribute("max", "3")
    expect(digits.locator("img")).to_have_js_property("naturalWidth", 10)


def test_a_script_is_offered_only_what_it_can_do(tab, api):
    job = api.start(api.submit(**SCRIPT))
    job.progress(4, total=10, suspendable=False)
    job.checkpoint(4, model=b"its own")
    tab.open(f"/jobs/{job.id}")
    expect(actions(tab)).to_have_text(["Fork", "Copy", "Edit", "Cancel"])
    expect(tab.page.locator("dt")).to_have_text(["progress", "iteration", "time", "devices"])
    expect(tab.page.get_by_text("A script's curves come from")).to_be_visible()
    for name, text in [
        ("Epochs", "No epochs"),
        ("Media", "trainshed.log_image"),
        ("Speed", "own loop"),
    ]:
        tab.link(name).click()
        expect(tab.page.get_by_text(text)).to_be_visible()
    tab.link("Files").click()
    tab.button("Files").click()
    saved = tab.page.get_by_role("dialog").get_by_role("row", name="model.safetensors")
    assert tab.downloaded(saved.get_by_role("button")) == b"its own"


def test_a_step_without_data_has_a_chart_for_each_optimizer_and_forks(tab, api):
    job = api.start(api.submit(**STEP))
    names = ["loss", "loss/d", "loss/g", "learning_rate/d", "learning_rate/g"]
    job.log(Logged(0, name=name) for name in names)
    job.progress(4, total=10)
    job.checkpoint(4)
    tab.open(f"/jobs/{job.id}")
    expect(tab.page.locator(".chart h3")).to_have_text(names)
    expect(actions(tab)).to_have_text(["Pause", "Download model", "Fork", "Copy", "Edit", "Cancel"])
    expect(tab.stat("epoch")).to_have_count(0)
    tab.link("Fork").click()
    fork = api.http.get(f"/v1/jobs/{tab.submit()}").json()["config"]
    assert fork["optimizers"] == api.http.get(job.path).json()["config"]["optimizers"]
