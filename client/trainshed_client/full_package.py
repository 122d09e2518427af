"""What only the full package can do. `trainshed-client` holds no service and no workers."""

import os
import sys
from importlib.util import find_spec
from typing import NoReturn

from trainshed_client.errors import TrainshedError

SERVICE = [sys.executable, "-P", "-m", "trainshed_service"]
"""The service's command. -P keeps modules of the current folder from replacing ours."""
HOW_TO_INSTALL = (
    "the full package `trainshed`, which runs on Linux. Run `pip uninstall trainshed-client`, "
    "then `pip install` the repository's root, or its git URL without #subdirectory=client"
)


def is_installed() -> bool:
    return find_spec("trainshed_service") is not None


def require(what: str) -> None:
    """Raise unless the full package is there. `what` is the command that needs it."""
    if not is_installed():
        raise TrainshedError(f"{what} needs {HOW_TO_INSTALL}")


def become_service(command: str, arguments: list[str]) -> NoReturn:
    """Replace this process with a command of the service, which so gets its pid and signals."""
    require(f"`trainshed {command}`")
    os.execv(sys.executable, [*SERVICE, command, *arguments])
