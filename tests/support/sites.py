"""A service to do harm to: on one machine, or on a cluster. It is only ever our own."""

import ctypes
import os
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.cluster import WORKERS, start_cluster
from tests.support.service import Service, alive, wait_until
from trainshed.device.node import ABANDONED_SECONDS

CLONE_NEWNS = 0x20000
DISK_SIZE = "192m"
SLOW_STORAGE = """
import os, time

def fsync(descriptor, fsync=os.fsync):
    if os.path.exists({flag!r}) and "/storage/" in os.readlink(f"/proc/self/fd/{{descriptor}}"):
        time.sleep(0.4)
    fsync(descriptor)

os.fsync = fsync
"""
"""As `sitecustomize`, it slows each write to the storage for as long as the flag's file exists."""


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


class OneMachine:
    def __init__(self, service, slow_flag=None):
        self.service, self.slow_flag = service, slow_flag
        self.storage = service.home / "storage"
        self.disks = [service.home]
        self.node_folders = [service.home / "node"]

    def processes(self):
        """The service first, its scheduler second."""
        return self.service.processes()

    def process(self, device, key):
        return next((p for p in self.processes() if p.pid == device[key]), None)

    def mount_tables(self):
        """A process for each machine's view of the storage."""
        return [os.getpid()]

    def restart_service(self, number):
        self.service.stop(number)
        self.service.start()

    def assert_idle(self):
        service = self.service
        wait_until(lambda: [d["state"] for d in service.devices()] == ["idle", "idle"])
        for device in service.devices():
            for child in psutil.Process(device["actor_pid"]).children(recursive=True):
                assert child.ppid() == device["actor_pid"]
                assert "trainshed.device.forkserver" in child.cmdline()
        assert sum(p.name().startswith("ray::DeviceAct") for p in self.processes()) == 2


class SeveralNodes:
    def __init__(self, cluster, home, node_folders, slow_flag):
        self.cluster, self.service, self.slow_flag = cluster, cluster.service, slow_flag
        self.storage = home / "storage"
        self.disks = [home, *node_folders]
        self.node_folders = node_folders
        self.hosts = cluster.network.hosts

    def processes(self):
        service = self.cluster.command_of(self.hosts["service"])
        return [service, *service.children(recursive=True)]

    def worker(self, device):
        nodes = self.service.get("/v1/cluster")["nodes"]
        addresses = [node["address"] for node in nodes if node["id"] == device["node"]]
        return next((host for host in self.hosts.values() if host.address in addresses), None)

    def process(self, device, key):
        """Each host numbers its processes for itself."""
        host = self.worker(device)
        for process in self.cluster.processes_of(host) if host else ():
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if status.partition("NSpid:")[2].partition("\n")[0].split()[-1] == str(device[key]):
                    return process
        return None

    def mount_tables(self):
        return [self.cluster.processes_of(self.hosts[n])[0].pid for n in ("service", *WORKERS)]

    def restart_service(self, number):
        process = self.processes()[0]
        process.send_signal(number)
        wait_until(lambda: not alive(process))
        self.restart(self.hosts["service"], self.cluster.start_service)

    def restart(self, host, start):
        processes = self.cluster.processes_of(host) if host.process.poll() is None else []
        host.kill()
        wait_until(lambda: not any(map(alive, processes)))
        start()
        self.service.wait_ready(what=self.cluster.logs)

    def assert_idle(self):
        wait_until(lambda: not any(device["job"] for device in self.service.devices()))

    def let_an_hour_pass(self):
        """A node that has rebooted waits that long to remove its old attempts."""
        for folder in self.node_folders:
            for attempt in folder.glob("attempts/*"):
                os.utime(attempt, (time.time() - ABANDONED_SECONDS,) * 2)


@contextmanager
def small_disks(*names):
    """Folders of memory, mounted where only this process and its children see them."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNS):
        raise PermissionError("mounting disks of our own takes root")
    mount("--make-rprivate", "/")
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        for name in names:
            (Path(root) / name).mkdir()
            mount("-t", "tmpfs", "-o", f"size={DISK_SIZE}", "tmpfs", Path(root) / name)
            stack.callback(subprocess.run, ["umount", "--lazy", Path(root) / name])
        yield Path(root)


@contextmanager
def own_site(several_nodes):
    with small_disks("home", *WORKERS) as root:
        home, flag = root / "home", root / "slow"
        (root / "sitecustomize.py").write_text(SLOW_STORAGE.format(flag=str(flag)))
        variables = {"PYTHONPATH": str(root)}
        if not several_nodes:
            service = Service(home, variables)
            service.log = root / "service.log"
            with service:
                yield OneMachine(service, flag)
            return
        own = {name: variables | {"TRAINSHED_NODE_DIR": str(root / name)} for name in WORKERS}
        own["service"] = variables | {"TRAINSHED_HOME": str(home)}
        with start_cluster(root, **own) as cluster:
            cluster.wait_whole()
            yield SeveralNodes(cluster, home, [root / name for name in WORKERS], flag)


@contextmanager
def frozen(processes):
    def send(number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


@contextmanager
def filled(disk):
    filler = disk / "filler"
    try:
        with filler.open("wb", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(2**20))
        yield
    finally:
        filler.unlink(missing_ok=True)


@contextmanager
def covered(folder, pids, *options):
    """Mount something over `folder`, as these processes see it."""
    with ExitStack() as stack:
        for pid in pids:
            enter = ["nsenter", f"--target={pid}", "--mount", "--pid"]
            subprocess.run([*enter, "mount", *options, folder], check=True)
            stack.callback(subprocess.run, [*enter, "umount", "--lazy", folder], check=True)
        yield
