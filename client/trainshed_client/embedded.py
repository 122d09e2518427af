"""A service for the length of a command, where none is configured or running.

The service stops when its stdin ends. That stdin is a named pipe in the home folder, which each
command that uses the service holds open. So the service outlives none of them, even if they are
killed, and the first one to finish does not take it away from the others.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainshed_client import full_package
from trainshed_client.address import Finder
from trainshed_client.client import Client
from trainshed_client.errors import Unreachable
from trainshed_core.home import Home
from trainshed_core.locks import locked

START_SECONDS = 120
STOP_SECONDS = 90
_SHOWN_LOG_LINES = 15


class EmbeddedService:
    """One command's hold on the home folder's embedded service.

    If it is `lazy`, a service that it starts runs no Ray and no job until somebody submits one.
    """

    def __init__(self, home: Home, lazy: bool = False) -> None:
        self._home = home
        self._lazy = lazy
        self._pipe = home.path / "embedded.pipe"
        self._log = home.path / "embedded.log"
        self._lock = home.path / "embedded.lock"
        self._writer: int | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_held(self) -> bool:
        """False where the service was started in another way, and stays."""
        return self._writer is not None

    @property
    def has_run_before(self) -> bool:
        """Whether the home folder has ever had an embedded service."""
        return self._log.exists()

    @property
    def runs_no_jobs(self) -> bool:
        return self._lazy and self._process is not None

    def take(self, is_healthy: Callable[[], bool], on_start: Callable[[], object]) -> None:
        self._home.create()
        with locked(self._lock):
            if (lock := self._home.lock()).is_held_elsewhere():
                raise Unreachable(
                    f"a service on {lock.other_host()} uses {self._home.path}; run the command "
                    "there, set TRAINSHED_URL, or set TRAINSHED_HOME to a folder of this machine"
                )
            if self._has_holders():
                self._writer = self._open_writer()
            else:  # The service of a command that was killed may still be stopping.
                _wait_for(self._has_stopped, STOP_SECONDS)
            if not _wait_for(lambda: self._is_up(is_healthy, on_start), START_SECONDS):
                raise Unreachable(
                    f"a service uses {self._home.path} but has not answered in {START_SECONDS} s; "
                    "stop it, or set TRAINSHED_HOME to another folder"
                )

    def release(self) -> None:
        """Let go. The last holder waits for the service to end."""
        if self._writer is None:
            return
        with locked(self._lock):
            os.close(self._writer)
            self._writer = None
            if not self._has_holders():
                _wait_for(self._has_stopped, STOP_SECONDS)

    def check(self) -> None:
        """Raise if the service has died, since nobody will start it again."""
        if self.is_held and self._has_stopped():
            raise self._failure("the embedded service has stopped")

    def _is_up(self, is_healthy: Callable[[], bool], on_start: Callable[[], object]) -> bool:
        if not self.is_held and not self._home.is_held():
            on_start()
            self._start()
        if self.is_held and self._has_stopped():
            raise self._failure("the embedded service could not start")
        return is_healthy()

    def _start(self) -> None:
        self._pipe.unlink(missing_ok=True)
        os.mkfifo(self._pipe, 0o600)
        self._log.touch(0o600)
        settings = {
            "TRAINSHED_HOME": str(self._home.path),
            "TRAINSHED_HOST": "127.0.0.1",
            "TRAINSHED_PORT": "0",
            "TRAINSHED_STOP_WITH_STDIN": "1",
            "TRAINSHED_LAZY_SCHEDULER": str(self._lazy),
        }
        with self._reading() as reader, self._log.open("wb") as log:
            self._writer = self._open_writer()
            os.set_blocking(reader, True)
            self._process = subprocess.Popen(
                full_package.SERVICE,
                env=os.environ | settings,
                stdin=reader,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the command, which first cancels its job.
            )

    def _has_stopped(self) -> bool:
        if self._process:
            return self._process.poll() is not None
        if (writer := self._open_writer()) is not None:
            os.close(writer)
        return writer is None

    def _open_writer(self) -> int | None:
        """None if nothing reads the pipe."""
        try:
            return os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return None

    def _has_holders(self) -> bool:
        try:
            with self._reading() as reader:
                return bool(os.read(reader, 1))
        except BlockingIOError:  # Only a pipe with a writer makes its reader wait.
            return True
        except FileNotFoundError:
            return False

    @contextmanager
    def _reading(self) -> Iterator[int]:
        reader = os.open(self._pipe, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield reader
        finally:
            os.close(reader)

    def _failure(self, what: str) -> Unreachable:
        lines = self._log.read_text(errors="replace").splitlines()[-_SHOWN_LOG_LINES:]
        return Unreachable("\n  ".join([f"{what}. The end of {self._log}:", *lines]))


@contextmanager
def any_service(
    client: Client, on_start: Callable[[], object], lazy: bool
) -> Iterator[EmbeddedService]:
    """Gives `client`, made with no arguments, a service to call.

    A `lazy` one is only for the jobs of earlier embedded ones. Any other home folder is empty, or
    is that of a `trainshed serve` whose database and storage are not known here.
    """
    finder = Finder()
    embedded = EmbeddedService(finder.home, lazy)
    try:
        may_start = finder.url is None and full_package.is_installed()
        if may_start and (embedded.has_run_before or not lazy):
            embedded.take(client.healthy, on_start)
        yield embedded
    finally:
        client.close()
        embedded.release()


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True
