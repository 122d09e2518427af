"""Which checkpoints and artifacts reach the storage, and that nothing else stays there."""

import asyncio
import threading

import pytest

from tests.support.nodes import Gang
from trainshed.device import mount
from trainshed_service.errors import Superseded
from trainshed_service.scheduler import outputs

pytestmark = pytest.mark.anyio


def stored_in_order(gang):
    entries = gang.api.http.get(f"/v1/jobs/{gang.id}/timeline").json()["timeline"]
    return [entry["at"]["iteration"] for entry in entries if entry["kind"] == "checkpoint"]


def left_on(node):
    work = node.workspace.root / "work"
    return sorted(path.name for path in [*work.glob("checkpoint-*"), *work.glob(".*-copies/*")])


async def pile_up(gang, iterations, best=()):
    """Send checkpoints while the first of them is being stored."""
    gang.nodes[0].real.may_store.clear()
    for iteration in iterations:
        (gang.nodes[0].artifacts / "last").write_text(f"up to {iteration}")
        gang.checkpoint(iteration, best=iteration in best)
        await asyncio.sleep(0)


async def test_a_node_that_has_lost_its_mount_stores_through_ray(api):
    gang = await Gang(api, api.submit()).start()
    gang.nodes[0].unmount()
    (gang.nodes[0].artifacts / "log").write_text("line")
    gang.checkpoint(9)
    await gang.finish()
    assert api.http.get(f"/v1/jobs/{gang.id}/model").text == "weights of 9"
    assert gang.shown() == {"log": "line"}
    assert not list(gang.nodes[0].mount_point.iterdir())


async def test_a_mount_that_hangs_in_the_middle_of_a_file_is_given_up(api, monkeypatch):
    monkeypatch.setattr(mount, "PROBE_SECONDS", 0.2)
    gang = await Gang(api, api.submit()).start()
    theirs, answers = await gang.nodes[0].mount.in_sight(), threading.Event()

    def hang(*_):
        theirs.read = hang
        answers.wait()

    theirs.take = hang
    gang.checkpoint(9)
    gang.checkpoint(19)
    try:
        await gang.finish()
    finally:
        answers.set()
    assert gang.kept() == [9, 19]
    assert api.http.get(f"/v1/jobs/{gang.id}/model").text == "weights of 19"


async def test_checkpoints_that_would_be_deleted_are_not_stored_and_free_the_node(api):
    gang = await Gang(api, api.submit(checkpoints={"keep_every": 5})).start()
    await pile_up(gang, range(9), best=(1, 2))
    await asyncio.gather(*gang.nodes[0].calls[-3:])
    assert [name[-1] for name in left_on(gang.nodes[0]) if "checkpoint" in name] == list("02478")
    assert gang.collector.unstored_iteration == 8

    gang.nodes[0].real.may_store.set()
    await gang.finish()
    assert stored_in_order(gang) == [0, 2, 4, 7, 8]
    assert gang.kept() == [2, 4, 7, 8]
    assert gang.stored_artifacts() == [f"up to {iteration}" for iteration in gang.kept()]
    assert left_on(gang.nodes[0]) == []


async def test_slow_storage_gets_the_best_and_the_newest_and_the_timeline_says_so(api, monkeypatch):
    monkeypatch.setattr(outputs, "SLOW_SECONDS", 0)
    gang = await Gang(api, api.submit(checkpoints={"keep_last": 100})).start()
    await pile_up(gang, range(5), best=(2,))
    gang.nodes[0].real.may_store.set()
    await gang.finish()
    assert stored_in_order(gang) == [0, 2, 4]
    assert any("skipped 2" in line for line in gang.timeline())


async def test_an_artifact_that_came_with_a_skipped_checkpoint_is_stored_with_a_later_one(api):
    gang = await Gang(api, api.submit(checkpoints={"keep_last": 1})).start()
    await pile_up(gang, [0])
    (gang.nodes[0].artifacts / "once").write_text("written once")
    await pile_up(gang, [1, 2, 3])
    gang.nodes[0].real.may_store.set()
    await gang.finish()
    assert gang.shown() == {"last": "up to 3", "once": "written once"}


async def test_removed_artifacts_go_with_the_last_checkpoint_that_had_them(api):
    gang = await Gang(api, api.submit()).start()
    folder = gang.nodes[0].artifacts
    for iteration in range(6):
        (folder / f"sample-{iteration}").write_text(f"of {iteration % 4}")
        (folder / f"sample-{iteration - 1}").unlink(missing_ok=True)
        gang.checkpoint(iteration)
        await gang.settle()
    await gang.finish()
    assert gang.shown() == {"sample-5": "of 1"}
    assert gang.stored_artifacts() == ["of 0", "of 1"]

    gang.requeue()
    again = await Gang(api, gang.id).start()
    assert [file.name for file in again.nodes[0].artifacts.iterdir()] == ["sample-5"]
    (again.nodes[0].artifacts / "sample-5").unlink()
    again.checkpoint(6)
    again.checkpoint(7)
    await again.finish()
    assert (again.shown(), again.stored_artifacts()) == ({}, [])


async def test_a_nodes_stale_copy_never_undoes_what_another_has_changed(api):
    first = await Gang(api, api.submit()).start()
    for name in ("changed", "removed", "both", "kept"):
        (first.nodes[0].artifacts / name).write_text("old")
    first.checkpoint(0)
    await first.finish()
    first.requeue()

    gang = await Gang(api, first.id, count=2).start()
    one, other = (node.artifacts for node in gang.nodes)
    (other / "changed").write_text("new")
    (one / "removed").unlink()
    (one / "both").write_text("rank 0")
    (other / "both").write_text("rank 1")
    gang.checkpoint(1)
    gang.checkpoint(2)
    await gang.finish()
    await gang.collector.store_artifacts()
    assert gang.shown() == {"both": "rank 0", "changed": "new", "kept": "old"}


async def test_a_file_that_a_killed_rank_was_writing_keeps_its_last_whole_version(api):
    gang = await Gang(api, api.submit()).start()
    node = gang.nodes[0]
    (node.artifacts / "weights").write_text("whole")
    gang.checkpoint(0)
    await gang.finish()
    for name in ("weights", "begun", "closed"):
        (node.artifacts / name).write_text("wh")
    node.real.cut = ["weights", "begun"]
    await gang.collector.store_artifacts()
    assert gang.shown() == {"weights": "whole", "closed": "wh"}


@pytest.mark.parametrize("noticed", [False, True])
async def test_a_cancelled_job_keeps_no_part_of_the_checkpoint_that_was_on_its_way(api, noticed):
    gang = await Gang(api, api.submit()).start()
    before = api.stored_files()
    await pile_up(gang, [0])
    api.store.jobs.cancel(gang.id)
    if noticed:
        gang.collecting.cancel()
    gang.nodes[0].real.may_store.set()
    with pytest.raises(asyncio.CancelledError if noticed else Superseded):
        await gang.finish()
    await asyncio.gather(*outputs._clearing, *gang.nodes[0].calls)
    assert api.stored_files() == before
