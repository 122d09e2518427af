"""The results of jobs that an earlier release stored."""

from contextlib import closing

import pytest
from sqlalchemy import JSON, column, select, table

from tests.support.released import RELEASED, rows_of
from trainshed_service.store.database import Database
from trainshed_service.store.job_list import JobFilter
from trainshed_service.store.migrate import upgrade
from trainshed_service.store.store import Store

JOBS = table("jobs", column("key"), column("name"), column("config", JSON))


@pytest.fixture
def released(database_url):
    with closing(Database(database_url)) as database:
        RELEASED[0].load(database)
        yield database


def test_an_upgrade_gives_each_job_its_result_and_run_time(released):
    timeline = rows_of(released)["timeline"]
    upgrade(released)
    store = Store(released)
    page = store.jobs.page(sort="-result.accuracy")
    finished, paused = page.jobs
    [model] = store.checkpoints.of(finished.id)
    assert model.metrics.keys() == {"loss", "accuracy"}
    assert (finished.result.iteration, finished.result.metrics) == (119, model.metrics)
    assert page.best["accuracy"] == finished.id
    assert paused.result is None  # It was paused between two validations.
    times = {entry["state"]: entry["time"] for entry in timeline if entry["job"] == 1}
    assert finished.run_seconds == (times["succeeded"] - times["starting"]) / 1000 > 0
    assert store.jobs.page(JobFilter(search="PAUS")).jobs == [paused]


def test_a_stored_job_with_early_stopping_gets_its_best_checkpoints_result(released):
    stopper = {"type": "early_stopping", "metric": "loss", "mode": None}
    with released.write() as connection:
        key, config = connection.execute(
            select(JOBS.c.key, JOBS.c.config).where(JOBS.c.name == "paused")
        ).one()
        changed = JOBS.update().where(JOBS.c.key == key)
        connection.execute(changed.values(config=config | {"listeners": [stopper]}))
    upgrade(released)
    store = Store(released)
    paused = store.jobs.page().jobs[0]
    best = store.checkpoints.find(paused.id, "best")
    assert store.checkpoints.find(paused.id, None) == best != store.checkpoints.of(paused.id)[-1]
    assert (paused.result.iteration, paused.result.metrics) == (best.iteration, best.metrics)
