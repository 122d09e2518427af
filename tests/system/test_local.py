"""`trainshed run --local`, as a user types it."""

import csv
import json
import os
import pstats
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.runs import noisy_rows, upload_arrays, weights
from trainshed_client.cli import main

CODE = """
import os, sys
from trainshed import Listener

class Probe(Listener):
    def __init__(self, fail_on=None):
        self.fail_on = fail_on

    def on_batch_end(self, run, at):
        if at.rank == self.fail_on:
            raise ValueError("on purpose")

    def on_train_end(self, run, at):
        facts = f"{os.getpid()} {'ray' in sys.modules} {sys.flags.hash_randomization}"
        (run.artifact_dir / f"{at.rank}.txt").write_text(facts)
        if os.environ.get("STOP"):
            breakpoint()
"""
SCRIPT = """
import sys, torch, torch.distributed as dist, trainshed

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
breakpoint()
open(f"made-by-{dist.get_rank()}", "w").close()
with trainshed.checkpoint(0) as folder:
    (folder / "state").write_text(sys.argv[1])
"""
INTERRUPTED = """
import os, pathlib, signal, trainshed

with trainshed.checkpoint(0) as folder:
    (folder / "model.safetensors").write_text("later")
pathlib.Path("notes").write_text("kept")
os.kill(os.getppid(), signal.SIGINT)
signal.pause()
"""
JOB = {
    "devices": {"count": 2},
    "model": {"type": "mlp", "hidden": [32], "dropout": 0.2},
    "epochs": 12,
    "optimizer": {"type": "adam", "learning_rate": 0.05},
    "checkpoints": {"best": {"metric": "loss"}},
}


@pytest.fixture
def config(tmp_path):
    for seed, split in enumerate(("train", "validation")):
        np.savez(tmp_path / f"{split}.npz", **noisy_rows(64, seed))
    (tmp_path / "probe.py").write_text(CODE)
    job = JOB | {
        "code": "probe.py",
        "data": {"type": "npz", "train": "train.npz", "validation": "validation.npz"},
        "listeners": [{"type": "python", "factory": "probe:Probe"}],
    }
    (tmp_path / "config.yaml").write_text(json.dumps(job))
    return tmp_path / "config.yaml"


def run_local(config, *options, python=(), typed=""):
    command = [sys.executable, *python, "-m", "trainshed_client", "run", config.name, "--local"]
    folders = {name: str(config.parent / name) for name in ("TRAINSHED_HOME", "TRAINSHED_NODE_DIR")}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*command, *options], cwd=config.parent, env=os.environ | folders, text=True, **pipes
    ) as process:
        process.printed, process.said = process.communicate(typed)
    assert not (config.parent / "TRAINSHED_HOME").exists()
    assert not list(config.parent.glob("TRAINSHED_NODE_DIR/attempts/*"))
    return process


def test_it_trains_the_model_that_the_service_does_in_the_terminals_process(config, service):
    process = run_local(config, "-o", "out", "--json")
    assert process.returncode == 0, process.said
    out = config.parent / "out"
    assert (out / "artifacts/0.txt").read_text() == f"{process.pid} False 0"
    assert (out / "artifacts/1.txt").exists()

    splits = enumerate(("train", "validation"))
    data = {split: upload_arrays(service, **noisy_rows(64, seed)) for seed, split in splits}
    job = service.run(JOB | {"data": {"type": "npz", **data}})
    saved = {name: array.tobytes() for name, array in load_file(out / "model.safetensors").items()}
    assert saved == weights(service, job["id"]) != weights(service, job["id"], "latest")
    assert json.loads(process.printed)["result"] == job["result"]
    with (out / "events.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["operation"] == "training"]
    logged = service.events(job["id"], name="loss", operation="training")
    losses = sorted(float(row["value"]) for row in rows if row["name"] == "loss")
    assert losses == sorted(event["value"] for event in logged)


def test_a_breakpoint_stops_it_and_a_profiler_sees_it(config):
    options = ["--set", "environment.vars.STOP=x", "--set", "epochs=1"]
    profiler = ["-m", "cProfile", "-o", "profile"]
    process = run_local(config, *options, python=profiler, typed="p 6 * 7, at.rank\nc\n")
    assert "(Pdb) (42, 0)" in process.printed
    assert "succeeded" in process.said
    profiled = pstats.Stats(str(config.parent / "profile")).get_stats_profile().func_profiles
    assert "on_batch_end" in profiled


def test_another_ranks_error_is_shown_with_its_traceback(config):
    process = run_local(config, "--set", "listeners.0.args.fail_on=1", "-o", "out")
    assert process.returncode == 1
    assert 'probe.py", line' in process.said
    saved = f"saved {config.parent}/out/events.csv\n"
    assert process.said.endswith(f"failed: rank 1: ValueError: on purpose\n{saved}")


@pytest.mark.parametrize(
    "setting", ["init_from.job=j1", "operation=evaluation", f"data.train=upload:{'0' * 64}"]
)
def test_what_only_a_service_has_is_refused(config, capsys, setting):
    with pytest.raises(SystemExit, match="2"):
        main(["run", str(config), "--local", "--set", setting])
    assert " in the service" in capsys.readouterr().err


def test_a_script_has_its_ranks_its_checkpoints_and_the_keyboard(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    process = run_local(script, "--devices", "2", "-o", "out", "--", "word", typed="p total\nc\n")
    assert process.returncode == 0, process.said
    assert "(Pdb) tensor(3)" in process.printed
    assert (tmp_path / "out/checkpoint/state").read_text() == "word"
    assert (tmp_path / "out/artifacts/made-by-1").exists()


def test_ctrl_c_keeps_what_a_script_has_made_and_replaces_no_earlier_model(tmp_path):
    (script := tmp_path / "train.py").write_text(INTERRUPTED)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors").write_text("earlier")
    process = run_local(script, "-o", "out")
    assert process.returncode == 130, process.said
    assert (tmp_path / "out/model.safetensors").read_text() == "earlier"
    [saved] = (tmp_path / "out").glob("local*")
    assert (saved / "model.safetensors").read_text() == "later"
    assert (saved / "artifacts/notes").read_text() == "kept"
