import hashlib
import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.users import add_user
from trainshed_client import Client, TrainshedError
from trainshed_core.protocol import PackageVersions, PathInput, PathsRead
from trainshed_service.sweeps.reconciler import Reconciler

DATA = "data: {type: npz, train: rows.npz, validation_fraction: 0.1}\nepochs: 1\n"
FILES = {
    "rows.npz": "rows",
    "words.txt": "words",
    "src/net.py": "",
    "src/deep/train.py": "",
    "pack/__init__.py": "",
    "config.yaml": f"code: src\nmodel: {{type: mlp}}\n{DATA}",
    "step.yaml": (
        "code: pack\nmodel: {type: python, factory: 'pack:Net'}\niterations: 2\nname: '1e3'\n"
        "step: {type: python, factory: 'pack:Step', "
        "args: {file: ./words.txt, rate: '1e-3', on: 'no'}}"
    ),
    "script.yaml": (
        "code: src\n"
        "script: {path: deep/train.py, args: [--words, ./words.txt, ./src/net.py, '010']}"
    ),
    "sweep.yaml": (
        f"code: src/net.py\nmodel: {{type: mlp}}\n{DATA}"
        "sweep: {metric: loss, sampler: grid, parameters: {seed: {values: [7]}}}"
    ),
}


def git(*arguments):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", "-C", "project", *author, *arguments], text=True).strip()


@pytest.fixture(autouse=True)
def commit(home):
    for name, text in FILES.items():
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text(text)
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    return git("rev-parse", "HEAD")


def submit(api, client, kind):
    if kind != "sweep":
        return client.submit(f"project/{kind}.yaml")
    sweep = client.sweeps.submit("project/sweep.yaml")
    Reconciler(api.backend).reconcile([sweep.id])
    return client.job(client.sweeps.trials(sweep)[0].job)


@pytest.mark.parametrize("kind", ["config", "step", "script", "sweep"])
def test_downloaded_inputs_make_the_same_job(api, client, trainshed, commit, kind):
    job = submit(api, client, kind)
    assert client.provenance(job).git.commit == commit
    _, out, err = trainshed("download", job.id, "--inputs", "-o", "out")
    assert "trainshed run out/config.yaml" in err
    assert re.search(r"inputs/code/\S+ \(0 B\)", out), "a folder's size is that of its files"
    written = Path("out/config.yaml").read_text()
    assert ("null" in written, "batch_size: 32" in written) == (False, kind != "script")
    again = client.submit("out/config.yaml")
    assert again.config == job.config
    assert client.provenance(again).inputs == client.provenance(job).inputs
    assert client.provenance(again).git is None
    assert "is there already" in trainshed("download", job.id, "--inputs", "-o", "out").err


@pytest.mark.parametrize(
    ("changed", "dirty"), [("src/net.py", True), ("src/new.py", True), ("src/result.csv", False)]
)
def test_a_tree_is_dirty_where_its_code_differs(client, changed, dirty):
    Path("project", changed).write_text("changed = True")
    assert client.provenance(client.submit("project/config.yaml")).git.dirty == dirty


def test_a_fork_has_the_commit_of_the_code_that_it_runs(api, client, commit):
    source = api.start(client.submit("project/config.yaml").id)
    source.checkpoint(0)
    fork = {"init_from": {"job": source.id}, "epochs": 5}
    Path("other.py").write_text("")
    assert client.provenance(client.submit(fork)).git.commit == commit
    assert client.provenance(client.submit(fork | {"code": "other.py"})).git is None


def test_show_gives_inputs_commit_and_packages(api, client, trainshed, commit):
    job = api.start(client.submit("project/config.yaml", {"data.predict": "/data/b.npz"}).id)
    versions = {"numpy": "2.0", "torch": "2.13.0"}
    used = [PackageVersions(versions), PathsRead([PathInput("data.predict", 5, "ab" * 32)])]
    api.store.provenance.record(job.id, 0, used)
    shown = trainshed("show", job.id).out
    rows = hashlib.sha256(b"rows").hexdigest()[:12]
    for part in (commit, "torch 2.13.0", rows, "rows.npz", "/data/b.npz", "ab" * 6):
        assert part in shown
    whole = json.loads(trainshed("show", job.id, "--json").out)
    assert (whole["id"], whole["provenance"]["packages"]) == (job.id, versions)


def test_a_viewer_sees_the_hashes_and_gets_no_input(api, client):
    job = client.submit("project/config.yaml")
    with Client(api.url, add_user(api, "viewer").token) as viewer:
        assert len(viewer.provenance(job).inputs) == 2
        with pytest.raises(TrainshedError, match="needs the role member"):
            viewer.download_inputs(job, "out")
    assert list(Path("out").iterdir()) == []


def test_a_job_gives_only_its_own_uploads(api, client):
    sha256 = client.upload("project/sweep.yaml").ref.removeprefix("upload:")
    assert api.http.get(f"/v1/jobs/{api.submit()}/inputs/{sha256}").status_code == 404
