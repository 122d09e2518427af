import hashlib
import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.api import SCRIPT
from tests.support.sweeps import JOB

ROWS, OTHER_ROWS = b"x,label\n1,a\n", b"x,label\n2,b\n"
TABLE = "model: {type: mlp}\nepochs: 1\n"


def ref(content):
    return f"upload:{hashlib.sha256(content).hexdigest()}"


def config_of(api, job_id):
    return api.http.get(f"/v1/jobs/{job_id}").json()["config"]


@pytest.fixture
def editor(tab):
    tab.open("/submit")
    return tab.page.get_by_label("Config")


def expect_valid(tab):
    expect(tab.page.get_by_text("The config is valid")).to_be_visible()


def test_an_upload_fills_the_starter_and_a_problem_shows_at_its_line(tab, api, editor):
    tab.upload({"rows.csv": ROWS})
    expect_valid(tab)
    good = editor.input_value()
    wrong = tab.page.locator(".line.wrong")
    editor.fill(good.replace("learning_rate", "lerning_rate"))
    expect(wrong).to_have_text(re.compile(r'lerning_rate: 1e-3.*did you mean "learning_rate"'))
    editor.fill(good.replace("epochs: 10", "epochs 10"))
    expect(wrong).to_have_text(re.compile("^epochs 10"))
    editor.fill(good.replace("64]}", "64]"))
    expect(wrong).to_have_text(re.compile("^model: .*never closed"))
    tab.tolerate("422")

    editor.fill(good)
    assert config_of(api, tab.submit())["data"]["train"] == ref(ROWS)


def test_a_later_upload_replaces_a_ref_and_is_never_glued_to_other_text(tab, editor):
    tab.upload({"rows.csv": ROWS})
    expect_valid(tab)
    first = editor.input_value()
    editor.press("Control+End")
    tab.upload({"other.csv": OTHER_ROWS})
    expect(editor).to_have_value(first.replace(ref(ROWS), ref(OTHER_ROWS)))

    def with_files(train, validation):
        return f"{TABLE}data:\n  type: table\n  train: {train}\n  validation: {validation}"

    editor.fill(with_files(ref(ROWS), ""))  # The cursor is on the last line.
    tab.upload({"held.csv": b"3"})
    expect(editor).to_have_value(with_files(ref(ROWS), ref(b"3")))
    tab.upload({"which.csv": b"4"})
    tab.page.locator(".progress", has_text=ref(b"4")).get_by_text("Use as train").click()
    expect(editor).to_have_value(with_files(ref(b"4"), ref(b"3")))
    tab.tolerate("422")


def test_files_that_come_with_a_config_take_the_place_of_their_names(tab, editor):
    def config(code, train, validation):
        data = f"{{type: table, train: {train}, validation: {validation}, target: label}}"
        return f"name: a b.csv\ncode: {code}  # mine\n{TABLE}data: {data}\n"

    written = config("net.py", "'data/a b.csv'", "./b.csv")
    files = {"b.csv": OTHER_ROWS, "job.yaml": written.encode(), "a b.csv": ROWS, "net.py": b"#"}
    tab.upload(files)
    expect(editor).to_have_value(config(ref(b"#"), ref(ROWS), ref(OTHER_ROWS)))
    expect_valid(tab)


def test_a_tables_columns_are_offered_as_its_target(tab, api, editor):
    tab.upload({"rows.csv": b"width,<b>kind: 1\n1,a\n"})
    expect(tab.page.locator(".line.wrong")).to_contain_text('has no column "label"')
    columns = tab.page.get_by_role("region", name="Columns").get_by_role("button")
    expect(columns).to_have_text(["width", "<b>kind: 1"])
    columns.last.click()
    assert config_of(api, tab.submit())["data"]["target"] == "<b>kind: 1"
    tab.tolerate("422")


def test_every_starter_is_valid_once_it_has_its_file(tab, editor):
    for starter in ["Arrays", "Images", "Own code", "Script"]:
        tab.button(starter).click()
        editor.fill(re.sub("# upload .*", "/data/file.zip", editor.input_value()))
        expect_valid(tab)
    tab.button("Add a sweep").click()
    expect(tab.page.get_by_text("20 trials · minimising loss")).to_be_visible()


def test_a_copy_and_the_downloaded_yaml_have_the_same_config(tab, api):
    args = {"temperature": 1.0, "seed": 2**60 + 1, "7": [[1], {}], "n": None, "text": "1e-3"}
    source = api.submit(name="a: b", model={"type": "python", "factory": "a:b", "args": args})
    tab.open(f"/jobs/{source}/config")
    expect(tab.page.locator(".code")).to_contain_text("temperature: 1.0")
    saved = api.http.post("/v1/jobs", content=tab.downloaded(tab.button("Download YAML"))).json()
    assert json.dumps(saved["config"]) == json.dumps(config_of(api, source))
    tab.page.get_by_label("Show defaults").check()
    expect(tab.page.locator(".code")).to_contain_text("max_restarts: 3")

    tab.link("Copy").click()
    assert "max_restarts" not in tab.page.get_by_label("Config").input_value()
    copy = config_of(api, tab.submit())
    assert json.dumps(copy) == json.dumps(config_of(api, source) | {"name": "a: b-copy"})


def test_a_fork_starts_from_the_jobs_model_and_can_be_copied_without_its_origin(tab, api):
    job = api.start(api.submit(**JOB | {"checkpoints": {"best": {"metric": "loss"}}, "epochs": 9}))
    job.progress(9, total=90)
    job.checkpoint(4, best=True)
    job.checkpoint(9)
    job.finish()
    tab.open(f"/jobs/{job.id}/config")
    tab.link("Fork").click()
    start = config_of(api, tab.submit())["init_from"]
    assert start == {"job": job.id, "checkpoint": 4, "weights_only": False}
    api.http.delete(job.path)
    tab.link("Copy").click()
    assert config_of(api, tab.submit())["init_from"] == start


def test_a_fork_of_a_checkpoint_that_has_gone_is_offered_the_latest(tab, api):
    job = api.start(api.submit(**SCRIPT))
    job.checkpoint(4)
    tab.page.clock.install()
    tab.open(f"/submit?fork={job.id}&checkpoint=4")
    expect_valid(tab)
    job.checkpoint(9, keep_last=1)
    tab.page.clock.fast_forward(5000)
    tab.button("Use the latest checkpoint").click()
    assert config_of(api, tab.submit())["init_from"]["checkpoint"] == 9
    tab.tolerate("422")


def test_submitting_again_after_a_lost_answer_and_a_reload_makes_no_second_job(tab, api):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    tab.open(f"/submit?copy={api.submit(name='once')}")
    tab.page.route("**/v1/jobs", lose_the_answer, times=1)
    tab.button("Submit").click()
    expect(tab.page.locator(".toast")).to_have_text("The service does not answer.")
    tab.page.reload()
    job_id = tab.submit()
    found = api.http.get("/v1/jobs", params={"search": "once-copy"}).json()["jobs"]
    assert [job["id"] for job in found] == [job_id]
    tab.tolerate("ERR_FAILED")
