"""A head, two workers and the service on hosts of their own, started with Compose's commands."""

import secrets
import shutil
from contextlib import contextmanager
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from tests.support.hosts import Network, RemoteService, private_network
from tests.support.service import TOKEN, wait_until

COMPOSE = YAML(typ="safe").load(Path(__file__).parents[2] / "docker-compose.yml")["services"]
WORKERS = ("worker1", "worker2")


class Cluster:
    def __init__(self, network, own):
        self.network, self.own = network, own
        self.variables = {
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            # Ray's own patience with a lost node or head is long for a test.
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_timeout_ms": "2000",
            "RAY_health_check_failure_threshold": "4",
            "RAY_gcs_rpc_server_reconnect_timeout_s": "8",
        }
        self.start_head()
        wait_until(lambda: "listens" in network.hosts["ray-head"].log.read_text(), what=self.logs)
        for name in WORKERS:
            self.start_worker(name)
        self.service = RemoteService(self.start_service())

    def logs(self):
        return self.network.all_logs()

    def start(self, name, command, **more):
        return self.network.start(name, command, self.variables | self.own.get(name, {}) | more)

    def start_head(self):
        self.start("ray-head", COMPOSE["ray-head"]["command"])

    def start_worker(self, name):
        # Compose limits a worker's cores through its cgroup.
        self.start(name, [*COMPOSE["worker"]["command"], "--cpus", "1"])

    def start_service(self):
        return self.start("service", COMPOSE["service"]["command"], TRAINSHED_TOKEN=TOKEN)

    def processes_of(self, host):
        """Parents first."""
        return psutil.Process(host.process.pid).children(recursive=True)

    def command_of(self, host):
        return next(process for process in self.processes_of(host) if process.name() != "sh")

    def wait_whole(self):
        def usable():
            nodes = self.service.get("/v1/cluster")["nodes"]
            return sorted(node["address"] for node in nodes if not node["problem"])

        self.service.wait_ready(what=self.logs)
        addresses = [self.network.addresses[name] for name in WORKERS]
        wait_until(lambda: usable() == addresses, what=self.logs)

    def remove_rays_folder(self, host):
        """As a cleaner of temporary files would. Waits until the node has joined anew."""
        joined = host.log.read_text().count("Joined Ray")
        shutil.rmtree(host.path(self.network.private / "ray"), ignore_errors=True)
        wait_until(lambda: host.log.read_text().count("Joined Ray") > joined, what=self.logs)

    def worker_of(self, job_id, rank):
        nodes = {node["id"]: node["address"] for node in self.service.get("/v1/cluster")["nodes"]}
        address = nodes[self.service.devices(job_id)[rank]["node"]]
        return next(host for host in self.network.hosts.values() if host.address == address)

    def wait_for_devices(self, job_id, count):
        def runs():
            job = self.service.job(job_id)
            assert job["state"] != "failed", job["error"]
            return job["state"] == "running" and job["devices"] == count

        wait_until(runs, what=lambda: f"{self.service.job(job_id)}\n{self.logs()}")


@contextmanager
def start_cluster(logs, **own):
    """`own` are further variables for single hosts, by their names."""
    with private_network():
        network = Network(["ray-head", "service", *WORKERS], logs)
        try:
            yield Cluster(network, own)
        finally:
            network.close()
