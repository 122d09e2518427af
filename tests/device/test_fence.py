"""The fence on older kernels, and what the actor does with paths that a job gives it."""

import json
import os
import subprocess
import sys

import pytest
from msgspec import msgpack

from tests.support import fence_code
from trainshed.device.fence import plan_fence, process_options
from trainshed.device.job_files import check_part
from trainshed.device.node import tidy
from trainshed.device.workspace import Workspace
from trainshed_core import landlock
from trainshed_core.at import At
from trainshed_core.errors import JobError
from trainshed_core.launch import FencePolicy, Launch
from trainshed_core.protocol import ArtifactSnapshot, AttemptSpec, CheckpointPart, FileInfo

HASH = "0" * 64


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "node", "j1", 0)


@pytest.fixture
def secret(tmp_path):
    (file := tmp_path / "home/token").parent.mkdir()
    file.write_text("sesame")
    return file


@pytest.fixture
def plan(tmp_path, workspace, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    folders = [workspace.root / "work", workspace.root / "artifacts", tmp_path / "node/members/ann"]
    spec = AttemptSpec("j1", 0, {}, 0, 1, "cpu", *map(str, folders))

    def plan(**policy):
        return plan_fence(Launch(spec, {}, [], policy=FencePolicy(**policy)), tmp_path / "node", [])

    return plan


@pytest.mark.parametrize(
    ("version", "gap"), [(0, "no usable Landlock"), (4, "signalling"), (8, "Unix sockets")]
)
def test_an_older_kernel_runs_no_member_unless_that_is_accepted(plan, monkeypatch, version, gap):
    monkeypatch.setattr(landlock, "version", lambda: version)
    with pytest.raises(JobError, match=f"{gap}.*--allow-unfenced-members"):
        plan()
    assert gap in plan(accepts_gaps=True).gap


def test_a_ray_without_a_token_runs_no_member(plan, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_MODE")
    with pytest.raises(JobError, match="Ray asks for no token"):
        plan()


def test_a_writable_folder_opens_no_secret_and_no_program(plan, tmp_path, secret, monkeypatch):
    for name in ("programs", "results"):
        (tmp_path / name).mkdir()
    (tmp_path / "results/link").symlink_to(secret)
    monkeypatch.syspath_prepend(tmp_path / "programs")
    fence = plan(hidden=[str(secret.parent)], writable=[str(tmp_path)])
    wanted = [f"create:{tmp_path}/results", f"list:{tmp_path}/programs", "write:/dev/null"]
    closed = [f"read:{secret}", f"read:{tmp_path}/results/link", f"create:{tmp_path}/programs"]
    closed += ["write:/proc/sys/kernel/hostname", "list:/dev/pts"]
    probe = [sys.executable, fence_code.__file__, *wanted, *closed]
    with process_options(probe, {}, [], fence) as (command, options):
        printed = subprocess.check_output(command, text=True, **options)
    assert json.loads(printed.removeprefix("reached")) == wanted


@pytest.mark.parametrize(
    "path", ["work/file", "work/folder/token", "work/pipe", "../../../home/token"]
)
def test_the_actor_stores_and_removes_nothing_through_a_link(workspace, secret, path):
    (workspace.root / "work/file").symlink_to(secret)
    (workspace.root / "work/folder").symlink_to(secret.parent)
    os.mkfifo(workspace.root / "work/pipe")
    with pytest.raises((OSError, JobError)):
        workspace.secure({str(workspace.root / path): "stored"})
    workspace.discard([path])
    assert secret.read_text() == "sesame"


def test_a_secured_file_is_the_same_file(workspace):
    (file := workspace.root / "work/model").write_text("weights")
    [secured] = workspace.secure({str(file): "stored"})
    assert file.samefile(secured)


def test_the_last_snapshot_writes_nowhere_that_the_job_chose(workspace, secret):
    (workspace.root / "work/.artifact-copies").symlink_to(secret.parent)
    (workspace.root / "artifacts/file").write_text("made")
    (workspace.root / "artifacts/link").symlink_to(secret)
    assert [file.name for file in workspace.snapshot(set()).files] == ["file"]
    assert list(secret.parent.iterdir()) == [secret]


def test_a_forged_index_names_no_artifact_outside(workspace):
    (file := workspace.root / "artifacts/file").write_text("made")
    stamp = file.stat().st_ino, 4, file.stat().st_mtime_ns
    index = {"file": (stamp, FileInfo("../../../.bashrc", 4, HASH))}
    (workspace.root / "work/.artifact-index").write_bytes(msgpack.encode(index))
    with pytest.raises(JobError, match="false name"):
        workspace.snapshot({HASH})


@pytest.mark.parametrize(
    ("folder", "file", "copies"),
    [
        ("/home", FileInfo("token", 1, HASH), {}),
        ("/work/../home", FileInfo("token", 1, HASH), {}),
        ("/work/part", FileInfo("../token", 1, HASH), {}),
        ("/work/part", FileInfo("token", 1, "../../token"), {}),
        ("/work/part", FileInfo("token", 1, HASH), {HASH: "/home/token"}),
        ("/work/part", FileInfo("token", 1, HASH), {"../../uploads/x": "/work/copy"}),
    ],
)
def test_a_checkpoint_names_nothing_outside_its_attempt(folder, file, copies):
    artifacts = ArtifactSnapshot([file], copies)
    with pytest.raises(JobError):
        check_part(CheckpointPart(0, At(0, 0), 0, folder, [], False, {}, artifacts), "/work")


def test_members_caches_are_bounded_and_their_links_lead_nowhere(tmp_path, secret, monkeypatch):
    monkeypatch.setenv("TRAINSHED_CACHE_BYTES", "1")
    (cache := tmp_path / "node/members/ann").mkdir(parents=True)
    (cache / "large").write_text("rows" * 100)
    (cache / "loop").symlink_to("loop")
    (cache / "home").symlink_to(secret.parent)
    tidy(tmp_path / "node")
    assert (list(cache.iterdir()), secret.exists()) == ([], True)
