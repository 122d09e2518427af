"""The warm process of a device. It imports torch once, then forks a fresh child for each attempt.

It runs as `python -m trainshed.device.forkserver CONTROL LIFELINE`, two inherited descriptors. It
answers on the control socket with a line when it is ready, and two for each child: its pid, then
its exit code.
"""

import gc
import os
import socket
import sys
import traceback

from trainshed_core.lifeline import die_with_parent


def main(control_fd: int, lifeline: int) -> None:
    die_with_parent(lifeline)
    gc.disable()  # Imports make next to no garbage, and looking for it takes a fifth of their time.
    from trainshed.device.child import run_child
    from trainshed.training.preload import preload

    preload()
    gc.freeze()  # So that a child's collections neither scan nor copy these pages.
    gc.enable()
    control = socket.socket(fileno=control_fd)
    control.sendall(b"0\n")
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
        control.sendall(b"%d\n" % pid)
        control.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
