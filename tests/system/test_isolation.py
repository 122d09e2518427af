"""The embedded service keeps to this machine, and leaves nothing behind."""

import ipaddress
import json
import signal
import socket
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.hosts import private_network, run
from tests.support.runs import listener, stateful_config
from tests.support.service import Service, alive, wait_until


def packets_sent():
    links = json.loads(subprocess.check_output(["ip", "-json", "-stats", "link", "show", "out"]))
    return links[0]["stats64"]["tx"]["packets"]


def is_loopback(address):
    parsed = ipaddress.ip_address(address.ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def start_busy_job(service):
    """Gives all the service's processes, a job's own child among them."""
    job_id = service.submit(stateful_config(service, listener("Fault", action="spawn")))
    service.wait(job_id, "running")
    wait_until(lambda: any(process.name() == "sleep" for process in service.processes()))
    return service.processes()


def with_all_of_rays_processes(folder):
    """The variables for a service whose Ray no longer lets us skip its API server."""
    (folder / "sitecustomize.py").write_text(
        "from trainshed_service.scheduler import ray_private\n"
        "ray_private.skip_helper_processes = lambda: None\n"
    )
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    ("ending", "whole_ray"),
    [
        pytest.param(signal.SIGTERM, True, id="stopped"),
        pytest.param(signal.SIGKILL, False, id="killed"),
    ],
)
def test_it_stays_on_loopback_and_no_process_outlives_it(tmp_path, ending, whole_ray):
    variables = with_all_of_rays_processes(tmp_path) if whole_ray else {}
    with private_network():
        # A default route to a dead end, on which any packet for elsewhere is counted.
        Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
        run("ip link add out type veth peer name dead-end && ip link set dead-end up")
        run("ip addr add 10.78.0.2/24 dev out && ip link set out up")
        run("ip route add default via 10.78.0.1")

        with Service(tmp_path, variables, stop_timeout_seconds=1) as service:
            processes = start_busy_job(service)
            sockets = [connection for p in processes for connection in p.net_connections()]
            scripts = {Path(word).name for p in processes for word in p.cmdline()}
            service.stop(ending)

        helpers = {"monitor.py", "log_monitor.py", "dashboard.py"}
        assert scripts & helpers == (helpers if whole_ray else set())
        assert sum(connection.status == psutil.CONN_LISTEN for connection in sockets) > 5
        assert [c for c in sockets if not is_loopback(c.laddr)] == []
        wait_until(lambda: not any(map(alive, processes)), 10, lambda: [*filter(alive, processes)])
        assert packets_sent() == 0

        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.sendto(b"the counter works", ("10.78.0.1", 9))
        wait_until(packets_sent, 10)


def test_a_scheduler_that_dies_takes_its_ray_along_and_is_replaced(service):
    _api, scheduler, *below = service.processes()
    scheduler.kill()
    wait_until(lambda: not any(map(alive, below)), 10, lambda: [*filter(alive, below)])
    service.run(stateful_config(service, epochs=1))


def refusal(service):
    done = subprocess.run(
        service.command(), env=service.environment(), capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_a_second_service_on_one_database_is_refused(service, tmp_path):
    second = Service(tmp_path, database_url=f"sqlite:///{service.home}/trainshed.db")
    assert "Another service already uses" in refusal(second)
    assert service.http.get("/readyz").is_success


def test_a_port_in_use_is_named(service, tmp_path):
    port = service.settings["port"]
    assert f"port {port}: Address already in use" in refusal(Service(tmp_path, port=port))


def test_the_first_start_makes_a_private_token_that_stays_out_of_the_log(tmp_path):
    service = Service(tmp_path / "home", token=None)
    try:
        service.start(ready=False)
        token_file = service.home / "token"
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
        assert service.http.get("/v1/jobs").status_code == 401
        headers = {"Authorization": f"Bearer {token_file.read_text()}"}
        assert service.http.get("/v1/jobs", headers=headers).is_success
    finally:
        service.stop()
    assert token_file.read_text() not in service.log.read_text()
