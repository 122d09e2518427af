"""What job code finds in its process, and what it may leave behind, on the real service."""

import io
import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.runs import noisy_rows, upload_arrays
from tests.support.service import Service, alive, wait_until
from tests.support.wheels import build_wheel

CODE = Path(__file__).parents[1] / "support/process_code.py"
OFFLINE = {"PIP_NO_INDEX": "1"}


def config(service, listener, args=None, **changes):
    return {
        "code": service.upload(CODE),
        "model": {"type": "mlp", "hidden": [4]},
        "data": {"type": "npz", "train": upload_arrays(service, **noisy_rows(64, 0))},
        "iterations": 3,
        "listeners": [
            {"type": "python", "factory": f"process_code:{listener}", "args": args or {}}
        ],
        **changes,
    }


def evaluate(service, environment=None, devices=1, **expressions):
    """Each rank's values of the expressions."""
    changes = {"environment": environment or {}, "devices": {"count": devices}}
    job_id = service.run(config(service, "Evaluate", expressions, **changes))["id"]
    return [service.get(f"/v1/jobs/{job_id}/artifacts/{rank}.json") for rank in range(devices)]


def log(service, job_id):
    return [line["text"] for line in service.get(f"/v1/jobs/{job_id}/logs")["lines"]]


def plain_hash(seed):
    command = [sys.executable, "-c", "print(hash('word'))"]
    return int(subprocess.check_output(command, env={"PYTHONHASHSEED": seed}))


def warm_servers(service):
    """The pids of the fork servers that each actor started first."""
    actors = (psutil.Process(device["actor_pid"]) for device in service.devices())
    return {min(actor.children(), key=psutil.Process.create_time).pid for actor in actors}


def test_every_rank_has_one_hash_seed_no_arguments_and_a_warm_start(service):
    found = evaluate(
        service,
        {"vars": {"MY_FLAG": "on", "HF_HOME": "/nowhere", "PYTHONUNBUFFERED": "1"}},
        devices=2,
        hash="hash('word')",
        arguments="vars(argparse.ArgumentParser().parse_args())",
        flag="os.environ['MY_FLAG']",
        parent="os.getppid()",
    )
    assert {rank.pop("parent") for rank in found} == warm_servers(service)
    assert found == [{"hash": plain_hash("0"), "arguments": {}, "flag": "on"}] * 2


def test_variables_that_are_read_at_start_up_take_effect_and_then_start_warm(service, tmp_path):
    (tmp_path / "elsewhere.py").write_text("VALUE = 7")
    variables = {
        "PYTHONPATH": str(tmp_path),
        "PYTHONHASHSEED": "5",
        "ATEN_CPU_CAPABILITY": "default",
        "TORCHDYNAMO_VERBOSE": "1",
    }
    expressions = {
        "hash": "hash('word')",
        "value": "__import__('elsewhere').VALUE",
        "capability": "torch.backends.cpu.get_cpu_capability()",
        "verbose": "torch._dynamo.config.verbose",
        "parent": "os.getppid()",
    }
    first, second = (evaluate(service, {"vars": variables}, **expressions)[0] for _ in range(2))
    assert first.pop("parent") == second["parent"]
    assert first == {"hash": plain_hash("5"), "value": 7, "capability": "DEFAULT", "verbose": True}
    assert evaluate(service, hash="hash('word')") == [{"hash": plain_hash("0")}]


def test_a_variable_that_python_cannot_start_with_is_blamed(service):
    environment = {"vars": {"PYTHONHASHSEED": "many"}}
    job = service.wait(service.submit(config(service, "Fork", environment=environment)), "failed")
    assert job["error"]["message"].startswith("environment: ")
    assert "PYTHONHASHSEED must be" in job["error"]["message"]


def test_a_choice_of_gpus_that_could_not_take_effect_is_refused(service):
    job = config(service, "Fork", environment={"vars": {"CUDA_VISIBLE_DEVICES": "3"}})
    reply = service.http.post("/v1/jobs", json=job)
    assert (reply.status_code, "ask for them under `devices`" in reply.text) == (422, True)


def test_a_forked_child_that_exits_or_raises_does_not_fail_its_parent(service):
    job = service.run(config(service, "Fork"))
    said = [line for line in log(service, job["id"]) if line.startswith(("the child", "Value"))]
    assert said == ["the child gave 3", "ValueError: raised in the child", "the child gave 1"]
    assert job["attempt"] == 0


@pytest.mark.parametrize("call", ["breakpoint()", "__import__('pdb').set_trace()"])
def test_a_breakpoint_says_how_to_debug(service, call):
    job = service.wait(service.submit(config(service, "Evaluate", {"x": call})), "failed")
    assert "trainshed run CONFIG --local" in job["reason"]


def test_packages_are_added_once_over_the_nodes_own(service, tmp_path):
    build_wheel(tmp_path, "small_dependency")
    wheel = build_wheel(tmp_path, "small_wheel", requires=["torch", "small_dependency"])
    variables = OFFLINE | {"PIP_FIND_LINKS": str(tmp_path)}
    environment = {"pip": [service.upload(wheel), "numpy"], "vars": variables}
    expressions = {"file": "__import__('small_wheel').__file__", "parent": "os.getppid()"}
    first, other = evaluate(service, environment, devices=2, **expressions)
    assert {first["parent"], other["parent"]} == warm_servers(service)
    added = sorted(file.name for file in Path(first["file"]).parent.glob("*.dist-info"))
    assert added == ["small_dependency-1.0.dist-info", "small_wheel-1.0.dist-info"]

    for file in tmp_path.glob("*.whl"):
        file.unlink()
    assert evaluate(service, environment, **expressions)[0]["file"] == first["file"]
    unseen = "__import__('importlib.util').util.find_spec('small_wheel')"
    assert evaluate(service, spec=unseen) == [{"spec": None}]
    assert find_spec("small_wheel") is None


def test_a_requirements_file_may_change_a_package_that_torch_has_imported(service, tmp_path):
    original = Path(find_spec("typing_extensions").origin).read_text()
    build_wheel(tmp_path, "typing_extensions", "99.0", code=original)
    requirements = tmp_path / "requirements.txt"
    text = f"# pinned\r\n--find-links {tmp_path}\r\ntyping-extensions==99.0\r\n"
    requirements.write_bytes(text.encode("utf-16"))  # As `pip freeze >` writes it in PowerShell.
    environment = {"pip": service.upload(requirements), "vars": OFFLINE}
    version = "sys.modules['typing_extensions'].__version__"
    assert evaluate(service, environment, version=version) == [{"version": "99.0"}]


def test_torch_is_never_replaced(service, tmp_path):
    build_wheel(tmp_path, "torch", "99.0")
    build_wheel(tmp_path, "needy", requires=["torch>=99"])
    environment = {"pip": ["needy"], "vars": OFFLINE | {"PIP_FIND_LINKS": str(tmp_path)}}
    job = service.wait(service.submit(config(service, "Fork", environment=environment)), "failed")
    assert job["reason"].startswith("environment.pip: the packages could not be installed")
    assert f"The node has torch=={torch.__version__}" in job["error"]["message"]


@pytest.mark.parametrize("restarts", [1, 0])
def test_artifacts_are_those_of_one_moment(service, restarts):
    changes = {"iterations": 40, "checkpoints": {"every_iterations": 10}, "devices": {"count": 2}}
    job_id = service.submit(config(service, "Scribe", max_restarts=restarts, **changes))
    service.wait(job_id, "succeeded" if restarts else "failed")
    path = f"/v1/jobs/{job_id}/artifacts"
    saved = torch.load(io.BytesIO(service.http.get(f"{path}/rewritten.pt").content))
    assert saved.unique().tolist() == [39 if restarts else 19]
    if restarts:
        names = [artifact["name"] for artifact in service.get(path)["artifacts"]]
        assert names == ["log-0.txt", "log-1.txt", "rewritten.pt", "sample-38", "sample-39"]
        for name in names[:2]:
            assert service.http.get(f"{path}/{name}").text.split() == [*map(str, range(40))]


def test_a_rank_that_hangs_gives_its_stack(service):
    hang = {"x": "__import__('threading').Event().wait()"}
    job_id = service.submit(
        config(service, "Evaluate", hang, stall_timeout_seconds=4, max_restarts=0)
    )
    stack = service.wait(job_id, "failed")["error"]["traceback"]
    assert re.search(r'process_code.py", line \d+ in on_train_start', stack)


def test_a_child_in_its_own_session_ends_with_its_job(service, tmp_path):
    service.run(config(service, "Daemon", {"pid_file": str(tmp_path / "pid")}))
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_killed_service_leaves_no_process_and_no_folder_of_its_job(tmp_path):
    pid_file = tmp_path / "pid"
    with Service(tmp_path / "home", cpus=1) as service:
        job_id = service.submit(
            config(service, "Daemon", {"pid_file": str(pid_file), "hang": True})
        )
        wait_until(lambda: "still going" in log(service, job_id))
        daemon = psutil.Process(int(pid_file.read_text()))
        attempts = service.home / "node/attempts"
        assert list(attempts.iterdir())
        service.stop(signal.SIGKILL)
        wait_until(lambda: not alive(daemon) and not list(attempts.iterdir()), seconds=30)
