import math
import re

import pytest
from playwright.sync_api import expect

from tests.support.events import Logged
from trainshed_core.at import At, Operation
from trainshed_core.schemas.jobs import State

VALIDATION = Operation.TRAINING_VALIDATION
MARKUP = '<a href="/x"><b>%{y}</b></a><img src=x>&amp;'


def histories(tab):
    return [url for url in tab.requests if "/v1/history" in url]


def test_a_zoom_fetches_detail_survives_new_values_and_is_in_the_address(tab, api):
    job = api.start()
    job.log_losses(50 if i == 2500 else 1 / (i + 1) for i in range(5000))
    tab.open(f"/jobs/{job.id}?smoothing=0")
    [line] = tab.until(lambda: tab.lines("loss"))
    assert len(line["x"]) < 1000
    assert max(line["y"]) < 50
    [upper_edge] = [trace for trace in tab.traces("loss") if "fill" in trace]
    assert max(upper_edge["y"]) == 50

    box = tab.chart("loss").locator(".nsewdrag").bounding_box()
    y = box["y"] + box["height"] / 2
    tab.page.mouse.move(box["x"] + box["width"] * 0.47, y)
    tab.page.mouse.down()
    tab.page.mouse.move(box["x"] + box["width"] * 0.53, y, steps=3)
    tab.page.mouse.up()
    expect(tab.page).to_have_url(re.compile(r"start=\d+&end=\d+"))
    start, end = map(int, re.search(r"start=(\d+)&end=(\d+)", tab.page.url).groups())
    assert 2300 < start < 2500 < end < 2700
    tab.until(lambda: tab.lines("loss")[0]["x"] == list(range(start, end + 1)))
    assert max(tab.lines("loss")[0]["y"]) == 50

    job.log_losses([1.0] * 1000, first=5000)
    job.log([Logged(2500, 7.0, operation=VALIDATION)])
    tab.until(lambda: len(tab.lines("loss")) == 2)
    assert tab.lines("loss")[0]["x"] == list(range(start, end + 1))

    tab.page.mouse.dblclick(box["x"] + 100, y)
    tab.until(lambda: tab.lines("loss")[0]["x"][-1] > 5900)
    expect(tab.page).not_to_have_url(re.compile("start="))


def test_smoothing_log_scale_and_a_line_for_each_rank(tab, api):
    job = api.start(api.submit(devices={"count": 2}), devices=2)
    job.log_losses([1.0, 4.0] * 50, rank=0)
    job.log_losses([3.0, 6.0] * 50, rank=1)
    job.finish()
    tab.open(f"/jobs/{job.id}?smoothing=0.5")
    [line] = tab.until(lambda: tab.lines("loss"))
    assert line["y"][:2] == pytest.approx([2, (0.5 * 2 + 5) / 1.5])

    fetched = len(histories(tab))
    tab.page.get_by_label("Log scale").check()
    tab.page.get_by_role("slider").fill("0")
    tab.until(lambda: tab.lines("loss")[0]["y"][:2] == [2, 5])
    assert tab.chart("loss").locator(".canvas").evaluate("c => c.layout.yaxis.type") == "log"
    assert len(histories(tab)) == fetched

    tab.page.get_by_label("Each rank").check()
    tab.until(lambda: [line["y"][0] for line in tab.lines("loss")] == [2, 1, 3])
    expect(tab.page).to_have_url(re.compile(r"\?smoothing=0&log=1&ranks=1$"))
    tab.button("rank 0").click()
    tab.until(lambda: [line["y"][0] for line in tab.lines("loss")] == [2, 3])


def test_a_failed_job_shows_its_cause_and_marks_what_happened(tab, api):
    first = api.start()
    first.log_losses([3.0] * 10)
    first.checkpoint(9)
    first.log_losses([9.0] * 5, first=10)
    first.end(State.QUEUED, "restarting")
    second = api.start(first.id)
    second.log_losses([2.0, 2.0, math.nan], first=10)
    second.fail("the loss is NaN", rank=0, at=At(0, 12), traceback="Traceback: here")

    tab.open(f"/jobs/{first.id}")
    failure = tab.page.get_by_role("region", name="Failure")
    expect(failure).to_contain_text("Failed on rank 0 at epoch 0, iteration 12")
    expect(failure).to_contain_text("the loss is NaN")
    [line] = tab.until(lambda: tab.lines("loss"))
    assert line["y"] == [3] * 10 + [2, 2, None]
    marks = [trace for trace in tab.traces("loss") if trace.get("yaxis") == "y2"]
    places = {trace.get("marker", {}).get("symbol", "rule"): trace["x"][0] for trace in marks}
    assert places == {"triangle-up": 9, "rule": 9, "x": 12}


def test_only_charts_on_screen_are_fetched(tab, api):
    job = api.start()
    job.log(Logged(0, name=f"series {number}") for number in range(20))
    job.finish()
    tab.page.set_viewport_size({"width": 800, "height": 700})
    tab.open(f"/jobs/{job.id}")
    tab.until(lambda: tab.lines("series 0"))
    assert not any("series+19" in url for url in histories(tab))
    tab.chart("series 19").scroll_into_view_if_needed()
    tab.until(lambda: tab.lines("series 19"))


def test_selected_jobs_are_compared(tab, api):
    for name, batch_size, loss in [("pair-a", 8, 1.0), ("pair-b", 16, 2.0)]:
        job = api.start(api.submit(name=name, batch_size=batch_size))
        job.log_losses([loss] * 3)
        job.finish()
    tab.open("/")
    tab.page.get_by_label("Select pair-a").check()
    tab.page.get_by_label("Select pair-b").check()
    assert not any("plotly.min.js" in url for url in tab.requests)
    tab.link("Compare").click()

    assert [line["y"] for line in tab.until(lambda: tab.lines("loss"))] == [[1] * 3, [2] * 3]
    assert len(histories(tab)) == 1
    differences = tab.page.get_by_role("region", name="Config differences")
    expect(differences.get_by_role("cell")).to_have_text(["batch_size", "8", "16"])
    tab.button("Remove pair-a").click()
    tab.until(lambda: [line["y"] for line in tab.lines("loss")] == [[2] * 3])


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        ([(1, 10, 29), (1, 30, 9), (1, 10, 29)], "55% of it syncing. Rank 1 is slow.* 20 ms"),
        ([(0, 1, 500), (0, 501, 0)], "Rank 1 is slow: the others wait 500 ms.*a listener"),
        ([(0, 1, 500), (0, 1, 0)], "Rank 1 is slow"),  # It spends the time between updates.
        ([(31, 9, 0), (1, 9, 30)], "Rank 0 is slow.*waits for its data"),
        ([(1, 9, 30), (1, 10, 29)], "No rank holds the others up.*set sync.every_iterations"),
    ],
    ids=["device", "listener", "untimed", "data", "network"],
)
def test_the_slow_rank_is_named(tab, api, ranks, verdict):
    """`ranks` has each one's milliseconds of data, compute and sync."""
    job = api.start(api.submit(devices={"count": len(ranks)}), devices=len(ranks))
    for rank, times in enumerate(ranks):
        phases = zip(["time/data", "time/compute", "time/sync"], times, strict=True)
        job.log((Logged(0, time / 1000, name=name) for name, time in phases), rank)
    tab.open(f"/jobs/{job.id}/speed?series=none")
    expect(tab.page.get_by_text("A typical update takes")).to_contain_text(re.compile(verdict))


def test_a_constant_is_a_straight_line_on_an_axis_of_its_own_size(tab, api):
    job = api.start()
    job.log_losses([3.0] * 200)
    job.log(Logged(i, 0.001, name="learning_rate") for i in range(200))
    job.finish()
    tab.open(f"/jobs/{job.id}")
    for title, value in [("loss", 3), ("learning_rate", 0.001)]:
        [line] = tab.until(lambda title=title: tab.lines(title))
        assert set(line["y"]) == {value}
        low, high = tab.chart(title).locator(".canvas").evaluate("c => c.layout.yaxis.range")
        assert 0 < low < value < high < 2 * value


def test_a_spike_is_drawn_in_full_colour_and_the_arrow_keys_stop_at_it(tab, api):
    job = api.start()
    job.log_losses({1234: 50, 15_001: -30}.get(i, 2 + math.sin(i * i)) for i in range(20_000))
    job.finish()
    tab.open(f"/jobs/{job.id}")
    [line] = tab.until(lambda: tab.lines("loss"))
    [dots] = [trace for trace in tab.traces("loss") if trace["mode"] == "markers"]
    assert (dots["y"], dots["marker"]["color"]) == ([50, -30], line["line"]["color"])

    plot, readings = tab.chart("loss").get_by_role("group"), []
    for key in ["Home"] + ["ArrowRight"] * 5:
        plot.press(key)
        readings.append(tab.chart("loss").get_by_role("status").inner_text())
    assert any(" to 50" in reading for reading in readings)


def test_typed_bounds_replace_a_zoom_and_outlast_a_change_of_tab(tab, api):
    job = api.start()
    job.log_losses([1.0] * 300)
    job.finish()
    tab.open(f"/jobs/{job.id}?start=10&end=20")
    tab.page.get_by_label("From iteration").fill("250")
    tab.page.get_by_label("To iteration").fill("260")
    for name in ("Speed", "Logs", "Curves"):
        tab.link(name).click()
    assert tab.until(lambda: tab.lines("loss"))[0]["x"] == list(range(250, 261))
    expect(tab.page.get_by_label("From iteration")).to_have_value("250")


def test_names_labels_series_and_logs_stay_text(tab, api):
    job = api.start(api.submit(name=MARKUP, labels={"<b>key</b>": MARKUP}))
    job.log([Logged(0, 1.0, name=MARKUP, operation=VALIDATION), Logged(0, name="__proto__")])
    job.print(MARKUP)
    job.checkpoint(0, metrics={MARKUP: 1.0})
    job.artifact("<b>file", b"")
    job.fail(MARKUP, traceback=MARKUP)

    def is_text_in(locator):
        expect(locator.first).to_contain_text(MARKUP)
        assert tab.page.locator('main img, a[*|href="/x"], main b:text-is("%{y}")').count() == 0

    tab.open("/")
    is_text_in(tab.page.get_by_role("row").nth(1))
    tab.link(MARKUP).click()
    is_text_in(tab.page.get_by_role("heading", level=1))
    expect(tab.page).to_have_title(f"{MARKUP} · Trainshed")
    tab.until(lambda: tab.lines(MARKUP))
    is_text_in(tab.chart(MARKUP))
    for name, region in [("Epochs", "Epochs"), ("Timeline", "Timeline"), ("Files", "Checkpoints")]:
        tab.link(name).click()
        is_text_in(tab.page.get_by_role("region", name=region))
    tab.link("Logs").click()
    is_text_in(tab.page.get_by_role("log"))

    tab.link("Jobs").click()
    tab.page.get_by_label(f"Select {MARKUP}").check()
    tab.link("Compare").click()
    chart = tab.chart(f"validation {MARKUP}")
    is_text_in(chart.locator(".legend"))
    tab.until(lambda: tab.lines(f"validation {MARKUP}"))
    chart.get_by_role("group").press("End")
    is_text_in(chart.get_by_role("status"))
    assert "<" not in chart.locator(".canvas").evaluate("c => JSON.stringify([c.data, c.layout])")
