import random
from urllib.parse import quote

import pytest

from tests.support.api import problem


def test_the_model_is_the_chosen_checkpoints(each_api):
    job = each_api.start()
    assert "no checkpoint" in problem(each_api.http.get(f"{job.path}/model"), 404)["detail"]
    job.checkpoint(4, b"early")
    job.checkpoint(9, b"best", best=True, metrics={"loss": float("nan")})
    job.checkpoint(14, b"latest")

    def model(checkpoint=""):
        return each_api.http.get(f"{job.path}/model?checkpoint={checkpoint}").content

    assert [
        model(),
        model("latest"),
        model("best"),
        model(4),
    ] == b"latest latest best early".split()
    listed = each_api.http.get(f"{job.path}/checkpoints").json()["checkpoints"]
    assert [(one["iteration"], one["best"]) for one in listed] == [
        (4, False),
        (9, True),
        (14, False),
    ]
    assert listed[1]["metrics"] == {"loss": "NaN"}


def test_a_download_is_whole_even_if_its_job_is_deleted_meanwhile(api):
    job, weights = api.start(), random.Random(0).randbytes(20 * 2**20 + 1)
    job.checkpoint(0, weights)
    job.finish()
    assert api.http.head(f"{job.path}/model").headers["content-length"] == str(len(weights))
    with api.http.stream("GET", f"{job.path}/model") as response:
        assert api.http.delete(job.path).status_code == 204
        assert response.read() == weights


def test_a_checkpoint_that_is_replaced_as_it_is_opened_gives_way_to_the_next(api, monkeypatch):
    job = api.start()
    old = job.checkpoint(0, b"old")

    def replace_then_open(path):
        monkeypatch.undo()
        job.checkpoint(1, b"new", keep_last=1)
        api.storage.remove(old.folder)
        return api.storage.open(path)

    monkeypatch.setattr(api.storage, "open", replace_then_open)
    assert api.http.get(f"{job.path}/model").content == b"new"


@pytest.mark.parametrize(
    ("asked", "part"),
    [("0-0", (0, 0)), ("5-", (5, 2**21)), ("-3", (2**21 - 2, 2**21)), ("1-99999999", (1, 2**21))],
)
def test_a_range_gives_that_part(api, asked, part):
    job, data = api.start(), random.Random(0).randbytes(2**21 + 1)
    job.artifact("a.bin", data)
    response = api.http.get(f"{job.path}/artifacts/a.bin", headers={"Range": f"bytes={asked}"})
    assert (response.status_code, response.content) == (206, data[part[0] : part[1] + 1])
    assert response.headers["content-range"] == f"bytes {part[0]}-{part[1]}/{len(data)}"


def test_a_range_of_a_replaced_model_gives_the_new_one_whole(api):
    job = api.start()
    job.checkpoint(0, b"older")

    def get(**headers):
        return api.http.get(f"{job.path}/model", headers=headers)

    rest = {"Range": "bytes=3-", "If-Range": get().headers["etag"]}
    assert get(**rest).content == b"er"
    job.checkpoint(1, b"newest")
    assert (get(**rest).status_code, get(**rest).content) == (200, b"newest")
    for ignored in ("bytes=0-1,3-4", "bytes=-", "rows=1-2"):
        assert get(Range=ignored).content == b"newest"
    past = get(Range="bytes=6-")
    problem(past, 416)
    assert past.headers["content-range"] == "bytes */6"


def test_a_lost_file_is_told(api):
    job = api.start()
    api.storage.remove(job.checkpoint(0).folder)
    assert "missing" in problem(api.http.get(f"{job.path}/model"), 404)["detail"]


def test_an_artifact_is_saved_and_never_shown_whatever_its_name(each_api):
    job, name = each_api.start(), 'plots/é";\r.html'
    job.artifact(name, b"<script>")
    listed = each_api.http.get(f"{job.path}/artifacts").json()
    assert listed == {"artifacts": [{"name": name, "size": 8}]}
    response = each_api.http.get(f"{job.path}/artifacts/{quote(name)}")
    assert response.content == b"<script>"
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"] == (
        "attachment; filename=\"____.html\"; filename*=UTF-8''%C3%A9%22%3B%0D.html"
    )


def test_an_artifacts_name_is_never_a_path(api):
    job = api.start()
    job.artifact("predictions.csv", b"1")
    problem(api.http.get(f"{job.path}/artifacts/..%2F..%2F..%2F..%2Ftrainshed.db"), 404)
    missing = problem(api.http.get(f"{job.path}/artifacts/prediction.csv"), 404)
    assert 'did you mean "predictions.csv"' in missing["detail"]
