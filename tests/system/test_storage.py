"""The service on other kinds of storage: S3, and a disk that fills up."""

import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.runs import listener, result, stateful_config, wait_for_iteration, weights
from tests.support.service import Service, wait_until


@pytest.fixture
def s3(tmp_path):
    """The variables that lead to an S3 server, whose one bucket is `tmp_path/s3/bucket`."""
    if not shutil.which("rclone"):
        pytest.skip("rclone, whose S3 server the test uses, is not installed")
    (tmp_path / "s3/bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", "key,secret", "--config", "/dev/null"]
    with subprocess.Popen(["rclone", "serve", "s3", *options, tmp_path / "s3"]) as server:
        try:
            wait_until(listens, 30)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": "key",
                "AWS_SECRET_ACCESS_KEY": "secret",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_job_on_s3_resumes_forks_and_is_deleted(s3, tmp_path):
    with Service(tmp_path / "home", s3, storage_url="s3://bucket/shed") as service:

        def config(**fault):
            return stateful_config(service, listener("Fault", **fault), listener("Ballast"))

        expected = result(service, service.submit(config()))
        job_id = service.submit(config(action="kill", iteration=34))
        assert result(service, job_id) == expected
        ballast = service.http.get(f"/v1/jobs/{job_id}/artifacts/ballast.bin").content
        assert ballast == bytes(range(256)) * 70_000
        service.run({"operation": "evaluation", "init_from": {"job": job_id}})

        stored = tmp_path / "s3/bucket/shed/jobs" / job_id
        assert files_in(stored)
        assert not (service.home / "storage").exists()
        service.call("DELETE", f"/v1/jobs/{job_id}")
        assert not files_in(stored)


class OnSmallDisk(Service):
    """Its folder `disk` is 40 MB of memory, which only its own processes see."""

    def command(self):
        mount = 'mkdir -p "$0" && mount -t tmpfs -o size=40m tmpfs "$0" && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", mount, self.home / "disk", *super().command()]


def test_a_full_disk_holds_the_queue_and_harms_nothing(tmp_path):
    if subprocess.run(["unshare", "--mount", sys.executable, "-c", ""]).returncode:
        pytest.skip("mounting a small disk takes root")
    disk, gate = tmp_path / "disk", tmp_path / "gate"
    places = {"storage_url": disk / "storage", "database_url": f"sqlite:///{disk}/trainshed.db"}
    with OnSmallDisk(tmp_path, **places) as service:

        def config(**fault):
            return stateful_config(service, listener("Fault", **fault))

        earlier = service.submit(config())
        expected = result(service, earlier)
        job_id = service.submit(config(action="dawdle", iteration=23, gate=str(gate)))
        queued = service.submit(config())
        wait_for_iteration(service, job_id, 23)

        filler = Path(f"/proc/{service.process.pid}/root{disk}/filler")
        with pytest.raises(OSError, match="No space left"):
            filler.write_bytes(bytes(50 * 2**20))
        gate.touch()
        wait_until(lambda: "the queue is held" in service.job(job_id)["reason"])
        assert "is full" in service.job(job_id)["reason"]
        assert "is full" in service.http.get("/readyz").json()["detail"]
        assert service.http.post("/v1/uploads?filename=a", content=bytes(2**24)).status_code == 507
        assert weights(service, earlier) == expected["model"]

        filler.unlink()
        assert result(service, job_id) == result(service, queued) == expected
        assert service.job(job_id)["restarts"] == service.job(queued)["attempt"] == 0
        assert result(service, earlier) == expected
