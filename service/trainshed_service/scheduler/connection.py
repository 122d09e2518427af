"""Starts the service's own Ray, or joins a cluster."""

import logging
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from trainshed_core.home import stored_token
from trainshed_core.launch import REAL_HOME
from trainshed_core.machine import usable_cpus
from trainshed_service.errors import RayLost
from trainshed_service.scheduler import ray_private, ray_settings
from trainshed_service.scheduler.node import start_node
from trainshed_service.settings import Settings

OBJECT_STORE_BYTES = 256 * 2**20
"""Only chunks of files pass through Ray's object store. Shared memory is better left to jobs."""
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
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
        variables["RAY_TMPDIR"] = str(ray_dir.parent)  # Ray keeps its files in `ray` below it.
    os.environ.update(variables)
    # Ray puts the current folder first on its workers' path, where any file could hide a module.
    with _for_ray_alone(), chdir(ray_dir):
        try:
            if settings.ray_address:
                _join(settings.ray_address, ray_dir)
            else:
                _start(settings.cpus or usable_cpus())
        except Exception as error:
            what = f"reach Ray at {settings.ray_address}" if settings.ray_address else "start Ray"
            raise RayLost(f"cannot {what}: {str(error).strip()}") from None


@contextmanager
def _for_ray_alone() -> Iterator[None]:
    """Hide libpq's variables from the processes that Ray starts; then go back to the real HOME."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("PG")}
    yield
    os.environ.update(hidden, HOME=os.environ[REAL_HOME])


def _start(cpus: int) -> None:
    import ray

    ray_private.skip_helper_processes()
    ray.init(
        address="local",
        num_cpus=cpus,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        **_QUIET,
    )


def _join(address: str, ray_dir: Path) -> None:
    """A driver needs a Ray node on its own machine. Where there is none, add one with no cores."""
    import ray

    address = ray_private.canonical_address(address)
    host, _, port = address.rpartition(":")
    # Ray would take most of a minute to say that nothing listens there.
    socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    here, temp_dir = ray.util.get_node_ip_address(address), None
    if not ray_private.has_local_node(address, here):
        temp_dir = str(ray_dir)
        options = ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={OBJECT_STORE_BYTES}"]
        options += [f"--address={address}", f"--temp-dir={ray_dir}"]
        _own_node.append(start_node(options, dict(os.environ)))
    ray_private.init_on_node(here, temp_dir, address=address, **_QUIET)
