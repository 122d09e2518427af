"""Scripts on the real service."""

import csv
import os
import shutil
import signal
import time

import pytest

from tests.support.scripts import (
    EXAMPLES,
    HELD,
    LOSS,
    PLAIN_DDP,
    client_of,
    losses,
    torchrun_losses,
    wait_for_line,
    write,
)
from tests.support.service import wait_until
from trainshed_client import Conflict, Invalid, NotFound


@pytest.fixture
def client(service):
    with client_of(service) as client:
        yield client


def config(code, path="train.py", devices=2, *, args=(), metrics=None, **others):
    script = {"path": path, "args": list(map(str, args)), "metrics": metrics or {}}
    return {"code": code, "script": script, "devices": {"kind": "cpu", "count": devices}} | others


def test_an_unchanged_ddp_script_gives_the_losses_of_torchrun(service, client, tmp_path):
    code = write(tmp_path, train=PLAIN_DDP)
    job = client.submit(config(code, metrics={"loss": LOSS}))
    service.wait(job.id, "succeeded")
    expected = torchrun_losses(code / "train.py")
    assert len(expected) == 40
    assert losses(service, job.id) == expected


def tiny_encoder(folder, tickets):
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    with tickets.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    words = sorted({word for row in rows for word in row["text"].lower().split()})
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    teams = len({row["team"] for row in rows})
    shape = BertConfig(vocab_size=len(words), num_hidden_layers=1, num_labels=teams, **sizes)
    BertForSequenceClassification(shape).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("example", "every", "kill_at", "pause_at"),
    [("ddp-script", 40, 50, 110), ("lightning", 10, 14, 45), ("hf-trainer", 3, 4, 7)],
)
def test_an_example_survives_a_killed_rank_and_a_pause(
    service, client, tmp_path, example, every, kill_at, pause_at
):
    code = shutil.copytree(EXAMPLES / example, tmp_path / "code")
    write(code, held=HELD.replace("KILL_AT", str(kill_at)).replace("PAUSE_AT", str(pause_at)))
    tickets = EXAMPLES / "text-classifier" / "tickets.csv"
    args = {
        "ddp-script": lambda: ["--iterations", 200],
        "lightning": lambda: ["--epochs", 3, "--data", EXAMPLES / "digits" / "digits.npz"],
        "hf-trainer": lambda: [
            *("--epochs", 3, "--lr", 0.01, "--data", tickets),
            *("--model", tiny_encoder(tmp_path / "encoder", tickets)),
        ],
    }[example]()
    whole = service.wait(client.submit(config(code, args=args)).id, "succeeded")

    job = client.submit(config(code, "held.py", args=args, checkpoints={"every_iterations": every}))
    wait_for_line(service, job.id, "held in attempt 0")
    wait_until(lambda: client.checkpoints(job) and (0, kill_at - 1) in losses(service, job.id))
    os.kill(service.devices(job.id)[1]["pid"], signal.SIGKILL)
    wait_for_line(service, job.id, "held in attempt 1")
    client.pause(job)
    service.wait(job.id, "paused")
    assert client.checkpoints(job)[-1].iteration >= pause_at
    client.resume(job)
    ended = service.wait(job.id, "succeeded")

    assert (ended["attempt"], ended["restarts"]) == (2, 1)
    restores = [entry.at for entry in client.timeline(job).timeline if entry.kind == "restore"]
    assert restores[0].iteration == every - 1
    assert losses(service, job.id) == pytest.approx(losses(service, whole["id"]), rel=1e-5)
    ours, theirs = (client.history(each, "accuracy") for each in (job, whole["id"]))
    assert (ours.iteration, ours.mean) == (theirs.iteration, theirs.mean)
    assert ended["result"]["metrics"]["accuracy"] == ours.mean[-1]


WAITING = """
    import os, sys, time, trainshed
    open(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}", "w").close()
    trainshed.log("loss", 1)
    trainshed.log_text("sample", "words")
    print("waiting")
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.01)
"""


def test_a_script_that_never_asks_keeps_its_devices_and_starts_over(service, client, tmp_path):
    code, gate = write(tmp_path / "code", train=WAITING, quick=""), tmp_path / "gate"
    job = client.submit(config(code, args=[gate]))
    wait_for_line(service, job.id, "waiting")
    wait_until(lambda: len(losses(service, job.id)) == 2)
    with pytest.raises(Conflict, match="checkpoint_due"):
        client.pause(job)
    with pytest.raises(Conflict, match="script"):
        client.update(job, learning_rate_scale=0.5)
    os.kill(service.devices(job.id)[0]["pid"], signal.SIGKILL)
    wait_until(lambda: (now := client.job(job)).attempt == 1 and now.state == "running")
    urgent = client.submit(config(code, "quick.py", priority=5))
    wait_until(lambda: "2 cpu devices" in client.job(urgent).reason)
    gate.touch()
    assert service.wait(job.id, "succeeded")["attempt"] == 1
    service.wait(urgent.id, "succeeded")
    assert len(losses(service, job.id)) == 2
    assert [item.attempt for item in client.media(job).items] == [1, 1]
    assert [artifact.name for artifact in client.artifacts(job)] == ["attempt-1"]


ASKING = """
    import os, sys, time, trainshed, torch
    start = int((folder / "a/next").read_text()) if (folder := trainshed.restored()) else 0
    for iteration in range(start, 10**6):
        trainshed.log("loss", iteration, iteration=iteration)
        with open("log.txt", "a") as file:
            print(iteration, file=file)
        if iteration == start:
            trainshed.log_image("picture", torch.ones(3, 2, 2), caption="white")
        if trainshed.checkpoint_due():
            with trainshed.checkpoint(iteration) as folder:
                (folder / "a").mkdir()
                (folder / "a/next").write_text(str(iteration + 1))
        if start and iteration >= start + int(sys.argv[1]):
            break
        time.sleep(0.005)
"""


def test_a_script_that_asks_is_preempted_and_can_be_forked(service, client, tmp_path):
    code = write(tmp_path / "code", train=ASKING, quick="")
    job = client.submit(config(code, devices=1, args=[3]))
    wait_until(lambda: client.job(job).pausable)
    service.wait(client.submit(config(code, "quick.py", priority=5)).id, "succeeded")
    service.wait(job.id, "succeeded")

    [checkpoint] = client.checkpoints(job)
    counted = list(range(checkpoint.iteration + 5))
    assert list(losses(service, job.id).values()) == counted
    log = client.download_artifact(job, "log.txt", tmp_path / "log.txt")
    assert list(map(int, log.read_text().split())) == counted
    pictures = client.media(job, "picture").items
    assert [item.at.iteration for item in pictures] == [0, checkpoint.iteration + 1]
    assert client.media_content(job, pictures[0].id).startswith(b"\x89PNG")
    [file] = client.download_checkpoint(job, tmp_path / "saved")
    assert file == tmp_path / "saved" / "a" / "next"
    with pytest.raises(NotFound, match="a/next"):
        client.download_model(job, tmp_path / "model.safetensors")
    with pytest.raises(Invalid, match="is a script"):
        client.submit({"operation": "evaluation", "init_from": {"job": job.id}})

    fork = client.submit({"init_from": {"job": job.id}})
    service.wait(fork.id, "succeeded")
    assert list(losses(service, fork.id).values()) == counted[-4:]


def test_the_rank_that_raised_is_named_and_its_files_are_kept(service, client, tmp_path):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            open("evidence", "w").close()
            raise ValueError("bad batch")
        dist.barrier()
    """
    job = client.submit(config(write(tmp_path, train=source)))
    error = service.wait(job.id, "failed")["error"]
    assert (error["rank"], error["message"]) == (1, "ValueError: bad batch")
    assert 'train.py", line 6' in error["traceback"]
    assert [artifact.name for artifact in client.artifacts(job)] == ["evidence"]


def test_a_restart_lets_outputs_change_and_a_resume_notices_other_data(service, client, tmp_path):
    source = """
        import os, sys, time, trainshed
        _, _, log, model, gate = sys.argv
        with open(log, "a") as file:
            print("started", file=file)
        if not trainshed.restored():
            with trainshed.checkpoint(0) as folder:
                pass
            while folder.exists():  # Until it is stored.
                time.sleep(0.01)
            open(model, "w").write("first written after the checkpoint")
            os._exit(1)
        while not os.path.exists(gate):
            if trainshed.checkpoint_due():
                with trainshed.checkpoint(1):
                    pass
            time.sleep(0.01)
    """
    data, log, model, gate = (tmp_path / name for name in ("data", "log", "model", "gate"))
    for file in (data, log, model):
        file.write_text("old")
    code = write(tmp_path / "code", train=source)
    job = client.submit(config(code, args=[f"--data={data}", log, model, gate]))
    wait_until(lambda: (now := client.job(job)).state == "failed" or now.pausable)
    client.pause(job)
    assert service.wait(job.id, "paused")["restarts"] == 1

    log.write_text("another job's")
    gate.touch()
    paused_at = time.time()  # The clock of files may lag by a tick.
    wait_until(lambda: data.write_text("other rows") and data.stat().st_ctime > paused_at)
    client.resume(job)
    error = service.wait(job.id, "failed")["error"]
    assert error["message"].startswith(f"script.args.0: {data} has changed")
    data.write_text("old")
    client.resume(job)
    service.wait(job.id, "succeeded")


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_script_that_is_cut_off_keeps_its_whole_files(service, client, tmp_path, ending):
    source = """
        import os, sys, time
        for name in ("results/model.pt", "../notes.txt"):
            open(name, "w").write("whole")
            os.utime(name, (0, 0))
        cut = open("cut.pt", "w")
        names = "results/model.pt", "../notes.txt", "cut.pt"
        while any(os.stat(name).st_nlink < 2 for name in names):  # Until they are artifacts.
            time.sleep(0.01)
        print("saved")
        if sys.argv[1] == "failed":
            os.utime("cut.pt", (time.time() + 600,) * 2)  # Recent, however slow the machine.
            os.kill(os.getpid(), 9)
        time.sleep(600)
    """
    code = write(tmp_path / "code", train=source)
    (code / "results").mkdir()
    job = client.submit(config(code, devices=1, args=[ending], max_restarts=0))
    if ending == "cancelled":
        wait_for_line(service, job.id, "saved")
        client.cancel(job)
    service.wait(job.id, ending)
    wait_until(lambda: client.artifacts(job))
    kept = [(artifact.name, artifact.size) for artifact in client.artifacts(job)]
    assert kept == [("_parent/notes.txt", 5), ("results/model.pt", 5)]


def test_a_stall_shows_where_the_script_stands(service, client, tmp_path):
    code = write(tmp_path, train="import time\ndef stuck(): time.sleep(600)\nstuck()")
    job = client.submit(config(code, devices=1, stall_timeout_seconds=2, max_restarts=0))
    error = service.wait(job.id, "failed")["error"]
    assert "nothing was printed or logged" in error["message"]
    assert "in stuck" in error["traceback"]
