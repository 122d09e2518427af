import re

import pytest
from playwright.sync_api import expect

from tests.support.sweeps import RATE, PlayedSweep, grid, validate

MARKUP = "<img src=x>"
RATES = [0.001, 0.01, 0.1, 1.0]


@pytest.fixture(scope="module")
def finished(api):
    """The rate decides, and 0.1 is best. The label decides nothing."""
    settings = grid(*RATES)
    settings["parameters"]["labels.note"] = {"values": [MARKUP, "b", "c"]}
    sweep = PlayedSweep(api, settings, name="rates")
    notes = {MARKUP: 0.002, "b": 0.001, "c": 0}
    scores = dict(zip(RATES, [0.5, 0.7, 0.9, 0.1], strict=True))
    sweep.score(lambda parameters: scores[parameters[RATE]] + notes[parameters["labels.note"]])
    return sweep


def test_the_list_leads_to_the_leaderboard_and_that_to_the_best_job(tab, finished):
    tab.open("/sweeps?search=rates")
    expect(tab.column("Sweeps", "Best")).to_have_text(["0.9020"])
    tab.link("rates").click()
    expect(tab.column("Trials", "learning_rate")).to_have_text(
        [rate for rate in ("0.1", "0.01", "0.001", "1") for _ in range(3)]
    )
    expect(tab.column("Trials", "accuracy").first).to_have_text("best: 0.9020")
    expect(tab.column("Trials", "note").first).to_have_text(MARKUP)
    tab.button("accuracy").click()
    expect(tab.column("Trials", "accuracy").first).to_have_text("0.1000")
    tab.stat("best").get_by_role("link").click()
    expect(tab.stat("validation accuracy")).to_have_text("0.9020")
    tab.link(finished.id).click()
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("rates")

    tab.open("/?search=rates")
    expect(tab.page.get_by_text("12 jobs")).to_be_visible()
    tab.page.get_by_label("Hide trials").check()
    expect(tab.page.get_by_text("No job matches")).to_be_visible()


def test_the_best_trials_curves_are_overlaid(tab, finished):
    tab.open(f"/sweeps/{finished.id}/curves?best=5")
    lines = tab.until(lambda: tab.lines("validation accuracy"))
    assert [line["y"][0] for line in lines] == pytest.approx([0.902, 0.901, 0.9, 0.702, 0.701])


def test_parallel_coordinates_choose_trials_and_the_rate_matters_most(tab, finished):
    tab.open(f"/sweeps/{finished.id}/parameters")
    figure = tab.chart("Parallel coordinates")
    expect(figure.locator(".axis > b")).to_have_text(["learning_rate", "note", "accuracy"])
    expect(figure.locator(".tick", has_text=MARKUP)).to_be_visible()
    expect(tab.page.get_by_role("region", name="Importance").locator(".cut").first).to_have_text(
        RATE
    )
    painted = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
    assert figure.locator("canvas").evaluate(painted)

    rail = figure.locator(".rail").first.bounding_box()
    tab.page.mouse.move(rail["x"] + 5, rail["y"] + rail["height"] * 0.55)
    tab.page.mouse.down()
    tab.page.mouse.move(rail["x"] + 5, rail["y"] + rail["height"] * 0.8)
    tab.page.mouse.up()
    expect(tab.column("Trials", "learning_rate")).to_have_text(["0.01"] * 3)
    tab.button("Show all").click()
    expect(tab.column("Trials", "learning_rate")).to_have_count(5)


def test_a_sweep_is_submitted_and_steered(tab, api):
    tab.open("/sweeps")
    tab.link("New sweep").click()
    tab.upload({"rows.csv": b"x,label\n1,a\n"})
    expect(tab.page.get_by_text("20 trials · maximising accuracy")).to_be_visible()
    path = f"/v1/sweeps/{tab.submit()}"
    tab.button("Pause").click()
    tab.button("Edit").click()
    tab.page.get_by_role("dialog").get_by_label(re.compile("^Trials")).fill("30")
    tab.page.get_by_label("At once").fill("2")
    tab.button("Save").click()
    expect(tab.stat("trials")).to_contain_text("0 of 30")
    sweep = api.http.get(path).json()
    assert (sweep["state"], sweep["parallel"]) == ("paused", 2)
    tab.button("Resume").click()
    for name in ("Cancel", "Cancel the sweep", "Delete", "Delete the sweep"):
        tab.button(name).click()
    expect(tab.page.get_by_role("heading", name="Sweeps", exact=True)).to_be_visible()
    assert api.http.get(path).status_code == 404
    tab.tolerate("404")


def test_the_leaderboard_is_live_and_a_copy_is_the_same_sweep(tab, api):
    sweep = PlayedSweep(api, grid(0.5, 1.0), name="live").reconcile()
    tab.open(f"/sweeps/{sweep.id}")
    job = sweep.start(1)
    validate(job, 0, 0.25)
    sweep.reconcile()
    expect(tab.page.get_by_role("row").nth(1)).to_contain_text(
        re.compile("trial 1.*0.2500.*running")
    )
    tab.link("Copy").click()
    copy = api.http.get(f"/v1/sweeps/{tab.submit()}").json()
    assert copy["config"] == sweep.get()["config"] | {"name": "live-copy"}
