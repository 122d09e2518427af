"""The home folder, through which a local client finds the service and its token."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from trainshed_core.errors import CannotStart
from trainshed_core.file_lock import FileLock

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

    @property
    def login_file(self) -> Path:
        """Holds the URL and the token of `trainshed login`, a line each."""
        return self.path / "login"

    @property
    def webhook_secret_file(self) -> Path:
        return self.path / "webhook-secret"

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Keep other services out, even those with another database."""
        lock = self.lock()
        if not lock.acquire(_PATIENCE_SECONDS):  # `is_held` takes it for an instant.
            where = f", on {host}," if (host := lock.other_host()) else ""
            raise CannotStart(
                f"Another service{where} already uses {self.path}. Give this one its own --home."
            )
        try:
            self.url_file.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def is_held(self) -> bool:
        """Whether a service runs from it on this machine.

        If not, anyone may listen at the URL in `url_file`, which must then get no token.
        """
        return self.lock().is_held_here()

    def lock(self) -> FileLock:
        return FileLock(self.path / "lock")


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
