"""The real HTTP API and stores on a loopback port, with the test playing the scheduler.

with serve_api(tmp_path) as api:
    job = api.start(api.submit(name="mine"))
    job.log_losses([2.0, 1.5, 1.2])
    job.finish()
    api.http.get(f"/v1/jobs/{job.id}/history")
"""

import asyncio
import hashlib
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import uvicorn

from tests.support.events import Logged, pack
from trainshed_core.at import At, Operation
from trainshed_core.events import LogBatch, Media
from trainshed_core.protocol import MODEL_FILE, FileInfo, Progress
from trainshed_core.schemas.cluster import Cluster, Node
from trainshed_core.schemas.jobs import Failure, State
from trainshed_core.storage import Storage
from trainshed_service import layout
from trainshed_service.app import create_app
from trainshed_service.backend import Backend
from trainshed_service.settings import Settings
from trainshed_service.store import clock
from trainshed_service.store.attempts import Ending
from trainshed_service.store.checkpoints import StoredCheckpoint
from trainshed_service.store.database import Database
from trainshed_service.store.migrate import upgrade
from trainshed_service.store.store import Store

TOKEN = "the-write-token"
READ_TOKEN = "the-read-token"
CONFIG = {"model": {"type": "mlp"}, "data": {"type": "npz", "train": "/data/a.npz"}, "epochs": 1}
SCRIPT = {"script": {"path": "/train.py"}, "model": None, "data": None, "epochs": None}
"""The changes that make `CONFIG` a script's."""
NODE = Node(id="n1", address="127.0.0.1", hostname="lab", cpus=4, gpus=0, free_cpus=4, free_gpus=0)


def until(condition, seconds=30):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


class FakeScheduler:
    """Starts nothing. Set `cluster` to change what the API sees."""

    def __init__(self):
        self.cluster = Cluster(ready=True, may_grow=False, nodes=[NODE])
        self.fault = None
        self.wakes = 0

    def start(self):
        pass

    def wake(self, job_id=None):
        self.wakes += 1

    def watch(self, job_id):
        pass


class ServedApi:
    """`http` sends the token that may do everything."""

    token, read_token = TOKEN, READ_TOKEN

    def __init__(self, app, backend, url, http, loop):
        self.app, self.backend, self.url, self.http, self._loop = app, backend, url, http, loop
        self.store, self.storage, self.scheduler = backend.store, backend.storage, backend.scheduler
        self.home = backend.settings.home

    def submit(self, **changes):
        """The id of a new queued job, whose config is `CONFIG` with these keys changed."""
        response = self.http.post("/v1/jobs", json=CONFIG | changes)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def start(self, job_id=None, devices=1, running=True):
        """Begin the next attempt of a queued job, by default of a new one."""
        job_id = job_id or self.submit()
        claim = self.store.attempts.begin(job_id, devices, "starting", "cpu")
        assert claim, "the job is not queued"
        attempt = Attempt(self, claim)
        if claim.attempt:
            kept = self.store.checkpoints.of(job_id)
            keep = (kept[-1].attempt, kept[-1].events) if kept else None
            self.store.events.rewind(job_id, claim.attempt, keep)
            self.store.attempts.restored(claim, kept[-1].at if kept else None)
        if running:
            self.store.attempts.running(claim, f"running on {devices} cpu devices")
        self.notify(job_id)
        return attempt

    def notify(self, job_id):
        self.call_on_loop(self.backend.changes.notify, job_id)

    def call_on_loop(self, function, *arguments):
        self._loop.call_soon_threadsafe(function, *arguments)

    def stored_files(self):
        root = self.storage.local_path("")
        return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


class Attempt:
    """Stores what a running job would send, and wakes its long polls."""

    def __init__(self, api, claim):
        self.api, self.store, self.claim = api, api.store, claim
        self.id, self.number = claim.job_id, claim.attempt
        self.path = f"/v1/jobs/{self.id}"
        self._media = Counter()
        self._events, self._lines, self._checkpoints = Counter(), Counter(), 0

    def log(self, logged, rank=0):
        """Store `Logged` events."""
        logged = list(logged)
        self.store.events.append(self.id, self.number, rank, [pack(self._events[rank], logged)])
        self._events[rank] += len(logged)
        self.api.notify(self.id)

    def log_losses(self, values, first=0, rank=0):
        self.log((Logged(i, value) for i, value in enumerate(values, first)), rank)

    def print(self, *lines, rank=0):
        batch = LogBatch(self._lines[rank], clock.now(), list(lines))
        self.store.logs.append(self.id, self.number, rank, [batch])
        self._lines[rank] += len(lines)
        self.api.notify(self.id)

    def show(self, name, iteration, content, caption="", rank=0):
        """Store an image for bytes, and a text for a string."""
        kind, data = ("text", content.encode()) if isinstance(content, str) else ("image", content)
        at = At(0, iteration, rank, operation=Operation.TRAINING)
        item = Media(self._media[rank], name, kind, at, clock.now(), data, caption)
        self.store.media.append(self.id, self.number, rank, [item])
        self._media[rank] += 1

    def progress(self, iteration, total, epoch=0, eta_seconds=None, **more):
        at = At(epoch, iteration, operation=Operation.TRAINING)
        self.store.attempts.report(
            self.claim, Progress(at, (iteration + 1) / total, total, **more), eta_seconds
        )

    def checkpoint(
        self, iteration, model=b"weights", best=False, metrics=None, keep_last=10, epoch=0
    ):
        folder = layout.checkpoint(self.id, iteration, self.number, self._checkpoints)
        self._checkpoints += 1
        contents = {MODEL_FILE: model, "state.safetensors": b"state"}
        files = [self._put(f"{folder}/{name}", name, data) for name, data in contents.items()]
        events = [self._events[rank] for rank in range(max(self._events, default=0) + 1)]
        stored = StoredCheckpoint(
            iteration, epoch, self.number, folder, files, events, best, metrics or {}, clock.now()
        )
        self.store.checkpoints.add(self.id, stored, keep_last, None)
        return stored

    def artifact(self, name, data):
        info = self._put(layout.artifact(self.id, hashlib.sha256(data).hexdigest()), name, data)
        others = [file for file in self.store.files.of(self.id, "artifacts") if file.name != name]
        self.store.files.put_artifacts(self.id, self.number, [*others, info])

    def finish(self, reason="finished", **values):
        self.end(State.SUCCEEDED, reason, **values)

    def fail(self, message="it broke", **details):
        self.end(State.FAILED, message, Failure(message=message, **details))

    def end(self, state, reason="", failure=None, **values):
        """With `State.QUEUED`, the job waits for another `start`, or pauses if it was asked to."""
        self.store.attempts.end(self.id, self.number, Ending(state, reason, failure, values=values))
        self.api.notify(self.id)

    def _put(self, path, name, data):
        with self.api.storage.draft() as (file, draft):
            file.write(data)
            file.close()
            self.api.storage.publish(draft, path)
        return FileInfo(name, len(data), hashlib.sha256(data).hexdigest())


@contextmanager
def serve_api(home, **settings):
    """Serve in a thread. `settings` are those of `Settings`, such as `database_url` and `port`."""
    settings = Settings(
        **{"home": home, "port": 0, "read_token": READ_TOKEN}
        | {"database_url": None, "storage_url": None}
        | settings
    )
    with closing(Database(settings.database)) as database:
        upgrade(database)
        storage = Storage(settings.storage)
        backend = Backend(settings, TOKEN, Store(database), storage, FakeScheduler())
        with _serve(backend) as api:
            yield api


@contextmanager
def _serve(backend):
    app = create_app(backend)
    config = uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=5)
    server = uvicorn.Server(config)
    listener = socket.create_server(("127.0.0.1", backend.settings.port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_until_complete, args=[server.serve([listener])])
    thread.start()
    try:
        until(lambda: server.started)
        headers = {"Authorization": f"Bearer {TOKEN}"}
        # Plain HTTP, so there is no need to spend time loading certificates.
        options = {"timeout": 60, "trust_env": False, "verify": False}
        with httpx.Client(base_url=url, headers=headers, **options) as http:
            yield ServedApi(app, backend, url, http, loop)
    finally:
        loop.call_soon_threadsafe(backend.changes.close)
        server.should_exit = True
        thread.join()
        loop.close()
        listener.close()


def problem(response, status):
    """The problem document of a refusal, which must have this status."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert document["status"] == status
    assert document["title"]
    assert document["detail"]
    return document


def mistakes(response):
    """The message for each field of a 422."""
    return {error["field"]: error["message"] for error in problem(response, 422)["errors"]}


def at_once(calls):
    """The results of `calls`, each run in a thread of its own and all released together."""
    gate = threading.Barrier(len(calls))

    def run(call):
        gate.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def raise_(error):
    """A stand-in for any function, which raises `error`."""

    def raising(*_, **__):
        raise error

    return raising
