"""These start the real service, with its own Ray."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.api import serve_api
from tests.support.service import alive, wait_until
from trainshed_client import Client
from trainshed_client.cli.options import connect
from trainshed_core.home import Home


def test_the_starter_trains_and_a_service_lasts_as_long_as_any_command_needs_it(trainshed, home):
    assert trainshed("init").code == 0
    Path("fsspec.py").write_text("raise SystemExit('a module of the user was imported')")
    # This command starts the service and holds it, with a job that waits behind the others.
    endless = ["--set", "name=endless", "--set", "epochs=1000000", "--set", "priority=-1"]
    command = [sys.executable, "-P", "-m", "trainshed_client", "run", "config.yaml", *endless]
    with Path("log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as first:
        try:
            wait_until(lambda: "Submitted" in Path("log").read_text(), what=Path("log").read_text)
            Client().pause(Client().jobs().jobs[0])

            code, out, err = trainshed("run", "config.yaml", "--output", "out")
            assert code == 0, out + err
            assert "starting a local service" not in err
            trained = json.loads(Path("out/job.json").read_text())["latest"]["training_validation"]
            assert trained["accuracy"] > 0.95
            scored = json.loads(trainshed("evaluate", "spirals", "--json").out)["latest"]
            assert scored["evaluation"]["accuracy"] == trained["accuracy"]
            assert trainshed("predict", "spirals", "new.csv").code == 0
            with Path("predictions.csv").open() as file:
                arms = [row["prediction"] for row in csv.DictReader(file)]
            assert (len(arms), arms[:3]) == (9, ["red", "green", "blue"])
            service = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.kill()

    wait_until(lambda: not any(map(alive, service)))
    assert trainshed("download", "spirals", "-o", "again.safetensors").code == 0
    assert Path("again.safetensors").read_bytes() == Path("out/model.safetensors").read_bytes()
    assert not Home(home).is_held()


def test_a_look_at_old_jobs_runs_none_until_one_is_submitted(trainshed, home):
    with serve_api(home) as api:
        done, queued = api.start(), api.submit()
        done.log_losses([2.0, 1.0])
        done.print("hello")
        done.finish()
    assert trainshed("jobs").code == 3, "the home folder of a `serve` is left alone"
    (home / "embedded.log").touch()

    code, out, err = trainshed("logs", "-f", done.id)
    assert (code, out, err) == (0, "hello\n", "")
    code, _, err = trainshed("watch", queued)
    assert (code, "trainshed serve" in err) == (3, True)
    assert not Home(home).is_held()

    before = psutil.Process().children(recursive=True)
    with connect() as client:
        for command in (["show", done.id], ["history", done.id], ["export", done.id, "all.csv"]):
            assert trainshed(*command).code == 0
        assert trainshed("delete", done.id).code == 0
        [job] = json.loads(trainshed("jobs", "--json").out)["jobs"]
        assert (job["id"], job["state"]) == (queued, "queued")
        assert len(set(psutil.Process().children(recursive=True)) - set(before)) == 1
        client.cancel(queued)
        trainshed("init")
        assert trainshed("run", "config.yaml", "--set", "epochs=1").code == 0
    assert not Home(home).is_held()


def test_a_service_that_cannot_start_says_why(trainshed, monkeypatch):
    monkeypatch.setenv("TRAINSHED_RAY_ADDRESS", "ray://127.0.0.1")
    code, _, err = trainshed("evaluate", "j1")
    assert code == 3
    assert "could not start" in err
    assert "not a URL" in err
