"""A cluster of four hosts with no shared disk, started with Compose's commands."""

from collections import Counter

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab, chromium
from tests.support.cluster import start_cluster
from tests.support.runs import BATCHES, listener, stateful_config, wait_for_iteration
from tests.support.scripts import LOSS, PLAIN_DDP, losses, torchrun_losses, write
from tests.support.service import wait_until

EPOCHS = 6


@pytest.fixture(scope="module")
def running_cluster(postgres, tmp_path_factory):
    variables = {"TRAINSHED_DATABASE_URL": postgres.create_database()}
    with start_cluster(tmp_path_factory.mktemp("hosts"), service=variables) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    running_cluster.wait_whole()
    return running_cluster


def config(service, *listeners, **changes):
    plain = {"model": {"type": "mlp", "hidden": [64]}, "epochs": EPOCHS}
    return stateful_config(service, **plain, listeners=list(listeners), **changes)


@pytest.fixture(scope="module")
def one_device_curve(running_cluster):
    running_cluster.wait_whole()
    service = running_cluster.service
    job = service.run(config(service, devices={"count": 1}))
    return service.get(f"/v1/jobs/{job['id']}/history")["mean"]


def assert_whole(service, job_id, one_device_curve):
    """Every row of every iteration counts once, whichever attempts and ranks had it."""
    service.wait(job_id, "succeeded")
    history = service.get(f"/v1/jobs/{job_id}/history")
    np.testing.assert_allclose(history["mean"], one_device_curve, atol=1e-5, rtol=0)
    rows = Counter()
    for event in service.events(job_id, name="loss", operation="training"):
        rows[event["at"]["iteration"]] += event["weight"]
    assert list(rows.values()) == ([16] * (BATCHES - 1) + [8]) * EPOCHS


def waiting_job(cluster, gate, **devices):
    """A job on both workers that gets nowhere near its end until the gate's file exists."""
    hold = listener("Hold", iteration=25, gate=str(gate))
    job_id = cluster.service.submit(config(cluster.service, hold, devices={"count": 2, **devices}))
    wait_for_iteration(cluster.service, job_id, 25)
    return job_id


def test_a_job_across_two_hosts_matches_one_device(cluster, one_device_curve):
    service = cluster.service
    job_id = service.submit(config(service, listener("Ballast")))
    assert_whole(service, job_id, one_device_curve)
    reasons = [entry["reason"] for entry in service.get(f"/v1/jobs/{job_id}/timeline")["timeline"]]
    assert "running on 2 cpu devices across 2 nodes" in reasons
    ballast = service.http.get(f"/v1/jobs/{job_id}/artifacts/ballast.bin").content
    assert ballast == bytes(range(256)) * 70_000


def test_a_job_too_large_for_today_waits_and_blocks_nobody(cluster):
    service = cluster.service
    large = service.submit(config(service, devices={"count": 3}, priority=9))
    service.run(config(service))
    job = service.job(large)
    assert job["state"] == "queued"
    assert "needs 3 cpu devices and the cluster has 2" in job["reason"]
    service.call("POST", f"/v1/jobs/{large}/cancel")


def test_a_job_shrinks_when_a_node_dies_and_grows_when_it_returns(
    cluster, one_device_curve, tmp_path
):
    """The dashboard shows each step."""
    job_id = waiting_job(cluster, tmp_path / "gate", min_count=1)
    with chromium() as browser:
        nodes, job = (Tab(browser.new_page(), cluster.service.url) for _ in range(2))
        nodes.open("/cluster", token=cluster.service.token)
        job.open(f"/jobs/{job_id}", token=cluster.service.token)
        expect(nodes.stat("devices")).to_have_text("2 of 2 busy")
        expect(job.stat("devices")).to_have_text("2")

        worker = cluster.worker_of(job_id, rank=1)
        worker.kill()
        cluster.wait_for_devices(job_id, 1)
        expect(nodes.page.get_by_text(worker.address, exact=True)).to_have_count(0)
        expect(job.stat("devices")).to_have_text("1")
        cluster.start_worker(worker.name)
        expect(job.chart("loss").locator(".legend")).to_contain_text("restart")
        cluster.wait_for_devices(job_id, 2)
        (tmp_path / "gate").touch()
        assert_whole(cluster.service, job_id, one_device_curve)
        assert cluster.service.job(job_id)["restarts"] == 1
        expect(job.page.locator(".heading .badge")).to_have_text("succeeded")
        job.until(lambda: job.lines("loss")[0]["x"] == list(range(EPOCHS * BATCHES)))
        assert nodes.errors == job.errors == []


def test_a_node_whose_ray_must_start_again_lets_its_job_checkpoint(
    cluster, one_device_curve, tmp_path
):
    job_id = waiting_job(cluster, tmp_path / "gate")
    cluster.remove_rays_folder(cluster.worker_of(job_id, rank=1))
    (tmp_path / "gate").touch()
    assert_whole(cluster.service, job_id, one_device_curve)
    timeline = cluster.service.get(f"/v1/jobs/{job_id}/timeline")["timeline"]
    assert "machine is shutting down" in [entry["reason"] for entry in timeline]
    assert "failure" not in [entry["kind"] for entry in timeline]


def test_the_late_events_of_a_node_that_was_cut_off_never_show(cluster, one_device_curve, tmp_path):
    service = cluster.service
    job_id = waiting_job(cluster, tmp_path / "gate", min_count=1)
    worker = cluster.worker_of(job_id, rank=0)
    worker.unplug()
    cluster.wait_for_devices(job_id, 1)
    before = service.events(job_id, attempt=0)
    worker.plug_in()
    cluster.wait_for_devices(job_id, 2)
    (tmp_path / "gate").touch()
    assert_whole(service, job_id, one_device_curve)
    assert service.events(job_id, attempt=0) == before


def test_a_job_outlives_a_restart_of_the_ray_head(cluster, one_device_curve, tmp_path):
    job_id = waiting_job(cluster, tmp_path / "gate")
    cluster.network.hosts["ray-head"].kill()
    cluster.start_head()
    wait_until(lambda: cluster.service.job(job_id)["attempt"] > 0, 180, cluster.logs)
    (tmp_path / "gate").touch()
    assert_whole(cluster.service, job_id, one_device_curve)


def test_a_script_across_two_hosts_gives_the_losses_of_torchrun(cluster, tmp_path):
    places = """
    import os, trainshed
    assert (os.environ["LOCAL_RANK"], os.environ["GROUP_RANK"]) == ("0", str(rank))
    with trainshed.checkpoint(19) as folder:
        (folder / f"rank-{rank}").touch()
    """
    source = PLAIN_DDP.replace("\n    dist.barrier()", f"{places}dist.barrier()")
    code = write(tmp_path, plain=PLAIN_DDP, train=source)
    service, script = cluster.service, {"path": "train.py", "metrics": {"loss": LOSS}}
    job = {"code": service.upload(code / "train.py"), "script": script, "devices": {"count": 2}}
    job_id = service.run(job)["id"]
    assert losses(service, job_id) == torchrun_losses(code / "plain.py")
    files = service.get(f"/v1/jobs/{job_id}/checkpoints/latest/files")["files"]
    assert [file["name"] for file in files] == ["rank-0", "rank-1"]
