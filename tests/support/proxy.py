"""nginx in front of a service, set up as the docs say."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.service import wait_until

DOCS = Path(__file__).parents[2] / "docs" / "deployment.md"
_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def nginx(folder, upstream):
    """Gives its URL."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("nginx is not installed")
    [location] = re.findall(r"```nginx\n(.*?)```", DOCS.read_text(), re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\nhttp { access_log off;\n"
        + "".join(f"{kind}_temp_path {kind};\n" for kind in _TEMPORARY)
        + f"server {{ listen 127.0.0.1:{port};\n"
        + location.replace("http://127.0.0.1:8642", upstream)
        + "} }"
    )
    with subprocess.Popen(
        [program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    ) as process:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
            assert process.poll() is None, (folder / "error.log").read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
