"""The home folder, through which a local client finds the service and its token."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO
from urllib.parse import quote

from trainshed_core.errors import CannotStart

DEFAULT_HOME = Path.home() / ".trainshed"
DEFAULT_PORT = 8642
_PATIENCE_SECONDS = 0.5


@dataclass(frozen=True)
class Home:
    path: Path

    @property
    def token_file(self) -> Path:
        return self.path / "token"

    @property
    def url_file(self) -> Path:
        """Holds the service's URL while it runs, and after it was killed."""
        return self.path / "url"

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Keep other services out, even those with another database."""
        with self._lock_file.open("w") as file:
            give_up = time.monotonic() + _PATIENCE_SECONDS
            while not _try_lock(file, shared=False):  # `is_held` takes it for an instant.
                if time.monotonic() >= give_up:
                    raise CannotStart(
                        f"Another service already uses {self.path}. Give this one its own --home."
                    )
                time.sleep(0.01)
            self.url_file.unlink(missing_ok=True)
            yield

    def is_held(self) -> bool:
        """Whether a service runs from it. If not, anyone may listen at the URL in `url_file`."""
        try:
            with self._lock_file.open() as file:
                return not _try_lock(file, shared=True)
        except OSError:
            return False

    @property
    def _lock_file(self) -> Path:
        return self.path / "lock"


def _try_lock(file: TextIO, shared: bool) -> bool:
    import fcntl  # Here, since the client imports this module on Windows too.

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def stored_token(file: Path) -> str:
    """The token in `file`, made at the first call and readable by its owner alone."""
    file.touch(mode=0o600)
    token = file.read_text().strip()
    if not token:
        token = secrets.token_hex(32)
        file.write_text(token)
    return token


def login_link(url: str, token: str) -> str:
    """A browser keeps the part after `#` to itself, so the token reaches no server's log."""
    return f"{url}/#token={quote(token, safe='')}"
