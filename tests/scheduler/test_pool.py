"""Which devices are leased from Ray, on which nodes, and what follows when one does not start."""

import asyncio

import pytest
import ray

from tests.support.api import until
from trainshed_core.protocol import Finished
from trainshed_service.errors import RayDamaged
from trainshed_service.scheduler import pool, watchdog
from trainshed_service.scheduler.shared_cluster import SharedCluster


def finish(rig, job_id, attempt=0):
    ranks = rig.ranks(job_id, attempt)
    for rank in ranks:
        rank.send(Finished("done"))
    rig.wait(job_id, "succeeded")
    return ranks


def test_warm_devices_serve_one_job_after_another(start_scheduler):
    rig = start_scheduler()
    assert (
        set(finish(rig, rig.submit(2))) == set(finish(rig, rig.submit(2))) == set(rig.ray.devices)
    )
    assert len(rig.ray.groups) == 2


def test_idle_devices_make_room_for_another_shape_and_come_back(start_scheduler):
    rig = start_scheduler(idle_seconds=0)
    job_id = rig.submit(devices={"cpus_per_device": 2})
    (wide,) = rig.ranks(job_id)
    assert rig.ray.groups == [wide.group]
    finish(rig, job_id)
    until(lambda: [(d.cpus, d.state) for d in rig.cluster.devices] == [(1, "idle")] * 2)


def test_a_shared_cluster_leases_a_gang_whole_and_gives_it_back(start_scheduler):
    rig = start_scheduler(nodes={"a": 1, "b": 1}, idle_seconds=0)
    job_id = rig.submit(2)
    rig.ranks(job_id)
    assert [set(group.nodes) for group in rig.ray.groups] == [set(rig.ray.nodes)]
    finish(rig, job_id)
    until(lambda: not rig.ray.groups)


def test_devices_that_ray_does_not_grant_cost_no_restart(start_scheduler, monkeypatch, fake_ray):
    monkeypatch.setattr(SharedCluster, "grant_seconds", 0.05)
    fake_ray.grants = False
    rig = start_scheduler(nodes={"a": 1})
    job_id = rig.submit(max_restarts=0)
    rig.wait(job_id, "queued", "Ray did not grant")
    fake_ray.grants = True
    rig.wait(job_id, "running")


def test_a_hung_job_leaves_a_node_that_has_given_notice(start_scheduler, monkeypatch):
    monkeypatch.setattr(watchdog, "SUSPEND_SECONDS", 0.1)
    rig = start_scheduler(nodes={"a": 1, "b": 1})
    job_id = rig.submit(max_restarts=0)
    (hung,) = rig.ranks(job_id)
    hung.obeys = False
    rig.ray.draining.append(hung.node)
    assert rig.ranks(job_id, attempt=1)[0].node != hung.node


def test_a_job_leaves_a_node_that_has_given_notice(start_scheduler):
    rig = start_scheduler(nodes={"a": 1, "b": 1})
    job_id = rig.submit(max_restarts=0)
    (before,) = rig.ranks(job_id)
    rig.ray.draining.append(before.node)

    (after,) = rig.ranks(job_id, attempt=1)
    assert after.node != before.node
    assert rig.ray.groups == [after.group]
    assert rig.failures(job_id) == []
    until(lambda: any("is shutting down" in (node.problem or "") for node in rig.cluster.nodes))


@pytest.mark.parametrize("nodes", [None, {"laptop": 1}], ids=["embedded", "shared"])
def test_devices_that_fail_to_start_fail_no_job(start_scheduler, fake_ray, nodes):
    async def broken():
        raise ray.exceptions.RayError("torch did not load")

    fake_ray.warm_up = broken
    rig = start_scheduler(cpus=1, nodes=nodes)
    job_id = rig.submit(max_restarts=0)
    rig.wait(job_id, "queued", "torch did not load")
    del fake_ray.warm_up
    assert rig.wait(job_id, "running").restarts == 0


def test_our_own_ray_is_replaced_when_a_device_never_starts(start_scheduler, fake_ray, monkeypatch):
    monkeypatch.setattr(pool, "WARM_UP_SECONDS", 0.05)
    fake_ray.warm_up = asyncio.Future
    with pytest.raises(RayDamaged, match="starts no more devices"):
        start_scheduler().ended.result(30)


@pytest.mark.parametrize("lost", ["token_file", "socket_file"])
def test_jobs_checkpoint_before_a_ray_without_its_files_is_replaced(start_scheduler, lost):
    rig = start_scheduler(cpus=3)
    running = rig.submit()
    rig.ranks(running)
    until(lambda: rig.cluster.ready)
    getattr(rig.ray, lost).unlink()
    rig.ray.warm_up = asyncio.Future
    waiting = rig.submit(devices={"cpus_per_device": 2})

    with pytest.raises(RayDamaged, match="was removed"):
        rig.ended.result(30)
    for job_id in (running, waiting):
        assert rig.wait(job_id, "queued", "was removed").restarts == 0
    until(lambda: "Ray is starting again" in (rig.cluster.reason or ""))


def test_gpus_that_torch_cannot_use_are_not_offered(start_scheduler, fake_ray):
    fake_ray.answers["probe_gpus"] = why = "torch was built without CUDA"
    rig = start_scheduler(gpus=1)
    assert rig.ranks(rig.submit())[0].spec.device == "cpu"
    assert why in rig.wait(rig.submit(devices={"kind": "cuda"}), "failed").reason
    assert [(node.gpus, node.gpu_problem) for node in rig.cluster.nodes] == [(0, why)]
