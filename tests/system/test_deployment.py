"""The files that deploy the service, as Compose reads them and as the docs give them."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from trainshed_service.settings import Settings

ROOT = Path(__file__).parents[2]
SECRETS = dict.fromkeys(("POSTGRES_PASSWORD", "RAY_AUTH_TOKEN", "TRAINSHED_TOKEN"), "secret")
STOP_SECONDS = Settings.model_fields["stop_timeout_seconds"].default


def compose(*files):
    if not (program := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not installed")
    options = [f"--file={ROOT / file}" for file in ("docker-compose.yml", *files)]
    command = [program, *options, f"--env-file={os.devnull}", "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env=SECRETS))["services"]


@pytest.mark.parametrize("files", [(), ("docker-compose.gpu.yml",)])
def test_compose_builds_each_image_once_and_stops_the_workers_last(files):
    services = compose(*files)
    del services["postgres"]
    builds = Counter(service["image"] for service in services.values() if "build" in service)
    assert builds == {service["image"]: 1 for service in services.values()}
    assert services["service"]["depends_on"].keys() >= {"worker", "ray-head"}
    assert services["worker"]["stop_grace_period"] == services["service"]["stop_grace_period"]


def test_compose_asks_a_gpu_host_for_no_number_of_cores():
    assert not compose("docker-compose.gpu.yml")["worker"].get("cpus")


def test_a_kubernetes_service_of_our_name_sets_no_port(monkeypatch):
    monkeypatch.setenv("TRAINSHED_PORT", "tcp://10.96.0.7:80")
    assert Settings().port == 8642
    monkeypatch.setenv("TRAINSHED_PORT", "9000")
    assert Settings().port == 9000


def test_the_documented_pod_suits_the_image():
    image = (ROOT / "Dockerfile").read_text()
    [manifest] = re.findall(
        r"```yaml\n(apiVersion.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S
    )
    pod = YAML(typ="safe").load(manifest)["spec"]["template"]["spec"]
    assert f"USER 1000:{pod['securityContext']['fsGroup']}" in image
    assert pod["terminationGracePeriodSeconds"] > STOP_SECONDS
    assert re.search(r"apt-get install .* wget", image)
