"""Posts endings to webhooks, from the API's process, so that no job ever waits for one.

httpx is imported where it is used, so that a service without webhooks starts no slower.
"""

import asyncio
import hmac
import logging
import ssl
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from trainshed_core.config.notify import Notify
from trainshed_core.config.problems import ConfigError
from trainshed_core.home import Home, stored_token
from trainshed_service.errors import DiskFull, Unavailable
from trainshed_service.settings import Settings
from trainshed_service.store.webhooks import Webhook, WebhookStore

logger = logging.getLogger(__name__)

PASS_SECONDS = 1
TRY_SECONDS = 10
FIRST_DELAY_SECONDS = 1
MAX_DELAY_SECONDS = 3600
MAX_TRIES = 36
"""With doubling delays, that is about a day."""
MAX_AT_ONCE = 64
STOP_SECONDS = 3
"""How long a service that stops goes on posting. What is left goes at its next start."""

_MAY_PASS = (408, 425, 429)
_NEVER_PROXIED = dict.fromkeys(["all://localhost", "all://127.0.0.1", "all://[::1]"])
_DEFAULT_PORTS = {"http": 80, "https": 443}


def is_listed(url: str, hosts: Collection[str]) -> bool:
    """Whether `hosts` has the URL's `host` or `host:port`, as read by the library that posts."""
    import httpx

    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        return False
    host = parsed.raw_host.decode()
    host = f"[{host}]" if ":" in host else host
    port = _DEFAULT_PORTS[parsed.scheme] if parsed.port is None else parsed.port
    return 0 < port < 2**16 and (host in hosts or f"{host}:{port}" in hosts)


def check_notify(notify: Notify | None, settings: Settings) -> None:
    if notify and not is_listed(notify.url, settings.webhook_hosts):
        listed = ", ".join(settings.webhook_hosts) or "none"
        raise ConfigError.at(
            "notify.url",
            f"the service may not post to this host; its operator lists those that it may in "
            f"TRAINSHED_WEBHOOK_HOSTS, which has {listed}",
        )


def signature(body: bytes, secret: str) -> str:
    return "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()


class _Failure(NamedTuple):
    why: str
    """It never holds the URL, which may be a secret."""
    may_pass: bool


class WebhookSender:
    def __init__(self, store: WebhookStore, settings: Settings) -> None:
        self._store = store
        self._hosts = settings.webhook_hosts
        self._secret = ""
        if self._hosts:
            file = Home(settings.home).webhook_secret_file
            self._secret = settings.webhook_secret or stored_token(file)
        self._sending: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Until it is cancelled."""
        while True:
            await self._start_due()
            await asyncio.sleep(PASS_SECONDS)

    async def finish(self) -> None:
        """Try what is due once more, since an embedded service stops as soon as its job ends."""
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                await self._start_due()
                await asyncio.gather(*self._sending.values(), return_exceptions=True)

    async def _start_due(self) -> None:
        if not self._hosts:
            return
        # Before the rows are read, or a row that a task is just removing might be sent again.
        self._sending = {key: task for key, task in self._sending.items() if not task.done()}
        with suppress(Unavailable):
            for webhook in await asyncio.to_thread(self._store.due, MAX_AT_ONCE):
                if webhook.id not in self._sending and len(self._sending) < MAX_AT_ONCE:
                    self._sending[webhook.id] = asyncio.create_task(self._deliver(webhook))

    async def _deliver(self, webhook: Webhook) -> None:
        failure = await self._post(webhook)
        while True:
            try:
                return await asyncio.to_thread(self._record, webhook, failure)
            except (Unavailable, DiskFull):
                await asyncio.sleep(PASS_SECONDS)

    def _record(self, webhook: Webhook, failure: _Failure | None) -> None:
        import httpx

        what = f"the webhook to {httpx.URL(webhook.url).host}"
        if failure is None:
            self._store.finish(webhook, f"{what} was delivered")
        elif failure.may_pass and webhook.tries + 1 < MAX_TRIES:
            delay = min(FIRST_DELAY_SECONDS * 2**webhook.tries, MAX_DELAY_SECONDS)
            note = None if webhook.tries else f"{what} will be tried again: {failure.why}"
            self._store.postpone(webhook, delay, note)
        else:
            logger.warning("%s for %s was given up: %s", what, webhook.subject, failure.why)
            self._store.finish(webhook, f"{what} was given up: {failure.why}")

    async def _post(self, webhook: Webhook) -> _Failure | None:
        import httpx

        if not is_listed(webhook.url, self._hosts):
            return _Failure("its host is no longer in TRAINSHED_WEBHOOK_HOSTS", False)
        body = webhook.body.encode()
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "trainshed",
            "X-Trainshed-Signature": signature(body, webhook.secret or self._secret),
        }
        try:
            verify = await asyncio.to_thread(_certificates)
            async with (
                asyncio.timeout(TRY_SECONDS),
                httpx.AsyncClient(
                    verify=verify, mounts=_NEVER_PROXIED, timeout=None, follow_redirects=False
                ) as client,
                # As a stream that is never read, so that the size of the answer does not matter.
                client.stream("POST", webhook.url, content=body, headers=headers) as response,
            ):
                status = response.status_code
        except TimeoutError:
            return _Failure(f"it did not answer in {TRY_SECONDS} s", True)
        except Exception as error:  # Proxy variables and certificates have errors of their own.
            return _Failure(f"it cannot be reached ({type(error).__name__})", True)
        if response.is_success:
            return None
        redirect = ", and no redirect is followed" if response.is_redirect else ""
        return _Failure(f"it answered {status}{redirect}", status >= 500 or status in _MAY_PASS)


@cache
def _certificates() -> ssl.SSLContext:
    import httpx

    return httpx.create_ssl_context()
