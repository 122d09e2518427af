"""Starts the service's own Ray, or joins a cluster."""

import logging
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from trainshed_core.home import stored_token
from trainshed_core.launch import REAL_HOME
from trainshed_service.errors import RayLost
from trainshed_service.scheduler import ray_settings
from trainshed_service.scheduler.node import start_node
from trainshed_service.settings import Settings

OBJECT_STORE_BYTES = 256 * 2**20
"""Only chunks of files pass through Ray's object store. Shared memory is better left to jobs."""
_own_node: list[subprocess.Popen[str]] = []


def connect(settings: Settings, ray_dir: Path) -> None:
    """Call it on the main thread: a Ray that a thread has started dies with that thread."""
    variables = ray_settings.quiet_variables(ray_dir / "home")
    if settings.ray_address:
        variables |= ray_settings.token_variables()
    else:
        stored_token(ray_dir / "token")
        os.environ.pop("RAY_AUTH_TOKEN", None)
        variables |= ray_settings.embedded_variables(ray_dir / "token")
    os.environ.update(variables)
    # Ray puts the current folder first on its workers' path, where any file could hide a module.
    with _for_ray_alone(), chdir(ray_dir):
        try:
            if settings.ray_address:
                _join(settings.ray_address, ray_dir)
            else:
                _start(settings.cpus, ray_dir)
        except Exception as error:
            what = f"reach Ray at {settings.ray_address}" if settings.ray_address else "start Ray"
            raise RayLost(f"cannot {what}: {str(error).strip()}") from None


@contextmanager
def _for_ray_alone() -> Iterator[None]:
    """Hide libpq's variables from the processes that Ray starts; then go back to the real HOME."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("PG")}
    yield
    os.environ.update(hidden, HOME=os.environ[REAL_HOME])


def _start(cpus: int | None, ray_dir: Path) -> None:
    import ray
    from ray._private.node import Node

    # A Ray of one node has no use for these three processes, which take a third of its start-up
    # and for which `ray.init` has no switch.
    for starter in ("start_monitor", "start_log_monitor", "start_api_server"):
        setattr(Node, starter, lambda node, **_: setattr(node, "_webui_url", ""))
    ray.init(
        address="local",
        num_cpus=cpus,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=str(ray_dir),
    )


def _join(address: str, ray_dir: Path) -> None:
    """A driver needs a Ray node on its own machine. Where there is none, add one with no cores."""
    import ray
    from ray._private.services import canonicalize_bootstrap_address, get_node_ip_address
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    address = canonicalize_bootstrap_address(address) or address
    host, _, port = address.rpartition(":")
    # Ray would take most of a minute to say that nothing listens there.
    socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    here = get_node_ip_address(address)
    local = [
        node.node_manager_address
        for node in GcsClient(address=address).get_all_node_info(timeout=10).values()
        if node.state == node.ALIVE
        and node.node_manager_address == here
        and node.resources_total.keys() & {"CPU", "GPU", "node:__internal_head__"}
        and Path(node.raylet_socket_name).is_socket()
    ]
    if not local:
        options = ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={OBJECT_STORE_BYTES}"]
        options += [f"--address={address}", f"--temp-dir={ray_dir}"]
        _own_node.append(start_node(options, dict(os.environ)))
    ray.init(
        address=address,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _node_ip_address=here,
        _temp_dir=None if local else str(ray_dir),
    )
