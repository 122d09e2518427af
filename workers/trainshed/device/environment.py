"""The environment variables and network interface that a job's process gets."""

import os
import re
import socket
from collections.abc import Iterable

import psutil

from trainshed_core.errors import JobError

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
