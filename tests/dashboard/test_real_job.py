import io
import re
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab
from tests.support.runs import listener, stateful_config


@pytest.fixture
def tab(context, service):
    with context.new_page() as page:
        yield Tab(page, service.url)


def test_log_in_submit_watch_the_curve_grow_and_cancel(tab, service):
    x = np.random.default_rng(0).normal(size=(4096, 4)).astype("float32")
    data = io.BytesIO()
    np.savez(data, x=x, y=(x[:, 0] > 0).astype("int64"))
    tab.open("/", token=service.token)
    tab.link("Submit").click()
    tab.button("Arrays").click()
    tab.upload({"rows.npz": data.getvalue()})
    expect(tab.page.get_by_text("The config is valid")).to_be_visible()
    editor = tab.page.get_by_label("Config")
    editor.fill(editor.input_value().replace("epochs: 10", "epochs: 100000"))
    editor.press("Control+Enter")
    expect(tab.page).to_have_url(re.compile("/jobs/"))
    job_id = tab.page.url.rpartition("/")[2]

    try:
        reached = tab.until(lambda: tab.lines("loss"))[0]["x"][-1]
        tab.until(lambda: tab.lines("loss")[0]["x"][-1] > reached)
        tab.button("Cancel").click()
        tab.button("Cancel the job").click()
        expect(tab.page.locator(".heading .badge")).to_have_text("cancelled")
        assert service.job(job_id)["state"] == "cancelled"
        assert tab.errors == []
    finally:
        service.http.post(f"/v1/jobs/{job_id}/cancel")


def test_a_rank_whose_listener_sleeps_is_named_and_the_model_predicts(tab, service):
    sleeper = listener("Sleep", rank=1, seconds=0.5)
    job = service.run(stateful_config(service, sleeper, epochs=None, iterations=4))
    tab.open(f"/jobs/{job['id']}/speed", token=service.token)
    expect(tab.page.get_by_text("Rank 1 is slow")).to_be_visible()

    rows = io.BytesIO()
    np.savez(rows, x=np.zeros((3, 8), "float32"))
    tab.button("Predict").click()
    tab.upload({"new.npz": rows.getvalue()})
    tab.page.get_by_role("dialog").get_by_role("button", name="Predict").click()
    assert tab.downloaded(tab.button("Download predictions"))
    assert tab.errors == []


def test_a_frozen_service_raises_the_banner_even_over_a_view_that_asks_for_nothing(tab, service):
    tab.open("/submit", token=service.token)
    expect(tab.page.get_by_text("Next: upload")).to_be_visible()
    banner = tab.page.get_by_text("The service does not answer")
    service.process.send_signal(signal.SIGSTOP)
    try:
        expect(banner).to_be_visible()
    finally:
        service.process.send_signal(signal.SIGCONT)
    expect(banner).to_be_hidden()
