import pytest

from trainshed_core.at import At, Operation
from trainshed_core.events import Media
from trainshed_core.schemas.jobs import State
from trainshed_service.errors import Superseded
from trainshed_service.store import media
from trainshed_service.store.attempts import Ending


def texts(*numbers, name="sample"):
    at = At(operation=Operation.TRAINING)
    return [Media(n, name, "text", at.copy(iteration=n), 0, b"<b>%d" % n) for n in numbers]


def listed(api, job, **query):
    return api.http.get(f"/v1/jobs/{job.id}/media/items", params=query).json()


def test_items_are_stored_once_paged_and_served_as_plain_text(each_api):
    job = each_api.start()
    for items in (texts(0, 1), texts(0, 1, 2), texts(3, name="other")):
        each_api.store.media.append(job.id, 0, 0, items)
    first = listed(each_api, job, name="sample", limit=2)
    rest = listed(each_api, job, name="sample", after=first["cursor"])
    assert [item["at"]["iteration"] for item in first["items"] + rest["items"]] == [0, 1, 2]
    assert (first["more"], rest["more"]) == (True, False)
    series = each_api.http.get(f"/v1/jobs/{job.id}/media").json()["series"]
    assert [(s["name"], s["count"], s["last_iteration"]) for s in series] == [
        ("other", 1, 3),
        ("sample", 3, 2),
    ]
    path = f"media/items/{rest['items'][0]['id']}"
    response = each_api.http.get(f"/v1/jobs/{job.id}/{path}")
    assert response.text == "<b>2"
    assert response.headers["content-type"] == "text/plain; charset=utf-8"
    assert each_api.http.get(f"/v1/jobs/{each_api.start().id}/{path}").status_code == 404


@pytest.mark.parametrize(("keep", "left"), [((0, [2, 1]), [0, 1, 0]), (None, [])])
def test_a_restart_drops_what_each_rank_logged_after_the_checkpoint(each_api, keep, left):
    job, store = each_api.start(), each_api.store
    for rank in range(2):
        store.media.append(job.id, 0, rank, texts(0, 1, 2))
    store.attempts.end(job.id, 0, Ending(State.QUEUED, "lost"))
    store.attempts.begin(job.id, 2, "again", "cpu")
    store.media.rewind(job.id, 1, keep)
    assert [item["at"]["iteration"] for item in listed(each_api, job)["items"]] == left
    with pytest.raises(Superseded):
        store.media.append(job.id, 0, 0, texts(3))


def test_past_the_limit_the_job_goes_on_and_its_timeline_says_so_once(each_api, monkeypatch):
    monkeypatch.setattr(media, "MAX_ITEMS", 2)
    job = each_api.start()
    for number in range(4):
        each_api.store.media.append(job.id, 0, 0, texts(number))
    assert len(listed(each_api, job)["items"]) == 2
    timeline = each_api.http.get(f"/v1/jobs/{job.id}/timeline").json()["timeline"]
    assert sum("left out" in entry["reason"] for entry in timeline) == 1
