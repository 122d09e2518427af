from playwright.sync_api import expect

from tests.support.api import CONFIG
from trainshed_core.protocol import PackageVersions


def test_a_job_shows_what_it_was_made_from(tab, api):
    ref = api.http.post("/v1/uploads?filename=<b>net.py", content=b"pass").json()["ref"]
    headers = {"Trainshed-Git": "0123abcd-dirty"}
    job = api.start(
        api.http.post("/v1/jobs", json=CONFIG | {"code": ref}, headers=headers).json()["id"]
    )
    api.store.provenance.record(job.id, 0, [PackageVersions({"torch": "2.13.0"})])
    tab.open(f"/jobs/{job.id}/provenance")
    expect(tab.page.get_by_text("0123abcd with uncommitted changes")).to_be_visible()
    for text in ("<b>net.py", ref.removeprefix("upload:")[:12], "2.13.0"):
        expect(tab.page.get_by_role("cell", name=text, exact=True)).to_be_visible()
    with tab.page.expect_download() as saved:
        tab.button("Download").last.click()
    assert saved.value.path().read_bytes() == b"pass"
