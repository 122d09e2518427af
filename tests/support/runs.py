"""A small job with every source of state, and ways to compare two runs of it."""

import io
import threading
from pathlib import Path

import httpx
import numpy as np
from safetensors.numpy import load

from tests.support.service import wait_until

ROWS, BATCH_SIZE, BATCHES = 200, 16, 13
CLOCKED = ("time/", "samples_per_second")


def upload_arrays(service, **arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    reply = service.call("POST", "/v1/uploads?filename=rows.npz", content=file.getvalue())
    return reply["ref"]


def noisy_rows(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 8)).astype(np.float32)
    return {"x": x, "y": (x[:, :3] + random.normal(size=(rows, 3))).argmax(axis=1)}


def listener(name, **args):
    return {"type": "python", "factory": f"fault_code:{name}", "args": args}


def stateful_config(service, *listeners, **changes):
    """Dropout, shuffling, Adam, a schedule, early stopping and two ranks."""
    return {
        "code": service.upload(Path(__file__).with_name("fault_code.py")),
        "devices": {"count": 2},
        "model": {"type": "mlp", "hidden": [64], "dropout": 0.2},
        "data": {
            "type": "npz",
            "train": upload_arrays(service, **noisy_rows(ROWS, 0)),
            "validation": upload_arrays(service, **noisy_rows(50, 1)),
        },
        "epochs": 30,
        "batch_size": BATCH_SIZE,
        "optimizer": {"type": "adam", "learning_rate": {"type": "cosine", "base": 0.01}},
        "evaluators": [{"type": "accuracy"}],
        "listeners": [{"type": "early_stopping", "patience": 3, "min_epochs": 6}, *listeners],
        "checkpoints": {"every_iterations": 10},
        **changes,
    }


def curve(events):
    """The events that do not depend on the clock, in an order that does not either."""
    return sorted(
        (
            at["operation"],
            e["name"],
            at["iteration"],
            at["rank"],
            at["epoch"],
            e["value"],
            e["weight"],
        )
        for e in events
        if not e["name"].startswith(CLOCKED) and (at := e["at"])
    )


def weights(service, job_id, checkpoint=None):
    params = {} if checkpoint is None else {"checkpoint": checkpoint}
    response = service.http.get(f"/v1/jobs/{job_id}/model", params=params)
    assert response.is_success, response.text
    return {name: array.tobytes() for name, array in load(response.content).items()}


def result(service, job_id):
    """All that two runs must share, bit for bit."""
    job = service.wait(job_id, "succeeded")
    return {
        "reason": job["reason"],
        "curve": curve(service.events(job_id)),
        "history": service.get(f"/v1/jobs/{job_id}/history")["mean"],
        "model": weights(service, job_id),
        "latest": weights(service, job_id, "latest"),
    }


def wait_for_iteration(service, job_id, iteration):
    def reached():
        job = service.job(job_id)
        assert job["state"] in ("queued", "starting", "running"), job
        return job["state"] == "running" and job["at"] and job["at"]["iteration"] >= iteration

    wait_until(reached, what=lambda: str(service.job(job_id)))


class Poller(threading.Thread):
    """Follows a job by cursor as the docs say to, through any outage."""

    def __init__(self, service, job_id, pause_seconds=0.05):
        super().__init__(daemon=True)
        self._pause_seconds = pause_seconds
        self._http = httpx.Client(
            base_url=service.url, headers=service.http.headers, timeout=30, trust_env=False
        )
        self._path = f"/v1/jobs/{job_id}/events"
        self._ending = threading.Event()
        self._events = []
        self.rewinds = 0
        self.start()

    def run(self):
        params = {}
        for _ in range(100_000):
            last = self._ending.is_set()
            try:
                page = self._http.get(self._path, params=params).raise_for_status().json()
            except httpx.HTTPError:
                page = None
            if page:
                if rewind := page["rewind"]:
                    self.rewinds += 1
                    kept = [e for e in self._events if e["at"]["iteration"] < rewind["iteration"]]
                    self._events = kept
                self._events += page["events"]
                params = {"after": page["cursor"]}
                if page["more"]:
                    continue
                if last:
                    return
            self._ending.wait(self._pause_seconds)

    def finish(self):
        self._ending.set()
        self.join(60)
        return curve(self._events)
