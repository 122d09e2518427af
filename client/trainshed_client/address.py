"""Which service to call, and which token it may be sent."""

import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from trainshed_client import full_package
from trainshed_client.errors import Invalid, Unreachable
from trainshed_core.home import DEFAULT_HOME, Home


@dataclass(frozen=True)
class Address:
    url: str
    token: str | None = field(repr=False)

    @property
    def is_loopback(self) -> bool:
        host = httpx.URL(self.url).host
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


def local_home() -> Home:
    return Home(Path(os.environ.get("TRAINSHED_HOME") or DEFAULT_HOME).expanduser().absolute())


def save_login(url: str, token: str) -> None:
    home = local_home()
    home.create()
    home.login_file.touch(mode=0o600)
    home.login_file.write_text(f"{url}\n{token}\n")


class Finder:
    """Finds the service from the arguments, else the variables, a login or the home folder."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        source = "url" if url else "TRAINSHED_URL"
        url = url or os.environ.get("TRAINSHED_URL")
        self.home = local_home()
        login_url, _, login_token = (_read(self.home.login_file) or "").partition("\n")
        self.url = _checked_url(url or login_url, source) if url or login_url else None
        """The URL that was asked for or logged in to, if any."""
        token = token or os.environ.get("TRAINSHED_TOKEN")
        self._token = _checked_token(token or (login_token if self.url == login_url else None))
        self._is_login = not url

    def find(self) -> Address:
        """Reads the home folder anew each time, since a restarted service may have a new port."""
        own = _read(self.home.url_file)
        if own and _same_service(self.url or own, own) and self.home.is_held():
            token = self._token or _checked_token(_read(self.home.token_file))
            return Address(_checked_url(own, str(self.home.url_file)), token)
        if self.url is None:
            raise Unreachable(f"no service is running from {self.home.path}. {self.remedy}")
        return Address(self.url, self._token)

    @property
    def remedy(self) -> str:
        if self.url and self._is_login:
            return "Check that it is running, or leave it with `trainshed logout`"
        if self.url:
            return "Check the URL, and that the service is running"
        if not full_package.is_installed():
            needs = full_package.HOW_TO_INSTALL
            return (
                "Run `trainshed login URL`, or set TRAINSHED_URL and TRAINSHED_TOKEN. "
                f"A service of your own needs {needs}"
            )
        return "Start one with `trainshed serve`, or set TRAINSHED_URL and TRAINSHED_TOKEN"


def _read(file: Path) -> str | None:
    try:
        return file.read_text().strip()
    except OSError:
        return None


def _same_service(asked: str, own: str) -> bool:
    return asked.replace("://localhost:", "://127.0.0.1:", 1) == own.rstrip("/")


def _checked_url(text: str, source: str) -> str:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        # It is not quoted, because it may be a login link with the token in it.
        raise Invalid.of({source: "give the service's whole URL, such as http://host:8642"})
    return str(url.copy_with(query=None, fragment=None, userinfo=b"")).rstrip("/")


def _checked_token(token: str | None) -> str | None:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise Invalid.of({"TRAINSHED_TOKEN": "a token is one line of ASCII; copy it again"})
    return token or None
