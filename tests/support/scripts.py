"""Scripts to run as jobs, and torchrun to compare them with."""

import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

from tests.support.service import wait_until
from trainshed_client import Client

EXAMPLES = Path(__file__).parents[2] / "examples"
LOSS = r"rank (?P<rank>\d) step (?P<iteration>\d+) loss (?P<value>\S+)"

PLAIN_DDP = """
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    layers = torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Tanh(), torch.nn.Linear(16, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    x = torch.linspace(-1, 1, 8 * 320).reshape(-1, 8).mul(50).sin()
    rows = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
    sampler = torch.utils.data.DistributedSampler(rows)
    for step, (x, y) in enumerate(torch.utils.data.DataLoader(rows, 8, sampler=sampler)):
        loss = torch.nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"rank {rank} step {step} loss {loss.item()!r}\\n", end="", flush=True)
    dist.barrier()
    __import__("os")._exit(0)
"""
"""It knows nothing of Trainshed."""

HELD = """
    import os, runpy, sys, time
    from trainshed.script import calls, session

    due = session.Session.checkpoint_due

    def held(self, iteration, epoch):
        attempt, done = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), self._done
        if os.environ["RANK"] == "0" and done == {0: KILL_AT, 1: PAUSE_AT}.get(attempt):
            print(f"held in attempt {attempt}", flush=True)
            while not self._channel.suspending:
                time.sleep(0.01)
        return due(self, iteration, epoch)

    session.Session.checkpoint_due = held
    runpy.run_path("train.py", run_name="__main__")
"""
"""Runs train.py, but waits at one update of its first attempt, and at another of its second."""


def write(folder, **files):
    """A folder with a `.py` file for each keyword."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.py").write_text(dedent(text))
    return folder


def client_of(service):
    return Client(service.url, service.token)


def wait_for_line(service, job_id, text):
    def printed():
        job = service.job(job_id)
        assert job["state"] in ("queued", "starting", "running"), (job["reason"], job["error"])
        return any(text in line["text"] for line in service.get(f"/v1/jobs/{job_id}/logs")["lines"])

    wait_until(printed)


def losses(service, job_id):
    """By rank and iteration. None may be there twice."""
    events = service.events(job_id, name="loss", operation="training")
    found = {(e["at"]["rank"], e["at"]["iteration"]): e["value"] for e in events}
    assert len(found) == len(events)
    return found


def torchrun(script, *args):
    """What the script prints on two ranks."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.check_output(
        [*command, "--rdzv-conf=is_host=1", script, *args], env=variables, text=True, timeout=240
    )


def torchrun_losses(script):
    """By rank and iteration."""
    found = re.findall(LOSS, torchrun(script))
    return {(int(rank), int(step)): float(loss) for rank, step, loss in found}
