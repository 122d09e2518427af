"""An interrupted run is the same run, on the real service."""

import signal
import time
from datetime import datetime

import pytest

from tests.support.runs import (
    BATCHES,
    Poller,
    curve,
    listener,
    result,
    stateful_config,
    wait_for_iteration,
)
from tests.support.scripts import client_of, write
from tests.support.service import Service, wait_until


def faulty(service, **fault):
    return stateful_config(service, listener("Fault", **fault), listener("Diary"))


def dawdling(service, **more):
    return faulty(service, action="dawdle", iteration=23, **more)


def timeline(service, job_id):
    return service.get(f"/v1/jobs/{job_id}/timeline")["timeline"]


def diary(service, job_id):
    return service.http.get(f"/v1/jobs/{job_id}/artifacts/epochs.txt").text


@pytest.fixture(scope="module")
def unbroken(service):
    job_id = service.submit(faulty(service))
    expected = result(service, job_id)
    assert "early" in expected["reason"]
    assert expected["model"] != expected["latest"]
    assert len(expected["history"]) > 5 * BATCHES
    return expected


def assert_same_run(service, job_id, poller, unbroken, *, attempt=1, restarts):
    assert result(service, job_id) == unbroken
    assert poller.finish() == unbroken["curve"]
    job = service.job(job_id)
    assert (job["attempt"], job["restarts"]) == (attempt, restarts)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param({"action": "kill", "iteration": 34}, id="killed mid-epoch"),
        pytest.param({"action": "kill", "iteration": 3}, id="killed before any checkpoint"),
        pytest.param({"action": "kill", "iteration": 3 * BATCHES - 1}, id="on the last batch"),
        pytest.param(
            {"action": "kill", "iteration": 3 * BATCHES - 1, "hook": "validation"},
            id="in validation",
        ),
        pytest.param(
            {"action": "kill_in_next_checkpoint", "iteration": 42, "rank": 0},
            id="in a checkpoint write",
        ),
        pytest.param({"action": "throw", "iteration": 34}, id="an exception that comes once"),
        pytest.param({"action": "freeze", "iteration": 34}, id="frozen"),
        pytest.param({"action": "kill_actor", "iteration": 34}, id="actor killed"),
    ],
)
def test_a_fault_of_a_rank_changes_nothing(service, unbroken, fault):
    job_id = service.submit(faulty(service, **fault))
    assert_same_run(service, job_id, Poller(service, job_id), unbroken, restarts=1)
    (failure,) = [entry for entry in timeline(service, job_id) if entry["kind"] == "failure"]
    assert "peer" not in failure["reason"]
    if fault["action"] == "throw":
        logged = [line["text"] for line in service.get(f"/v1/jobs/{job_id}/logs")["lines"]]
        assert "in throw" in failure["traceback"]
        assert "ValueError: thrown on purpose" in logged


def test_superseded_events_are_hidden_and_reachable(service, unbroken):
    job_id = service.submit(faulty(service, action="kill", iteration=34))
    service.wait(job_id, "succeeded")

    def iterations(**filters):
        events = service.events(job_id, name="loss", operation="training", rank=1, **filters)
        return [(event["attempt"], event["at"]["iteration"]) for event in events]

    assert iterations(attempt=0) == [(0, iteration) for iteration in range(35)]
    assert iterations()[28:32] == [(0, 28), (0, 29), (1, 30), (1, 31)]
    epochs = len(unbroken["history"]) // BATCHES
    assert diary(service, job_id).split() == [str(epoch) for epoch in range(epochs)]


def test_the_watchdog_ends_a_gang_that_hangs(service, unbroken):
    config = faulty(service, action="hang", iteration=34) | {"stall_timeout_seconds": 3}
    job_id = service.submit(config)
    assert_same_run(service, job_id, Poller(service, job_id), unbroken, restarts=1)
    (failure,) = [entry for entry in timeline(service, job_id) if entry["kind"] == "failure"]
    waiting, hung = failure["traceback"].split("Rank 1:")
    assert (failure["rank"], "in hang" in hung, "loop.py" in waiting) == (1, True, True)


def test_pause_frees_the_devices_and_resume_loses_nothing(service, unbroken):
    job_id = service.submit(dawdling(service))
    poller = Poller(service, job_id)
    wait_for_iteration(service, job_id, 23)
    service.call("POST", f"/v1/jobs/{job_id}/pause")
    paused = service.wait(job_id, "paused")
    wait_until(lambda: not service.devices(job_id))
    newest = service.get(f"/v1/jobs/{job_id}/checkpoints")["checkpoints"][-1]
    assert newest["iteration"] == paused["at"]["iteration"]

    service.call("POST", f"/v1/jobs/{job_id}/resume")
    assert_same_run(service, job_id, poller, unbroken, restarts=0)
    assert poller.rewinds == 0


def test_a_preempted_job_loses_nothing(service, unbroken):
    job_id = service.submit(dawdling(service))
    poller = Poller(service, job_id)
    wait_for_iteration(service, job_id, 23)
    urgent = service.run(stateful_config(service, priority=5, devices={"count": 1}, epochs=1))

    assert_same_run(service, job_id, poller, unbroken, restarts=0)
    assert poller.rewinds == 0
    assert any(f"preempted by job {urgent['id']}" in e["reason"] for e in timeline(service, job_id))


def test_a_truncated_checkpoint_falls_back_to_the_one_before(service, unbroken):
    job_id = service.submit(dawdling(service))
    poller = Poller(service, job_id)
    wait_for_iteration(service, job_id, 23)
    service.call("POST", f"/v1/jobs/{job_id}/pause")
    service.wait(job_id, "paused")
    kept = service.get(f"/v1/jobs/{job_id}/checkpoints")["checkpoints"]
    newest = max((service.home / "storage/jobs" / job_id / "checkpoints").iterdir())
    damaged = newest / "state.safetensors"
    damaged.chmod(0o600)
    damaged.write_bytes(damaged.read_bytes()[:100])

    service.call("POST", f"/v1/jobs/{job_id}/resume")
    assert_same_run(service, job_id, poller, unbroken, restarts=0)
    entries = {entry["kind"]: entry for entry in timeline(service, job_id)}
    assert "is damaged: state.safetensors has 100 of" in entries["failure"]["reason"]
    assert entries["restore"]["at"]["iteration"] == kept[-2]["iteration"]


def test_a_lost_artifact_does_not_keep_a_job_from_resuming(service, unbroken):
    config = dawdling(service)
    config["listeners"][-1] = listener("Diary", preface="written once")
    job_id = service.submit(config)
    wait_for_iteration(service, job_id, 23)
    service.call("POST", f"/v1/jobs/{job_id}/pause")
    service.wait(job_id, "paused")
    for artifact in (service.home / "storage/jobs" / job_id / "artifacts").iterdir():
        artifact.unlink()
    service.call("POST", f"/v1/jobs/{job_id}/resume")
    assert result(service, job_id) == unbroken
    reasons = [entry["reason"] for entry in timeline(service, job_id)]
    assert "going on without an artifact: epochs.txt is missing from the storage" in reasons
    listed = service.get(f"/v1/jobs/{job_id}/artifacts")["artifacts"]
    assert [artifact["name"] for artifact in listed] == ["epochs.txt"]


def test_storage_that_is_not_there_costs_no_history(service, unbroken):
    job_id = service.submit(dawdling(service))
    poller = Poller(service, job_id)
    wait_for_iteration(service, job_id, 23)
    service.call("POST", f"/v1/jobs/{job_id}/pause")
    service.wait(job_id, "paused")
    folder = service.home / "storage/jobs" / job_id / "checkpoints"
    away = folder.rename(folder.with_name("away"))
    service.call("POST", f"/v1/jobs/{job_id}/resume")
    assert "mount or restore the storage" in service.wait(job_id, "failed")["reason"]

    away.rename(folder)
    service.call("POST", f"/v1/jobs/{job_id}/resume")
    assert_same_run(service, job_id, poller, unbroken, attempt=2, restarts=0)
    assert poller.rewinds == 0


def test_a_failed_job_resumes_as_the_same_run(service, unbroken):
    job_id = service.submit(faulty(service, action="kill", iteration=34) | {"max_restarts": 0})
    poller = Poller(service, job_id)
    error = service.wait(job_id, "failed")["error"]
    assert (error["rank"], "SIGKILL" in error["message"]) == (1, True)
    service.call("POST", f"/v1/jobs/{job_id}/resume")
    assert_same_run(service, job_id, poller, unbroken, restarts=0)


def test_restarts_run_out(service):
    config = faulty(service, action="kill", iteration=3, attempts=9) | {"max_restarts": 2}
    job = service.wait(service.submit(config), "failed")
    assert (job["attempt"], job["restarts"]) == (2, 2)
    assert "after 2 restarts" in job["reason"]


def test_a_live_change_of_rate_is_taken_at_one_iteration_and_replayed(service, tmp_path):
    gate = tmp_path / "gate"
    config = stateful_config(
        service,
        optimizer={"type": "adam", "learning_rate": 0.01},
        checkpoints={"every_iterations": 1000},
        listeners=[
            listener("Fault", action="dawdle", iteration=5, gate=str(gate)),
            listener("Fault", action="kill", iteration=150),
        ],
        epochs=15,
    )
    del config["data"]["validation"], config["evaluators"]
    job_id = service.submit(config)
    wait_for_iteration(service, job_id, 5)
    service.call("PATCH", f"/v1/jobs/{job_id}", json={"learning_rate_scale": 0.5})
    (change,) = wait_until(lambda: [e for e in timeline(service, job_id) if e["kind"] == "change"])
    gate.touch()

    assert service.wait(job_id, "succeeded")["attempt"] == 1
    taken = change["at"]["iteration"]
    rates = [event["value"] for event in service.events(job_id, name="learning_rate")]
    assert rates == [0.01] * taken + [0.005] * (15 * BATCHES - taken)
    lost = curve(service.events(job_id, name="loss", attempt=0))
    assert len(lost) > 200
    assert set(lost) <= set(curve(service.events(job_id, name="loss", attempt=1)))


def test_a_fork_goes_on_as_its_parent_did_and_outlives_it(service, unbroken):
    kept = {"every_iterations": 10, "keep_every": 30}
    parent = service.run(stateful_config(service, listeners=[], epochs=5, checkpoints=kept))["id"]
    expected = result(service, parent)
    blocker = service.submit(faulty(service, action="hang"))
    fork = service.submit({"init_from": {"job": parent, "checkpoint": 29}})
    service.call("DELETE", f"/v1/jobs/{parent}")
    service.call("POST", f"/v1/jobs/{blocker}/cancel")

    forked = result(service, fork)
    assert forked["latest"] == expected["latest"]
    assert forked["history"] == expected["history"][30:]


def test_the_service_may_be_stopped_killed_or_lose_its_database(tmp_path, postgres, unbroken):
    """One test, since each start of a service takes seconds."""
    gate = tmp_path / "gate"
    with Service(tmp_path / "home", database_url=postgres.create_database()) as service:
        job_id = service.submit(dawdling(service, attempts=3, gate=str(gate)) | {"max_restarts": 0})
        poller = Poller(service, job_id)
        wait_for_iteration(service, job_id, 23)
        service.stop(signal.SIGTERM)
        assert service.process.returncode == 0

        service.start()
        assert poller.rewinds == 0
        wait_for_iteration(service, job_id, 31)
        service.stop(signal.SIGKILL)

        service.settings["stop_timeout_seconds"] = 1
        service.start()
        wait_until(lambda: service.job(job_id)["attempt"] == 2)
        wait_for_iteration(service, job_id, 31)
        stopped_at, started_at = train_without_database(service, job_id, postgres, gate)
        assert_same_run(service, job_id, poller, unbroken, attempt=2, restarts=0)
        times = service.get(f"/v1/jobs/{job_id}/history")["time"]
        assert len([t for t in map(seconds, times) if stopped_at < t < started_at]) > 10

        deaf, plain = run_scripts_that_take_no_checkpoint(service, tmp_path / "code")
    assert service.process.returncode == 1
    assert f"since their last checkpoint: {deaf}, {plain}" in service.log.read_text()


def train_without_database(service, job_id, postgres, gate):
    """Until the scheduler has noticed, and the job has ended two more epochs. Gives the times."""
    [epochs] = service.home.glob(f"node/attempts/{job_id}-2-*/artifacts/epochs.txt")
    postgres.stop()
    try:
        stopped_at, before = time.time(), len(epochs.read_text().split())
        assert service.http.get(f"/v1/jobs/{job_id}").status_code == 503
        assert service.http.get("/readyz").status_code == 503
        wait_until(lambda: "no job starts until that changes" in service.log.read_text())
        gate.touch()
        wait_until(lambda: len(epochs.read_text().split()) >= before + 2)
        started_at = time.time()
    finally:
        postgres.start()
    wait_until(lambda: service.http.get(f"/v1/jobs/{job_id}").is_success)
    return stopped_at, started_at


def run_scripts_that_take_no_checkpoint(service, folder):
    """One has called `checkpoint_due()` and hangs, and the other never calls it."""
    sleep = "import time, trainshed; time.sleep(600)"
    code = write(folder, deaf=sleep.replace("; ", "; trainshed.checkpoint_due(); "), plain=sleep)
    with client_of(service) as client:
        deaf, plain = (
            client.submit({"code": str(code), "script": {"path": path}}).id
            for path in ("deaf.py", "plain.py")
        )
    wait_until(lambda: service.job(deaf)["pausable"])
    service.wait(plain, "running")
    return deaf, plain


def seconds(text):
    return datetime.fromisoformat(text).timestamp()
