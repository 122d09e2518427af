"""What an attempt is given, and what the service believes about files that seem to be damaged."""

import shutil

import pytest

from tests.support.api import CONFIG
from tests.support.nodes import Gang
from trainshed.device.workspace import Workspace
from trainshed_core.errors import JobError
from trainshed_core.protocol import MODEL_FILE
from trainshed_service.scheduler.inputs import NodeFault

pytestmark = pytest.mark.anyio


@pytest.fixture
async def gang(api):
    """The second attempt of a job that has an upload, and checkpoints 9, 19 and 29."""
    ref = api.http.post("/v1/uploads?filename=a.npz", content=b"rows").json()["ref"]
    job_id = api.submit(data=CONFIG["data"] | {"train": ref}, checkpoints={"keep_last": 3})
    first = await Gang(api, job_id).start()
    for iteration in (9, 19, 29):
        (first.nodes[0].artifacts / "last").write_text(f"up to {iteration}")
        first.checkpoint(iteration)
    await first.finish()
    first.requeue()
    return await Gang(api, job_id, count=2).enter()


def stored_model(gang, index):
    checkpoint = gang.api.store.checkpoints.of(gang.id)[index]
    file = gang.api.storage.local_path(f"{checkpoint.folder}/{MODEL_FILE}")
    file.chmod(0o600)
    return file


def assert_resumes_from(gang, iteration):
    for node in gang.nodes:
        root = node.workspace.root
        assert (root / "resume" / MODEL_FILE).read_text() == f"weights of {iteration}"
        assert (root / "artifacts/last").read_text() == f"up to {iteration}"
        assert [file.read_text() for file in root.glob("uploads/*/a.npz")] == ["rows"]
    assert gang.shown() == {"last": f"up to {iteration}"}


async def test_a_node_that_has_lost_its_mount_is_sent_the_files(gang):
    gang.nodes[1].unmount()
    await gang.start()
    assert_resumes_from(gang, 29)
    assert gang.kept() == [9, 19, 29]


async def test_a_node_with_a_stale_view_of_the_storage_is_sent_the_files(gang):
    node = gang.nodes[0]
    node.unmount()
    shutil.copytree(gang.api.storage.local_path("probes"), node.mount_point / "probes")
    await gang.start()
    assert_resumes_from(gang, 29)
    assert gang.kept() == [9, 19, 29]


async def test_a_node_that_spoils_what_it_is_sent_costs_no_checkpoint(gang, monkeypatch):
    receive = Workspace.receive
    monkeypatch.setattr(Workspace, "receive", lambda w, f, chunk: receive(w, f, chunk.upper()))
    gang.nodes[1].unmount()
    with pytest.raises(NodeFault, match="is whole in the storage"):
        await gang.start()
    assert gang.kept() == [9, 19, 29]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (None, "is missing"),
        (b"weights", "has 7 of its 13 bytes"),
        (b"weights of 92", "has changed"),
    ],
)
async def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_its_artifacts(
    gang, content, why
):
    file = stored_model(gang, -1)
    file.unlink()
    if content:
        file.write_bytes(content)
    await gang.start()
    assert_resumes_from(gang, 19)
    assert gang.kept() == [9, 19]
    assert gang.stored_artifacts() == ["up to 19", "up to 9"]
    assert any(f"iteration 29 is damaged: {MODEL_FILE} {why}" in line for line in gang.timeline())


async def test_no_checkpoint_is_dropped_unless_an_earlier_one_is_whole(gang):
    for index in range(3):
        stored_model(gang, index).write_bytes(b"")
    with pytest.raises(JobError, match=r"none of the job's checkpoints is whole.*submit"):
        await gang.start()
    assert gang.kept() == [9, 19, 29]
    assert gang.shown() == {"last": "up to 29"}


async def test_what_a_cut_off_attempt_was_storing_is_removed(gang):
    before = gang.api.stored_files()
    for path in ("checkpoints/000000000039-0-3/model.safetensors", f"artifacts/{'0' * 64}"):
        file = gang.api.storage.local_path(f"jobs/{gang.id}/{path}")
        file.parent.mkdir(exist_ok=True)
        file.touch()
    await gang.start()
    assert gang.api.stored_files() == before


async def test_a_job_that_starts_over_gets_no_artifacts_back(api):
    first = await Gang(api, api.submit()).start()
    (first.nodes[0].artifacts / "log").write_text("line")
    await first.finish()
    await first.collector.store_artifacts()
    assert first.shown() == {"log": "line"}
    first.requeue()
    second = await Gang(api, first.id).start()
    assert not list(second.nodes[0].artifacts.iterdir())
    assert (second.shown(), second.stored_artifacts()) == ({}, [])
