"""The warm process of a device. It imports torch once, then forks a fresh child for each attempt.

It runs as `python -m trainshed.device.forkserver CONTROL LIFELINE STACKS SIGNAL NODE_DIR`, where
the first three are inherited descriptors. It answers on CONTROL with a frame when it is ready, and
two for each child: its pid, then its exit code. SIGNAL has a child write its stacks to STACKS.
"""

import faulthandler
import gc
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from trainshed.device import reaping, startup
from trainshed.device.node import tidy
from trainshed_core.frames import frame
from trainshed_core.lifeline import die_with_parent, signal_on_close


def main(control_fd: int, lifeline: int, stacks: int, stack_signal: int, node: Path) -> None:
    die_with_parent(lifeline)
    gc.disable()  # Imports make next to no garbage, and looking for it takes a fifth of their time.
    with startup.recording() as consulted:
        from trainshed.device.child import run_child
        from trainshed.training.preload import preload

        preload()
    gc.freeze()  # So that a child's collections neither scan nor copy these pages.
    gc.enable()
    faulthandler.register(stack_signal, stacks)
    reaping.adopt_orphans()
    # From here on it outlives the actor by a moment, to clear up. It only needs waking for that.
    signal_on_close(lifeline, signal.SIGCONT)
    control = socket.socket(fileno=control_fd)
    with suppress(ConnectionError):
        control.sendall(frame(consulted))
        while descriptors := socket.recv_fds(control, 1, 4)[1]:
            if not (pid := os.fork()):
                try:
                    control.close()
                    os.close(lifeline)
                    run_child(*descriptors)
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            for descriptor in descriptors:
                os.close(descriptor)
            with suppress(ConnectionError):
                control.sendall(frame(pid))
            code = reaping.wait_for(pid)
            reaping.kill_descendants()
            control.sendall(frame(code))
    time.sleep(0.2)  # A dying actor closes its socket and its hold on a folder in either order.
    tidy(node)
    os._exit(0)


if __name__ == "__main__":
    control_fd, lifeline, stacks, stack_signal = map(int, sys.argv[1:5])
    main(control_fd, lifeline, stacks, stack_signal, Path(sys.argv[5]))
