"""Each private name of Ray does what we use it for, and we get by without it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray

from trainshed_service.scheduler import ray_private, ray_settings

ON_OUR_OWN_RAY = """
import json, pathlib, sys
from trainshed_service.scheduler import connection, ray_private
from trainshed_service.settings import Settings

folder = pathlib.Path(sys.argv[1])
connection.connect(Settings(home=folder, cpus=3), folder / "ray")
import ray

address = ray.get_runtime_context().gcs_address
cpus = [free["CPU"] for free in ray_private.free_resources().values()]
node, draining = ray.get_runtime_context().get_node_id(), [ray_private.draining_nodes()]
ray.get(ray.util.placement_group([{"CPU": 1}]).ready())  # An idle node would leave at once.
ray._raylet.GcsClient(address=address).drain_node(node, 2, "preempted", 0)
draining.append(ray_private.draining_nodes() == [node])
print(json.dumps({
    "address": [address, ray_private.canonical_address("localhost:" + address.split(":")[1])],
    "local": [ray_private.has_local_node(address, ip) for ip in ("127.0.0.1", "127.0.0.2")],
    "draining": draining,
    "cpus": cpus,
}))
"""


@pytest.fixture
def short_folder():
    """Ray's sockets need a short path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        (Path(folder) / "ray").mkdir()
        yield folder


def test_they_answer_on_a_real_ray(short_folder):
    output = subprocess.check_output([sys.executable, "-c", ON_OUR_OWN_RAY, short_folder])
    answers = json.loads(output.splitlines()[-1])
    assert len(set(answers.pop("address"))) == 1
    assert answers == {"local": [True, False], "cpus": [3], "draining": [[], True]}


def test_each_has_a_way_out(monkeypatch):
    for name in ("_private.node", "_private.services", "_private.state", "_raylet"):
        monkeypatch.setitem(sys.modules, f"ray.{name}", None)
    ray_private.skip_helper_processes()
    assert ray_private.canonical_address("localhost:1") == "localhost:1"
    assert not ray_private.has_local_node("127.0.0.1:1", "127.0.0.1")
    assert ray_private.free_resources() == {}
    assert ray_private.draining_nodes() == []


def test_ray_chooses_the_node_if_it_no_longer_lets_us(monkeypatch):
    assert "_node_ip_address" in ray.init.__doc__
    assert "_temp_dir" in ray.init.__doc__
    joined = []
    monkeypatch.setattr(ray, "init", lambda address: joined.append(address))
    ray_private.init_on_node("127.0.0.1", None, address="127.0.0.1:1")
    assert joined == ["127.0.0.1:1"]


def test_our_private_home_keeps_ray_from_asking_which_cloud_it_is_on(monkeypatch, tmp_path):
    from ray._common.usage import usage_lib

    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(1))
    config = tmp_path / "ray_bootstrap_config.yaml"
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    usage_lib.get_cluster_config_to_report(config)
    assert asked == [1]
    assert ray_settings.quiet_variables(tmp_path)["HOME"] == str(tmp_path)
    usage_lib.get_cluster_config_to_report(config)
    assert asked == [1]


def test_no_ray_of_ours_kills_actors_for_the_memory_that_jobs_use(tmp_path):
    assert ray_settings.quiet_variables(tmp_path)["RAY_memory_monitor_refresh_ms"] == "0"
