"""What people use in place of Trainshed, each run in processes of its own.

A peer is a module that takes a task as JSON and writes its answer to a file. Its Ray is as quiet
as the service's, and on loopback. The peers meet at a loopback address too, but torch's TCPStore
listens on every interface while they run.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.options import RANKS, ROOT
from tests.support.hosts import Host
from trainshed_core.home import stored_token
from trainshed_service.scheduler import ray_settings

PATIENCE_SECONDS = 900
_TORCHRUN = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"]
_TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
# These suit a service that keeps its actors. They would slow Ray Train, which starts new ones.
_LEFT_AT_DEFAULT = (
    "RAY_enable_worker_prestart",
    *ray_settings.IDLE_TIMERS,
)


def run_peer(module: str, task: dict[str, Any], folder: Path, *, torchrun: bool = False) -> Any:
    return _run(module, task, folder, [[sys.executable, *(_TORCHRUN if torchrun else [])]])


def run_on_hosts(module: str, task: dict[str, Any], folder: Path, hosts: list[Host]) -> Any:
    """One rank in each host's network."""
    meeting = [f"MASTER_ADDR={hosts[0].address}", "MASTER_PORT=29500", f"WORLD_SIZE={len(hosts)}"]
    launchers = [
        [
            *("nsenter", f"--net=/proc/{host.process.pid}/ns/net", "env", *meeting),
            *(f"RANK={rank}", "GLOO_SOCKET_IFNAME=eth0", "OMP_NUM_THREADS=1", sys.executable),
        ]
        for rank, host in enumerate(hosts)
    ]
    return _run(module, task, folder, launchers)


def _run(module: str, task: dict[str, Any], folder: Path, launchers: list[list[str]]) -> Any:
    folder = Path(tempfile.mkdtemp(prefix="peer-", dir=folder))
    log = folder / "log"
    with log.open("w") as output:
        processes = [
            psutil.Popen(
                [*launcher, "-m", f"{__name__}.{module}", json.dumps(task)],
                cwd=folder,
                env=_environment(folder),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            for launcher in launchers
        ]
    try:
        for process in processes:
            if code := process.wait(PATIENCE_SECONDS):
                raise RuntimeError(f"{module} ended with {code}:\n{log.read_text()[-6000:]}")
    except BaseException:
        for process in filter(psutil.Process.is_running, processes):
            kill_all([*process.children(recursive=True), process])
        raise
    return json.loads((folder / "answer.json").read_text())


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def own_ray() -> Iterator[None]:
    """A Ray cluster for the length of the block, in a peer's process."""
    import ray

    # Not in the peer's folder: the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray-") as ray_dir:
        ray.init(address="local", num_cpus=RANKS, include_dashboard=False, _temp_dir=ray_dir)
        try:
            yield
        finally:
            started = psutil.Process().children(recursive=True)
            ray.shutdown()
            kill_all(started)  # Ray Train's controller can outlive its cluster.


def read_task() -> Any:
    return json.loads(sys.argv[1])


def write_answer(answer: Any, folder: Path = Path()) -> None:
    (folder / "answer.json").write_text(json.dumps(answer))


def _environment(folder: Path) -> dict[str, str]:
    stored_token(folder / "token")
    ray = ray_settings.quiet_variables(folder / "home")
    ray |= ray_settings.embedded_variables(folder / "token")
    return (
        {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
        | {name: value for name, value in ray.items() if name not in _LEFT_AT_DEFAULT}
        | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    )
