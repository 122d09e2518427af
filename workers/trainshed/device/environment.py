"""The environment variables and network interface that a job's process gets."""

import os
import re
import socket
from collections.abc import Iterable

import psutil

from trainshed_core.errors import JobError

HASH_SEED = "0"
"""One for all ranks, attempts and jobs, so that a `set` of strings always has the same order."""

_OURS = re.compile(r"TRAINSHED_|RAY_")
_SECRET_NAME = re.compile(
    r"^PG[A-Z]+$|(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|KEY|APIKEY|DSN)(_|$)",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]*@")


def harmless_variables() -> dict[str, str]:
    """This process's variables, less those of Trainshed and Ray and all that look like secrets."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (_OURS.match(name) or _SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value))
    }


def default_variables(cpus: int) -> dict[str, str]:
    """What a fork server starts with, and so a job that sets no variable of its own."""
    return harmless_variables() | {
        "OMP_NUM_THREADS": str(cpus),
        "PYTHONBREAKPOINT": "trainshed.device.debugging.refuse_breakpoint",
        "PYTHONHASHSEED": HASH_SEED,
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }


def search_path(*parts: str | None) -> str:
    """A value for PATH or PYTHONPATH, from the parts that are set."""
    return os.pathsep.join(filter(None, parts))


def read_secrets(names: Iterable[str]) -> dict[str, str]:
    for name in names:
        if _OURS.match(name):
            raise JobError(f"environment.secrets: {name} belongs to the service, not to jobs")
        if name not in os.environ:
            raise JobError(
                f"environment.secrets: {name} is not set on {socket.gethostname()}; "
                "set it where `trainshed serve` or `trainshed node` starts"
            )
    return {name: os.environ[name] for name in names}


def interface_variables(address: str) -> dict[str, str]:
    """Point gloo and NCCL at the interface that has `address`, unless the operator chose one.

    Left alone, gloo follows the hostname, which often leads to loopback.
    """
    return {
        variable: os.environ.get(variable, interface)
        for interface, addresses in psutil.net_if_addrs().items()
        if any(entry.address == address for entry in addresses)
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    }
