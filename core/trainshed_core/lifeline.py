"""Ties a process, and all that it starts, to the life of whoever holds the other end of a pipe."""

import ctypes
import os
import select
import signal

_F_SETFL, _F_SETOWN, _F_SETSIG = 4, 8, 10


def die_with_parent(pipe: int) -> None:
    """Lead a new session whose processes Linux kills as soon as `pipe` loses its writer.

    Unlike a parent-death signal, that reaches grandchildren; unlike a watching thread, it works
    while they are stopped or stuck. Nothing may ever be written to the pipe.
    """
    if os.getsid(0) != os.getpid():
        os.setsid()
    signal_on_close(pipe, signal.SIGKILL)
    watcher = select.poll()
    watcher.register(pipe)
    if watcher.poll(0):  # The writer went before we were listening.
        os.killpg(0, signal.SIGKILL)


def signal_on_close(pipe: int, number: int) -> None:
    """Have Linux send this signal to the group that we lead, when `pipe` loses its writer."""
    # Through libc, since this package must import on systems that have no `fcntl` module.
    fcntl = ctypes.CDLL(None, use_errno=True).fcntl
    settings = {_F_SETOWN: -os.getpid(), _F_SETSIG: number, _F_SETFL: os.O_ASYNC}
    for command, value in settings.items():
        if fcntl(pipe, command, value) < 0:
            raise OSError(ctypes.get_errno(), "cannot tie this process to its parent")
