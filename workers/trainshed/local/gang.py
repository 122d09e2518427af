"""Runs rank 0 in this process, where a debugger is, and the other ranks in forks of it."""

import gc
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import psutil
import torch
from msgspec import msgpack

from trainshed.device.child import run_rank
from trainshed.local.results import Results
from trainshed_core.config.job import Devices
from trainshed_core.errors import JobError
from trainshed_core.frames import frame, read_frame
from trainshed_core.lifeline import die_with_parent
from trainshed_core.protocol import AttemptSpec, Failed, Message, Outcome

GRACE_SECONDS = 5
"""How long the other ranks get to end by themselves, once one has failed."""


class _Link:
    """Nobody sends commands to a local job."""

    def __init__(self, deliver: Callable[[Message], object]) -> None:
        self._deliver = deliver
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending:
            self._deliver(message)

    def receive(self) -> None:
        return None


def choose_devices(devices: Devices) -> list[str]:
    gpus = 0 if devices.kind == "cpu" else torch.cuda.device_count()
    if not gpus and devices.kind != "cuda":
        return ["cpu"] * devices.count
    if gpus < (devices.min_count or devices.count):
        raise JobError(
            f"devices: the job asks for {devices.count} GPUs, and torch finds {gpus} here. "
            "Add --set devices.count=1, or --set devices.kind=cpu"
        )
    return [f"cuda:{index}" for index in range(min(gpus, devices.count))]


def run_gang(specs: list[AttemptSpec], results: Results) -> tuple[int, Outcome, bool]:
    """The outcome that counts, its rank, and whether Ctrl-C was the cause."""
    others = [_OtherRank(spec, results) for spec in specs[1:]]
    interrupted = False

    def interrupt(*_: object) -> NoReturn:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    for other in others:
        other.start()
    handler = signal.signal(signal.SIGINT, interrupt)
    try:
        run_rank(specs[0], _Link(partial(results.add, 0)))
        own = results.outcomes[0]
        if not (isinstance(own, Failed) and not own.echo):
            for other in others:
                other.join(GRACE_SECONDS if isinstance(own, Failed) else None)
    finally:
        signal.signal(signal.SIGINT, handler)
        outcomes = dict(results.outcomes)
        for other in others:
            other.kill()
    failures = [(rank, x) for rank, x in outcomes.items() if isinstance(x, Failed)]
    rank, outcome = min(failures, key=lambda f: f[1].echo) if failures else (0, outcomes[0])
    return rank, outcome, interrupted


class _OtherRank(threading.Thread):
    """A forked rank, and the thread that reads its messages. Fork all before any is started."""

    def __init__(self, spec: AttemptSpec, results: Results) -> None:
        super().__init__(daemon=True)
        self._rank, self._results = spec.rank, results
        self._killed = threading.Event()
        self._socket, their_socket = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            os.close(self._lifeline)
            _run_forked(spec, their_socket, their_lifeline)
        their_socket.close()
        os.close(their_lifeline)

    def run(self) -> None:
        outcome: Outcome = Failed("the process ended without a word", retry=False)
        with self._socket, self._socket.makefile("rb") as stream, suppress(ConnectionError):
            while body := read_frame(stream):
                message = msgpack.decode(body, type=Message)
                if isinstance(message, Outcome):
                    outcome = message
                    break
                self._results.add(self._rank, message)
        self._results.add(self._rank, outcome)
        if isinstance(outcome, Failed) and not outcome.echo:
            threading.Thread(target=self._give_up, args=[outcome], daemon=True).start()

    def kill(self) -> None:
        self._killed.set()
        os.close(self._lifeline)
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)

    def _give_up(self, failed: Failed) -> None:
        """Rank 0 may be waiting for this rank where no signal reaches it."""
        if not self._killed.wait(GRACE_SECONDS):
            print(failed.traceback or "", end="", file=sys.stderr)
            print(f"failed: rank {self._rank}: {failed.message}", file=sys.stderr, flush=True)
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os._exit(1)


def _run_forked(spec: AttemptSpec, link: socket.socket, lifeline: int) -> NoReturn:
    try:
        die_with_parent(lifeline)
        # The keyboard is rank 0's. This rank waits for that at its next collective.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ["PYTHONBREAKPOINT"] = "0"
        outcomes: list[Message] = []

        def deliver(message: Message) -> None:
            if isinstance(message, Outcome):
                outcomes.append(message)
            else:
                link.sendall(frame(message))

        run_rank(spec, _Link(deliver))
        gc.collect()  # Which closes the files that job code has left open.
        sys.stdout.flush()
        link.sendall(frame(outcomes[0]))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
