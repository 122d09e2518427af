"""The real service, watched gently: whoever polls it takes time from the cores under test."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from benchmarks.options import RANKS
from tests.support.service import ENDED, Service

Json = dict[str, Any]
PATIENCE_SECONDS = 600
FOREVER = 10**9
"""The iterations of a job that runs until it is cancelled."""


class BenchService(Service):
    """With a new home, SQLite and its own Ray. Ready once it is entered."""

    def __init__(self, folder: Path, cpus: int = RANKS) -> None:
        super().__init__(tempfile.mkdtemp(prefix="home-", dir=folder), cpus=cpus)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:  # `with` would not stop a service that never got ready.
            self.stop()
            raise
        return self

    def watch(self, job_id: str, every_seconds: float) -> Iterator[Json]:
        """The job, again and again, until it has succeeded. Raises if it ends otherwise."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            job = self.job(job_id)
            if job["state"] in ENDED and job["state"] != "succeeded":
                raise RuntimeError(f"the job is {job['state']}: {job['error'] or job['reason']}")
            yield job
            if job["state"] == "succeeded":
                return
            time.sleep(every_seconds)
        raise TimeoutError(f"the job is still {job['state']}: {job['reason']}")

    def finish(self, job_id: str, every_seconds: float = 0.5) -> Json:
        *_, job = self.watch(job_id, every_seconds)
        return job

    def first_update(self, job_id: str, attempt: int = 0) -> Json:
        """Rank 0's first loss event in that attempt, as soon as it is stored."""
        query = {"name": "loss", "rank": 0, "attempt": attempt, "limit": 1, "wait": 10}
        for _ in self.watch(job_id, 0.01):
            if events := self.get(f"/v1/jobs/{job_id}/events", **query)["events"]:
                return dict(events[0])
        raise RuntimeError(f"the job ended with no update in attempt {attempt}")

    @contextmanager
    def training(self, config: Json) -> Iterator[str]:
        """The id of a job that has made an update, and goes on until the block ends."""
        job_id = self.submit(config | {"iterations": FOREVER})
        self.first_update(job_id)
        yield job_id
        self.call("POST", f"/v1/jobs/{job_id}/cancel")


def seconds_of(timestamp: str) -> float:
    """An API's time on the scale of `time.time()`."""
    return datetime.fromisoformat(timestamp).timestamp()
