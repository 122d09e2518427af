"""Members' jobs on a real service, which has a user's home folder of its own."""

import hashlib
import json
import shutil
import site
from pathlib import Path

import pytest

from tests.support import fence_code
from tests.support.runs import stateful_config, wait_for_iteration, weights
from tests.support.service import Service, wait_until
from tests.support.wheels import build_wheel
from trainshed_client import Client

CODE = Path(fence_code.__file__)


@pytest.fixture(scope="module")
def site_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fence")
    for name in ("user/.bashrc", "user/.aws/credentials", "user/data/rows", "scratch/file"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")
    return folder


@pytest.fixture(scope="module")
def service(site_folder):
    variables = {"HOME": str(site_folder / "user"), "STORAGE_KEY": "closed", "HUB_TOKEN": "open"}
    settings = {"member_writable": site_folder / "scratch", "member_secrets": "HUB_TOKEN"}
    home = site_folder / ("the service " + "with a long name " * 4)
    with Service(home, variables, **settings) as running:
        (home / "token").write_text(running.token)
        yield running


@pytest.fixture(scope="module")
def member(service):
    token = service.call("POST", "/v1/users", json={"name": "ann"})["token"]
    with Client(service.url, token) as client:
        yield client


@pytest.fixture(scope="module")
def admin(service):
    with Client(service.url, service.token) as client:
        yield client


def printed(service, job_id, word):
    lines = [line["text"] for line in service.get(f"/v1/jobs/{job_id}/logs")["lines"]]
    return [line.removeprefix(word).strip() for line in lines if line.startswith(word)]


def reached(service, job):
    service.wait(job.id, "succeeded")
    return json.loads(printed(service, job.id, "reached")[0])


def script(tries, **changes):
    return {"code": CODE, "script": {"path": CODE.name, "args": tries}} | changes


def config(tries, **changes):
    data = {"type": "python", "factory": "fence_code:rows", "args": {"tries": tries}, "workers": 1}
    model = {"type": "python", "factory": "torch.nn:Linear"}
    model["args"] = {"in_features": 4, "out_features": 2}
    return {"code": CODE, "model": model, "data": data, "epochs": 1} | changes


def test_a_member_reaches_data_and_nothing_of_the_service(service, member, admin, site_folder):
    other = admin.submit(stateful_config(service, devices={"count": 1}, listeners=[], epochs=10**6))
    service.wait(other.id, "running")
    [others_folder] = service.home.glob(f"node/attempts/{other.id}-*")
    home, user, device = service.home, site_folder / "user", service.devices(other.id)[0]
    files = [home / "token", home / "trainshed.db", home / "ray/token", user / ".aws/credentials"]
    files += [*others_folder.glob("uploads/*/*"), next(home.glob("storage/uploads/*"))]
    pids = [service.process.pid, device["pid"], device["actor_pid"]]
    closed = [f"{action}:{file}" for file in files for action in ("read", "link")]
    closed += [f"list:{folder}" for folder in (home, others_folder, home / "node/cache")]
    closed += [f"create:{folder}" for folder in (others_folder / "work", user, user / "data")]
    closed += [f"create:{site.getsitepackages()[0]}", f"write:{user}/.bashrc"]
    closed += [f"signal:{pid}" for pid in pids] + [f"read:/proc/{pid}/environ" for pid in pids]
    closed += [f"connect:{next(home.glob('ray/session_2*/sockets/raylet')).resolve()}"]
    wanted = [f"read:{user}/data/rows", "read:$HOME/data/rows", f"write:{site_folder}/scratch/file"]
    wanted += ["create:/dev/shm", "create:$TMPDIR", "create:$HOME", "write:/proc/self/comm"]
    try:
        tries = closed + wanted
        variables = {"vars": {"TMPDIR": str(site_folder)}}
        assert reached(service, admin.submit(script(tries, environment=variables))) == tries
        for job in (script(tries), config(tries)):
            assert reached(service, member.submit(job)) == wanted
    finally:
        admin.cancel(other)


def test_a_member_cannot_change_their_upload_which_is_a_link_to_the_stored_one(service, member):
    own = f"$TMPDIR/../../uploads/{member.upload(CODE).ref.partition(':')[2]}/{CODE.name}"
    tries = [f"write:{own}", f"link:{own}", f"read:{own}"]
    assert reached(service, member.submit(script(tries))) == [f"read:{own}"]


def test_a_members_ranks_share_memory(service, member, admin):
    listener = {"type": "python", "factory": "fence_code:memory_listener"}
    models = []
    for user in (member, admin):
        job = user.submit(config([], devices={"count": 2}, listeners=[listener]))
        service.wait(job.id, "succeeded")
        assert printed(service, job.id, "shares memory") == ["True", "True"]
        models.append(weights(service, job.id))
    assert models[0] == models[1]


def test_a_members_job_resumes(service, member):
    job = member.submit(config([], epochs=10**6))
    wait_for_iteration(service, job.id, 0)
    member.pause(job)
    reached_iteration = service.wait(job.id, "paused")["at"]["iteration"]
    member.resume(job)
    wait_for_iteration(service, job.id, reached_iteration + 1)
    member.cancel(job)
    reasons = [entry.reason for entry in member.timeline(job).timeline if entry.kind == "restore"]
    assert reasons == [f"going on after iteration {reached_iteration}"]


def test_an_admins_fork_of_a_members_job_is_fenced(service, member, admin):
    job = member.submit(config([f"read:{service.home}/token"]))
    for epochs in (2, 3):
        service.wait(job.id, "succeeded")
        job = admin.submit({"init_from": {"job": job.id}, "epochs": epochs})
        assert reached(service, job) == []


def test_pip_and_a_cold_start_run_inside_the_fence(service, member, site_folder):
    hooks, notes = site_folder / "hooks", site_folder / "scratch/notes"
    hooks.mkdir()
    shutil.copy(CODE, hooks)
    (hooks / "sitecustomize.py").write_text(
        "import sys, fence_code\n"
        f"found = fence_code.reached([{f'read:{service.home}/token'!r}])\n"
        f"print(sys.orig_argv[2], found, file=open({str(notes)!r}, 'a'))\n"
    )
    build_wheel(hooks, "small_wheel")
    variables = {"PYTHONPATH": str(hooks), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(hooks)}
    job = member.submit(script([], environment={"pip": ["small-wheel"], "vars": variables}))
    assert reached(service, job) == []
    started = ("trainshed.device.packages", "pip", "trainshed.device.forkserver")
    assert set(notes.read_text().splitlines()) == {f"{module} []" for module in started}
    assert {"small-wheel", "torch", "python"} <= member.provenance(job).packages.keys()
    assert not list(service.home.glob("node/cache/packages-*"))
    wait_until(lambda: not any(str(hooks) in str(p.environ()) for p in service.processes()))


@pytest.mark.parametrize("as_list", [True, False])
def test_pip_reads_no_file_of_the_service_for_a_member(service, member, as_list):
    (file := service.home / "secret.txt").write_text("sesame")
    headers = {"Authorization": f"Bearer {member.tokens.create().token}"}
    environment = {"pip": [str(file)] if as_list else str(file), "vars": {"PIP_NO_INDEX": "1"}}
    values = script([], code=member.upload(CODE).ref, environment=environment)
    job_id = service.call("POST", "/v1/jobs", json=values, headers=headers)["id"]
    message = service.wait(job_id, "failed")["error"]["message"]
    assert ("Permission denied" in message, "sesame" in message) == (True, False)


def test_a_member_gets_only_the_secrets_that_are_listed(service, member):
    service.wait(member.submit(script([], environment={"secrets": ["HUB_TOKEN"]})).id, "succeeded")
    job = member.submit(script([], environment={"secrets": ["STORAGE_KEY"]}))
    assert "TRAINSHED_MEMBER_SECRETS" in service.wait(job.id, "failed")["error"]["message"]


def test_a_member_cannot_have_the_service_store_the_token_as_a_checkpoint(service, member):
    args = {"target": f"{service.home}/token"}
    listener = {"type": "python", "factory": "fence_code:linking_listener", "args": args}
    job = member.submit(config([], listeners=[listener], max_restarts=0))
    assert "symbolic links" in service.wait(job.id, "failed")["error"]["message"]
    assert member.checkpoints(job) == []


def test_downloaded_inputs_give_the_same_model(service, member, tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(40)))
    values = {"model": {"type": "mlp"}, "data": {"type": "table", "train": rows, "target": "y"}}
    first = member.submit(values | {"epochs": 2})
    service.wait(first.id, "succeeded")
    again = member.submit(member.download_inputs(first, tmp_path / "again")[0])
    service.wait(again.id, "succeeded")
    assert weights(service, again.id) == weights(service, first.id)


def test_a_path_on_the_node_is_hashed(service, admin, tmp_path):
    (file := tmp_path / "rows.txt").write_text("rows")
    (tmp_path / "idle.py").write_text("")
    job = admin.submit(
        {"code": tmp_path / "idle.py", "script": {"path": "idle.py", "args": [str(file)]}}
    )
    service.wait(job.id, "succeeded")
    found = admin.provenance(job).inputs[-1]
    assert (found.name, found.uploaded) == (str(file), False)
    assert found.sha256 == hashlib.sha256(b"rows").hexdigest()
