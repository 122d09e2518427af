from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import serve_api, until
from trainshed_client import Client, Rewind, TimedOut, Unreachable
from trainshed_core.home import Home
from trainshed_core.schemas.jobs import State


def test_following_through_a_restart_ends_with_the_stored_curve(api, client):
    first = api.start()
    first.log_losses([5.0, 4.0])
    first.checkpoint(1)
    first.log_losses([9.0, 9.0, 9.0], first=2)
    stream = client.follow(first.id, "loss", limit=2, timeout=30)
    held = [next(stream) for _ in range(5)]

    first.end(State.QUEUED)
    second = api.start(first.id)
    second.log_losses([3.0, 2.0], first=2)
    second.finish()
    for item in stream:
        if isinstance(item, Rewind):
            held = [event for event in held if event.at.iteration < item.iteration]
        else:
            held.append(item)
    assert [event.value for event in held] == [5.0, 4.0, 3.0, 2.0]


def test_lines_stored_just_before_the_end_are_not_missed(api, client):
    job = api.start()
    job.print("first")
    lines = client.follow_logs(job.id, timeout=30)
    assert next(lines).text == "first"
    job.print("last")
    job.finish()
    assert [line.text for line in lines] == ["last"]


def test_a_timeout_names_the_state_and_leaves_the_job(api, client):
    job = api.submit()
    with pytest.raises(TimedOut, match="still queued"):
        client.wait(job, 0.05)
    with pytest.raises(TimeoutError):
        list(client.follow(job, timeout=0.05))
    assert client.wait(job, until="queued").state == "queued"


def test_waiting_outlasts_a_restart_of_the_service_on_another_port(home, monkeypatch):
    home, client, outages = Home(home), Client(retries=0), []
    get_job = client._read

    def noting_outages(job):
        try:
            return get_job(job)
        except Unreachable as error:
            outages.append(error)
            raise

    monkeypatch.setattr(client, "_read", noting_outages)
    with ThreadPoolExecutor() as pool:
        with home.hold(), serve_api(home.path) as api:
            home.url_file.write_text(api.url)
            home.token_file.write_text(api.token)
            job = client.submit(client.job(api.submit()).config)
            waited = pool.submit(client.wait, job, 120)
        until(lambda: outages)
        with home.hold(), serve_api(home.path) as api:
            api.start(job.id).finish()
            home.url_file.write_text(api.url)
            assert waited.result().state == "succeeded"
    client.outage_seconds = 0
    with pytest.raises(Unreachable):
        client.wait(job)
