import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import NODE, problem
from trainshed_core.schemas.cluster import Cluster, Device


def test_readiness_follows_the_cluster(api, stranger, monkeypatch):
    assert stranger.get("/readyz").json() == {"status": "ready"}
    warming = Cluster(ready=False, reason="Ray is starting", may_grow=False)
    monkeypatch.setattr(api.scheduler, "cluster", warming)
    assert problem(stranger.get("/readyz"), 503)["detail"] == "Ray is starting"
    assert stranger.get("/healthz").json() == {"status": "alive"}
    assert Cluster(**api.http.get("/v1/cluster").json()) == warming


def test_a_service_that_cannot_recover_is_not_healthy(api, stranger, monkeypatch):
    monkeypatch.setattr(api.scheduler, "fault", "cannot start Ray")
    assert problem(stranger.get("/healthz"), 503)["detail"] == "cannot start Ray"


def test_metrics_count_jobs_devices_and_requests(api, monkeypatch):
    job = api.start()
    job.log_losses([0.25])
    job.progress(4, total=10)
    device = Device(id="d", node=NODE.id, kind="cpu", cpus=1, state="busy", job=job.id)
    cluster = Cluster(ready=True, may_grow=False, nodes=[NODE], devices=[device])
    monkeypatch.setattr(api.scheduler, "cluster", cluster)
    api.http.get(job.path)
    api.http.get("/v1/made-up")
    text = api.http.get("/metrics").text
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["trainshed_jobs", "running"] == samples["trainshed_devices", "cpu", "busy"] == 1
    assert samples["trainshed_job_loss", job.id] == 0.25
    assert samples["trainshed_job_progress", job.id] == 0.5
    assert samples["trainshed_http_request_seconds_count", "GET", "/v1/jobs/{job_id}", "200"] == 1
    assert "made-up" not in text


def test_the_app_loads_nothing_heavy():
    heavy = "{'torch', 'ray', 'pyarrow', 'alembic'}"
    code = f"import sys, trainshed_service.app; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
