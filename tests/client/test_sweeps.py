import io
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rich.console import Console

from tests.support.api import until
from tests.support.sweeps import JOB, RATE, PlayedSweep, grid, validate
from trainshed_client import Invalid, TimedOut
from trainshed_client.cli.leaderboard import SweepDisplay
from trainshed_service.sweeps.reconciler import Reconciler


@pytest.fixture
def finished(api, request):
    sweep = PlayedSweep(api, grid(0.25, 0.75, 0.5), name=request.node.name)
    sweep.score(lambda parameters: parameters[RATE])
    return sweep


def test_a_sweep_is_submitted_with_its_files_and_steered(client):
    for name in ("a.npz", "b.npz"):
        Path(name).write_text(name)
    parameters = {"data.train": {"values": ["a.npz", "b.npz"]}, RATE: {"values": [1]}}
    config = JOB | {"sweep": grid(parameters=parameters)}
    with pytest.raises(Invalid, match=r"client\.sweeps\.submit"):
        client.submit(config)
    sweep = client.sweeps.submit(config, {f"sweep.parameters.{RATE}.values": [1, 2]})
    files = sweep.config["sweep"]["parameters"]["data.train"]["values"]
    assert files == [client.upload(name).ref for name in ("a.npz", "b.npz")]
    assert (sweep.trials, client.sweeps.list().sweeps[0]) == (4, sweep)
    with pytest.raises(TimedOut, match=f"sweep {sweep.id} is still queued"):
        client.sweeps.wait(sweep, timeout=0)
    assert client.sweeps.update(sweep, parallel=1).parallel == 1
    assert client.sweeps.pause(sweep).state == "paused"
    assert client.sweeps.resume(sweep).state == "running"
    client.sweeps.cancel(sweep)
    assert client.sweeps.wait(sweep).state == "cancelled"
    client.sweeps.delete(sweep)
    assert client.sweeps.list(search=sweep.id).total == 0


def test_a_bad_sweep_is_refused_before_any_upload(client, wire):
    Path("a.npz").write_text("rows")
    config = JOB | {"sweep": grid(parameters={"epoch": {"values": [1]}})}
    with pytest.raises(Invalid) as raised:
        client.sweeps.submit(config, {"data.train": "a.npz"})
    assert (list(raised.value.fields), wire.requests) == (["sweep.parameters.epoch"], [])


def test_curves_and_trials_turn_into_tables(api, client, finished):
    job = api.start()
    job.log_losses([2.0, math.nan, 1.0])
    frame = client.history(job.id).to_pandas()
    assert frame["iteration"].tolist() == [0, 1, 2]
    assert frame["mean"].tolist() == pytest.approx([2, math.nan, 1], nan_ok=True)
    assert frame["time"].dt.tz is not None

    trials = client.sweeps.trials(finished.id, sort="best", limit=2)
    assert trials.to_pandas()[f"parameters.{RATE}"].tolist() == [0.75, 0.5]
    assert trials.to_arrow()["state"].to_pylist() == ["succeeded"] * 2
    table = client.histories([trial.job for trial in trials], "accuracy").to_arrow()
    assert table.select(["job", "mean"]).to_pylist() == [
        {"job": trial.job, "mean": trial.value} for trial in trials
    ]


def test_a_table_says_which_library_it_lacks(client, finished, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        client.sweeps.trials(finished.id).to_pandas()


def test_run_follows_a_sweep_and_saves_its_best_model(api, trainshed):
    Path("sweep.json").write_text(json.dumps(JOB | {"name": "followed", "sweep": grid(0.5, 0.25)}))

    def play():
        [sweep] = until(lambda: api.http.get("/v1/sweeps?search=followed").json()["sweeps"])
        reconciler = Reconciler(api.backend)
        reconciler.reconcile([sweep["id"]])
        for trial in api.http.get(f"/v1/sweeps/{sweep['id']}/trials").json()["trials"]:
            job = api.start(trial["job"])
            validate(job, 0, trial["parameters"][RATE])
            job.finish()
        reconciler.reconcile([sweep["id"]])

    assert "valid" in trainshed("submit", "sweep.json", "--dry-run").out
    with ThreadPoolExecutor() as pool:
        playing = pool.submit(play)
        code, out, _ = trainshed("run", "sweep.json", "-o", "out")
        playing.result()
    assert code == 0
    assert f"{RATE}=0.5" in out
    assert json.loads(Path("out/job.json").read_text())["name"] == "followed-0"
    assert len(json.loads(Path("out/sweep.json").read_text())["trials"]) == 2
    assert Path("out/model.safetensors").exists()


def test_commands_take_a_sweep_by_its_name(trainshed, finished):
    name, best = finished.get()["name"], finished.get()["best"]["job"]
    assert "accuracy 0.75" in next(x for x in trainshed("sweeps").out.splitlines() if name in x)
    header, first, *rest = trainshed("trials", name).out.splitlines()
    assert header.split() == ["TRIAL", "JOB", "STATE", "accuracy", "learning_rate", "RAN"]
    assert (first.split()[:5], len(rest)) == (["1", best, "succeeded", "0.75", "*"], 2)
    assert f"job {best}" in trainshed("show", name).out
    assert trainshed("watch", finished.id[:8]).code == 0
    code, _, err = trainshed("download", name, "-o", "best.safetensors")
    assert (code, best in err) == (0, True)
    assert trainshed("update", name, "--priority", 1).code == 2
    assert json.loads(trainshed("update", name, "--parallel", 2, "--json").out)["parallel"] == 2
    assert trainshed("delete", name).code == 0
    assert trainshed("show", best).code == 1


def test_a_terminal_gets_a_live_leaderboard(api, client):
    sweep = PlayedSweep(api, grid(1, 2)).reconcile()
    validate(sweep.start(0), 0, 0.625)
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, force_interactive=True, _environ={})
    display = SweepDisplay(client, client.sweeps.get(sweep.reconcile().id), console, None)
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(display.watch)
        try:
            until(
                lambda: "0.625" in screen.getvalue() and "1 queued, 1 running" in screen.getvalue()
            )
        finally:
            client.sweeps.cancel(sweep.id)
    assert watching.result().state == "cancelled"
