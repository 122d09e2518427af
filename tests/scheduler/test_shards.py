"""Checkpoints share their shards in the storage, and interim ones leave nothing behind."""

import hashlib

import pytest
from msgspec import structs

from tests.support.nodes import Gang
from trainshed_core.errors import JobError
from trainshed_core.protocol import FileInfo
from trainshed_service import layout

pytestmark = pytest.mark.anyio


async def send(gang, iteration, *ranks_shards, sha256=None, **changes):
    """A checkpoint with these shards of each rank, by name. Gives the texts that were moved."""
    moved = []
    for rank, (node, shards) in enumerate(zip(gang.nodes, ranks_shards, strict=True)):
        part = node.part(iteration, iteration, False, rank == 0)
        for name, text in shards.items():
            file = node.workspace.root / part.folder / "shards" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            digest = sha256 or hashlib.sha256(text.encode()).hexdigest()
            part.files.append(FileInfo(f"shards/{name}", len(text), digest))

        async def store(moves, node=node):
            moved.extend(path.rpartition("/")[2] for path in moves if "/shards/" in path)
            return await type(node.real).store(node.real, moves)

        node.real.store = store
        gang.collector.add(rank, structs.replace(part, **changes))
    await gang.settle()
    return moved


def stored(api, job_id):
    return sorted(f.read_text() for f in api.storage.local_path(layout.shards(job_id)).glob("*"))


async def test_a_shard_is_moved_once_and_goes_with_the_last_checkpoint_that_has_it(api):
    gang = await Gang(api, api.submit()).start()
    assert await send(gang, 0, {"a": "base", "b": "v0", "c": "base"}) == ["a", "b"]
    assert await send(gang, 1, {"a": "base", "b": "v1"}) == ["b"]
    assert await send(gang, 2, {"a": "other base", "b": "v2"}) == ["a", "b"]
    assert stored(api, gang.id) == ["base", "other base", "v1", "v2"]
    await gang.finish()
    gang.requeue()

    api.storage.local_path(f"{layout.shards(gang.id)}/{'0' * 64}").write_text("cut off")
    again = await Gang(api, gang.id).start()
    assert await send(again, 3, {"a": "other base", "b": "v3"}) == ["b"]
    assert stored(api, gang.id) == ["other base", "v2", "v3"]
    api.storage.remove(layout.shards(gang.id))
    assert await send(again, 4, {"a": "other base"}) == ["a"]


async def test_a_fork_has_its_own_shards_and_deleting_frees_exactly_its_job(api):
    parent = await Gang(api, api.submit()).start()
    before = api.stored_files()
    await send(parent, 0, {"model.a": "base", "state.a": "moments"})
    api.store.jobs.cancel(parent.id)
    config = {
        "init_from": {"job": parent.id, "weights_only": True},
        "checkpoints": {"keep_last": 1},
    }
    fork_id = api.http.post("/v1/jobs", json=config).json()["id"]
    assert api.http.delete(f"/v1/jobs/{parent.id}").status_code == 204

    fork = await Gang(api, fork_id).start()
    assert (fork.nodes[0].workspace.root / "init/shards/model.a").read_text() == "base"
    assert await send(fork, 0, {"model.a": "base", "model.b": "head"}) == ["model.b"]
    await send(fork, 1, {"model.a": "thawed"})
    assert stored(api, fork_id) == ["base", "thawed"]
    api.store.jobs.cancel(fork_id)
    api.http.delete(f"/v1/jobs/{fork_id}")
    assert api.stored_files() == before


@pytest.mark.parametrize(("count", "given"), [(2, ["0", "1"]), (3, ["01"] * 3)])
async def test_a_node_gets_only_its_ranks_rows_while_the_device_count_stays(api, count, given):
    first = await Gang(api, api.submit(), count=2).start()
    await send(first, 0, {"rank-0/model": "0"}, {"rank-1/model": "1"})
    await first.finish()
    first.requeue()
    gang = await Gang(api, first.id, count=count).start()
    files = (sorted(node.workspace.root.glob("resume/shards/*/model")) for node in gang.nodes)
    assert ["".join(file.read_text() for file in own) for own in files] == given


async def test_a_hash_never_becomes_another_path(api):
    gang = await Gang(api, api.submit()).start()
    await send(gang, 0, {"a": "text"}, sha256="../../../probes/x")
    with pytest.raises(JobError, match="SHA-256"):
        await gang.finish()


async def test_an_interim_checkpoint_lasts_until_the_next_and_is_not_on_the_timeline(api):
    gang, kept = await Gang(api, api.submit()).start(), []
    for iteration, interim in enumerate([False, True, False, True, True, False]):
        await send(gang, iteration, {"a": f"v{iteration}"}, interim=interim)
        kept.append(gang.kept())
    assert kept == [[0], [0, 1], [0, 2], [0, 2, 3], [0, 2, 4], [2, 5]]
    assert stored(api, gang.id) == ["v2", "v5"]
    assert gang.timeline().count("checkpoint") == 3
