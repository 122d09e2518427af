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

import psutil

from trainshed_core.home import stored_token
from trainshed_core.launch import node_folder
from trainshed_core.lifeline import die_with_parent
from trainshed_service.errors import RayLost
from trainshed_service.scheduler import ray_settings
from trainshed_service.settings import Settings

_NOTICE_A_NEW_HEAD = {"RAY_raylet_liveness_self_check_interval_ms": "3000"}
"""By default a node asks only once a minute whether the head still knows it."""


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
        if _raylet_listens(process.pid):
            return process
        time.sleep(0.1)
    reader.join(1)
    raise RayLost("".join(list(said)))


def _raylet_listens(parent: int) -> bool:
    with suppress(psutil.Error):
        raylets = [child for child in psutil.Process(parent).children() if child.name() == "raylet"]
        return any(c.status == psutil.CONN_LISTEN for r in raylets for c in r.net_connections())
    return False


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
    environment = (
        _NOTICE_A_NEW_HEAD
        | Settings.other_variables()
        | ray_settings.token_variables()
        | ray_settings.quiet_variables(node_folder() / "ray-home")
    )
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
                _run_once(options, environment, up)
                has_been_up = True
                print("Ray has ended on this machine; starting it again.", flush=True)
            except RayLost as error:
                print(f"Ray did not start:\n{error}", file=sys.stderr, flush=True)
                if not has_been_up:
                    return 1
            time.sleep(1)
    except KeyboardInterrupt:
        return 0


def _run_once(options: list[str], environment: dict[str, str], up: str) -> None:
    theirs, lifeline = os.pipe()
    process = None
    try:
        process = start_node(options, environment, partial(die_with_parent, theirs), (theirs,))
        print(up, flush=True)
        process.wait()
    finally:
        if process:  # Given the chance, a node tells the head that it is leaving.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        os.close(lifeline)
        os.close(theirs)
