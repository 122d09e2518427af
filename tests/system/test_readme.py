"""The commands of the README and the tutorial run as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.service import wait_until

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


MAKE, SCRIPT, FIRST_STEPS = blocks("README.md", "sh")


def shell(script, folder, service):
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TRAINSHED_URL": service.url,
        "TRAINSHED_TOKEN": service.token,
    }
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_make_run_trains_the_digits(service):
    command = MAKE.splitlines()[0].partition("#")[0]
    # With this environment in place of a new one, which would take the network.
    shell(f"{command} --old-file=.venv/.base BIN='{Path(sys.executable).parent}'", ROOT, service)
    job = service.get("/v1/jobs", limit=1)["jobs"][0]
    assert (job["name"], job["state"]) == ("digits", "succeeded")
    assert job["latest"]["training_validation"]["accuracy"] > 0.95


def test_the_script_trains_on_two_devices(service):
    shell(f"{SCRIPT.strip()} --iterations 100", ROOT, service)  # A tenth of its length.
    job = service.get("/v1/jobs", limit=1)["jobs"][0]
    assert job["config"]["devices"]["count"] == 2
    assert job["result"]["iteration"] == 99


def test_the_first_steps_end_with_a_prediction_for_each_row(service, tmp_path):
    shell(FIRST_STEPS, tmp_path, service)
    rows, predictions = ((tmp_path / name).read_text() for name in ("new.csv", "predictions.csv"))
    assert len(predictions.splitlines()) == len(rows.splitlines())


def test_the_tutorial_leads_from_a_script_to_a_sweep(service, tmp_path):
    plain, new_ending = blocks("docs/tutorial.md", "python")
    first, long, search = blocks("docs/tutorial.md", "sh")
    script = tmp_path / "train.py"

    script.write_text(plain)
    assert "step 299 loss" in shell(first, tmp_path, service)
    assert (tmp_path / "out/artifacts/model.pt").exists()

    script.write_text("".join(plain.splitlines(keepends=True)[:-4]) + new_ending)
    submit, pause, resume, cancel = long.splitlines()
    job = shell(submit, tmp_path, service).strip()
    wait_until(lambda: service.job(job)["pausable"] and service.job(job)["at"])
    shell(pause, tmp_path, service)
    paused_at = service.wait(job, "paused")["at"]["iteration"]
    shell(resume, tmp_path, service)
    path = f"/v1/jobs/{job}/events"
    resumed = wait_until(lambda: service.get(path, name="loss", attempt=1, limit=1)["events"])
    assert resumed[0]["at"]["iteration"] == paused_at + 1
    shell(cancel, tmp_path, service)

    (tmp_path / "sweep.yaml").write_text(*blocks("docs/tutorial.md", "yaml"))
    shell(search, tmp_path, service)
    assert service.get("/v1/sweeps", search="circle")["sweeps"][0]["best"]["value"] > 0.95
    assert (tmp_path / "best/artifacts/model.pt").exists()
