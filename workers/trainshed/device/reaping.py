"""Ends the processes that a job left behind, even those in a session of their own."""

import ctypes
import os
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Have Linux make this process the parent of every descendant whose own parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wait_for(pid: int) -> int:
    """The exit code of the child `pid`. Adopted processes that end meanwhile are reaped too."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            return os.waitstatus_to_exitcode(status)


def kill_descendants() -> None:
    """Return once this process has no child left."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            killed = False
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
                    killed = True
            if not killed:  # What is left runs as another user.
                return
            os.wait()
