"""The process of one rank in one attempt."""

import atexit
import faulthandler
import gc
import io
import os
import pdb
import socket
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack, structs

from trainshed.device.debugging import refuse_breakpoint
from trainshed.device.fence import enter_fence
from trainshed.device.packages import Packages
from trainshed.training.attempt import run_attempt
from trainshed_core.errors import JobError
from trainshed_core.frames import frame, read_frame
from trainshed_core.launch import Launch
from trainshed_core.lifeline import die_with_parent
from trainshed_core.protocol import AttemptSpec, Command, Link, Message

NICENESS = 10
_COMMAND = msgpack.Decoder(Command)


class SocketLink:
    """The `Link` to the device's actor."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._incoming = self._socket.makefile("rb")
        self._sending = threading.Lock()
        self.launch = msgpack.decode(read_frame(self._incoming) or b"", type=Launch)
        self._commands = deque(self.launch.commands)
        self._pid = os.getpid()

    def listen(self) -> None:
        """Start taking commands."""
        threading.Thread(target=self._listen, name="commands", daemon=True).start()

    def send(self, message: Message) -> None:
        if os.getpid() != self._pid:
            raise JobError(
                "a process that the job forked has returned into the training loop; "
                "end it with sys.exit(), or use multiprocessing"
            )
        data = frame(message)
        with self._sending:
            self._socket.sendall(data)

    def receive(self) -> Command | None:
        return self._commands.popleft() if self._commands else None

    def _listen(self) -> None:
        while body := read_frame(self._incoming):
            self._commands.append(_COMMAND.decode(body))


def _give_way() -> None:
    """Let the service answer first when it shares our cores. It needs little of them."""
    os.nice(NICENESS)
    with suppress(OSError):  # Where Linux shares cores out by session, only this one counts.
        Path("/proc/self/autogroup").write_text(str(NICENESS))


def run_rank(spec: AttemptSpec, link: Link) -> None:
    """Run one rank of a job of any kind. The last message sent is an `Outcome`."""
    run_attempt(spec, link)


def run_child(lifeline: int, output: int, link_fd: int, listen_fd: int | None = None) -> None:
    die_with_parent(lifeline)
    streams = [sys.stdout, sys.stderr]
    for stream in streams:
        os.dup2(output, stream.fileno())
    os.close(output)
    os.set_inheritable(link_fd, False)
    faulthandler.enable()
    _give_way()
    atexit._clear()  # The fork server's. The job's own run below.

    link = SocketLink(link_fd)
    if link.launch.fence:
        enter_fence(link.launch.fence)
    link.listen()
    spec = link.launch.spec
    if spec.rendezvous and listen_fd is not None:
        spec = structs.replace(
            spec, rendezvous=structs.replace(spec.rendezvous, listen_fd=listen_fd)
        )
    os.chdir(spec.work_dir)
    sys.argv = ["trainshed"]
    pdb.set_trace = refuse_breakpoint  # As PYTHONBREAKPOINT does for `breakpoint()`.
    os.environ.update(link.launch.variables)
    if link.launch.packages:
        Packages(Path(link.launch.packages)).activate()
    unbuffered = bool(link.launch.variables.get("PYTHONUNBUFFERED"))
    for stream in streams:
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True, write_through=unbuffered)
    run_rank(spec, link)

    # What an ordinary exit would do for the job's code, such as flushing files left open.
    atexit._run_exitfuncs()
    gc.collect()
    for stream in streams:
        with suppress(ValueError):  # The job's code may have closed it.
            stream.flush()
