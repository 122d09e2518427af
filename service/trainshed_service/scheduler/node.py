"""`trainshed node`: keeps this machine in a Ray cluster."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from trainshed_core.home import stored_token
from trainshed_core.launch import node_folder
from trainshed_core.lifeline import die_with_parent
from trainshed_core.machine import usable_cpus
from trainshed_service.errors import RayLost
from trainshed_service.scheduler import ray_settings
from trainshed_service.settings import Settings

_DRAIN_SECONDS = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
_DEFAULTS = {
    # By default a node asks only once a minute whether the head still knows it.
    "RAY_raylet_liveness_self_check_interval_ms": "3000",
    _DRAIN_SECONDS: "60",  # How long a node that is told to stop lets its jobs checkpoint.
}
CHECK_SECONDS = 5


def start_node(
    options: list[str],
    environment: dict[str, str],
    before: Callable[[], None] | None = None,
    descriptors: tuple[int, ...] = (),
) -> subprocess.Popen[str]:
    """Run `ray start` until the node is up. Raises with Ray's own words if it never is."""
    process = subprocess.Popen(
        [sys.executable, "-Pum", "ray.scripts.scripts", "start", "--block", *options],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        preexec_fn=before,
        pass_fds=descriptors,
    )
    assert process.stdout is not None
    said: deque[str] = deque(maxlen=8)
    reader = threading.Thread(target=said.extend, args=(process.stdout,), daemon=True)
    reader.start()
    while process.poll() is None:
        if _raylet_sockets(process.pid):
            return process
        time.sleep(0.1)
    reader.join(1)
    raise RayLost("".join(list(said)))


def _raylet_sockets(parent: int) -> list[Path]:
    """The socket files through which workers reach the node, once it also listens on its port."""
    with suppress(psutil.Error):
        for child in psutil.Process(parent).children():
            if child.name() == "raylet" and any(
                c.status == psutil.CONN_LISTEN for c in child.net_connections()
            ):
                addresses = {str(connection.laddr) for connection in child.net_connections("unix")}
                return [Path(address) for address in addresses if address.startswith("/")]
    return []


def run_node(
    ray_address: str | None,
    *,
    head: bool,
    port: int,
    cpus: int | None,
    gpus: int | None,
    node_ip: str | None,
) -> int:
    """Run until interrupted. A node that has been up starts again whenever its Ray ends."""
    if head and not ray_settings.token_variables():
        token_file = ray_settings.default_token_file()
        token_file.parent.mkdir(mode=0o700, exist_ok=True)
        stored_token(token_file)
        print(f"Made Ray's token. Copy {token_file} to the same place on every other machine.")
    cpus = usable_cpus() if cpus is None else cpus
    chosen = {"num-cpus": cpus, "num-gpus": gpus, "node-ip-address": node_ip}
    options = [f"--{name}={value}" for name, value in chosen.items() if value is not None]
    if head:
        options += ["--head", f"--port={port}", "--include-dashboard=false"]
    else:
        options += [f"--address={ray_address}"]
    up = f"The Ray head listens on port {port}." if head else f"Joined Ray at {ray_address}."

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    has_been_up = False
    try:
        while True:
            try:
                _run_once(options, up)
                has_been_up = True
                print("Ray has ended on this machine; starting it again.", flush=True)
            except (RayLost, OSError) as error:
                print(f"Ray did not start:\n{error}", file=sys.stderr, flush=True)
                if not has_been_up:
                    return 1
            time.sleep(1)
    except KeyboardInterrupt:
        return 0


def _run_once(options: list[str], up: str) -> None:
    # Each time, since the private HOME that keeps Ray from calling out may have been removed.
    environment = (
        _DEFAULTS
        | Settings.other_variables()
        | ray_settings.token_variables()
        | ray_settings.quiet_variables(node_folder() / "ray-home")
    )
    theirs, lifeline = os.pipe()
    process = None
    try:
        process = start_node(options, environment, partial(die_with_parent, theirs), (theirs,))
        print(up, flush=True)
        # If a cleaner of temporary files removes these, Ray runs on but starts no more workers.
        sockets = _raylet_sockets(process.pid)
        while process.poll() is None and all(path.exists() for path in sockets):
            with suppress(subprocess.TimeoutExpired):
                process.wait(CHECK_SECONDS)
    finally:
        if process:  # Ray gives the head notice, and waits until the node's jobs have left.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(float(environment[_DRAIN_SECONDS]) + 10)
        os.close(lifeline)
        os.close(theirs)
