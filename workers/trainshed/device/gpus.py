"""Whether torch can use the GPUs that Ray counts on a node."""

import socket
import subprocess
import sys

from trainshed.device.environment import harmless_variables

PROBE_SECONDS = 120
_PROBE = """
import sys, torch

if not torch.backends.cuda.is_built():
    sys.exit(f"torch {torch.__version__} was built without CUDA")
try:
    torch.cuda.init()
except Exception as error:
    sys.exit(str(error))
for index in range(torch.cuda.device_count()):
    try:  # Only running a kernel shows that this build has code for the GPU.
        torch.ones(2, device=f"cuda:{index}").sum().item()
    except torch.OutOfMemoryError:
        pass  # It is busy now, which says nothing of later.
    except Exception as error:
        if "out of memory" not in str(error) and "busy" not in str(error):
            sys.exit(f"GPU {index}: {str(error).splitlines()[0]}")
"""


def probe_gpus() -> str | None:
    """Why torch cannot use this node's GPUs, or None if it can use them all.

    It asks in a new process, which holds no GPU memory afterwards and may crash.
    """
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-Wignore", "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=harmless_variables(),
            timeout=PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        cause = f"it did not answer within {PROBE_SECONDS} s"
    else:
        if probe.returncode == 0:
            return None
        said = " ".join(probe.stderr.decode(errors="replace").split())
        cause = said[-500:] or f"it ended with code {probe.returncode}"
    return (
        f"torch cannot use the GPUs of {socket.gethostname()} ({cause}); install a torch that "
        "suits them and their driver, or hide a faulty one with CUDA_VISIBLE_DEVICES"
    )
