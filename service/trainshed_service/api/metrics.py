"""What Prometheus scrapes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.types import Scope

from trainshed_core.at import Operation
from trainshed_core.schemas.jobs import ACTIVE
from trainshed_service.backend import Backend
from trainshed_service.errors import Unavailable
from trainshed_service.store.job_list import JobFilter

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)
_METHODS = ("GET", "HEAD", "POST", "PATCH", "DELETE")
_MAX_JOBS = 1000


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._requests = Histogram(
            "trainshed_http_request_seconds",
            "The time until an answer begins.",
            ["method", "route", "status"],
            buckets=_BUCKETS,
            registry=self._registry,
        )

    def observe(self, scope: Scope, status: int, seconds: float) -> None:
        # No label is of the caller's choosing, so that nobody can make their number grow.
        method = scope["method"] if scope["method"] in _METHODS else "other"
        route = getattr(scope.get("route"), "path", "other")
        self._requests.labels(method, route, status).observe(seconds)

    def render(self, backend: Backend) -> bytes:
        """It blocks on the database, and does without it where that is down."""
        return generate_latest(_Snapshot(backend)) + generate_latest(self._registry)


@dataclass(frozen=True)
class _Snapshot:
    backend: Backend

    def collect(self) -> Iterator[GaugeMetricFamily]:
        cluster = self.backend.scheduler.cluster
        yield _gauge("ready", "Whether a job can start without delay.", cluster.ready)
        yield _gauge("nodes", "The cluster's nodes.", len(cluster.nodes))
        yield _gauge("cpus", "The cluster's cores.", sum(node.cpus for node in cluster.nodes))
        yield _gauge("gpus", "The cluster's GPUs.", sum(node.gpus for node in cluster.nodes))
        devices = Counter((device.kind, device.state) for device in cluster.devices)
        yield _gauges("devices", "The devices that are leased.", ["kind", "state"], devices)
        try:
            jobs = list(self._jobs())
        except Unavailable:
            jobs = []
        yield _gauge("database_up", "Whether the database answers.", bool(jobs))
        yield from jobs

    def _jobs(self) -> Iterator[GaugeMetricFamily]:
        store = self.backend.store.jobs
        counts = store.counts()
        yield _gauges("jobs", "Jobs by state.", ["state"], {(s,): n for s, n in counts.items()})
        active = store.page(JobFilter(ACTIVE), limit=_MAX_JOBS).jobs
        # Prometheus keeps the label `job` for itself.
        for name, text, values in (
            ("iteration", "last update", [job.at.iteration if job.at else None for job in active]),
            ("progress", "share that is done", [job.progress for job in active]),
            ("restarts", "restarts after failures", [job.restarts for job in active]),
            (
                "loss",
                "latest loss",
                [j.latest.get(Operation.TRAINING, {}).get("loss") for j in active],
            ),
        ):
            samples = zip(((job.id,) for job in active), values, strict=True)
            yield _gauges(f"job_{name}", f"A running job's {text}.", ["job_id"], dict(samples))


def _gauge(name: str, text: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"trainshed_{name}", text, value)


def _gauges(
    name: str, text: str, labels: list[str], samples: Mapping[Any, float | None]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"trainshed_{name}", text, labels=labels)
    for key, value in samples.items():
        if value is not None:
            family.add_metric(key, value)
    return family
