"""HTTP requests, tried again where they fail on the way, and their errors."""

import itertools
import secrets
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from trainshed_client.address import Address, Finder
from trainshed_client.errors import (
    Conflict,
    Invalid,
    NotFound,
    Refused,
    TrainshedError,
    Unauthorized,
    Unreachable,
)

CONNECT_SECONDS = 5

Model = TypeVar("Model", bound=BaseModel)

_PASSING = (429, 502, 503, 504)
_REFUSALS: dict[int, type[Refused]] = {
    401: Unauthorized,
    403: Unauthorized,
    404: NotFound,
    409: Conflict,
    422: Invalid,
}


class Transport:
    """Every request that goes through here must be safe to repeat."""

    def __init__(self, finder: Finder, timeout: float, retries: int) -> None:
        self.finder = finder
        self.was_answered = False
        """Whether the service has ever answered, so that a silence is an outage."""
        self._timeout = timeout
        self._retries = retries
        self._pools: dict[str, httpx.Client] = {}

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        *,
        body: Callable[[], bytes | Iterable[bytes]] | None = None,
        headers: Mapping[str, str] | None = None,
        read: Callable[[httpx.Response], object] = httpx.Response.read,
        retry: bool = True,
    ) -> httpx.Response:
        """Each try calls `body` and `read`, and reads `headers`. None in `query` is left out."""
        query = {key: value for key, value in (query or {}).items() if value is not None}
        seconds = self._timeout + (query.get("wait") or 0)
        timeout = httpx.Timeout(seconds, connect=min(CONNECT_SECONDS, seconds))
        repeated = False
        for tries in itertools.count():
            address = self.finder.find()
            token = {"Authorization": f"Bearer {address.token}"} if address.token else {}
            try:
                with self._pool(address).stream(
                    method,
                    address.url + path,
                    params=query,
                    content=body() if body else None,
                    headers={**token, **(headers or {})},
                    timeout=timeout,
                ) as response:
                    if response.is_success:
                        read(response)
                        self.was_answered = True
                        return response
                    problem = _problem(response, address)
                if response.status_code not in _PASSING:
                    raise _REFUSALS.get(response.status_code, Refused)(problem, repeated)
                cause = f"the service at {address.url} is not available: {problem['detail']}"
                repeated = True
            except httpx.RequestError as error:
                why = str(error).rstrip(".") or type(error).__name__
                cause = f"cannot reach the service at {address.url}: {why}. {self.finder.remedy}"
                repeated |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            if not retry or tries >= self._retries:
                break
            time.sleep(min(0.1 * 2**tries, 5))
        raise Unreachable(cause)

    def call(
        self,
        model: type[Model],
        *request: Any,
        json: Mapping[str, Any] | bytes | None = None,
        **options: Any,
    ) -> Model:
        """A `request` whose answer is a `model`. `json` is its body, as values or encoded."""
        if json is not None:
            body = json if isinstance(json, bytes) else to_json(json)
            headers = {"Content-Type": "application/json", **options.get("headers", {})}
            options |= {"body": lambda: body, "headers": headers}
        response = self.request(*request, **options)
        try:
            return model.model_validate_json(response.content)
        except ValidationError as error:
            raise TrainshedError(
                f"cannot read the answer of {self.finder.find().url}. "
                "Check that it is a Trainshed service, and of this client's version"
            ) from error

    def delete(self, path: str) -> None:
        try:
            self.request("DELETE", path)
        except NotFound as error:
            if not error.repeated:
                raise

    def download(self, path: str, query: Mapping[str, Any], target: Path) -> Path:
        """The file appears whole or not at all. A new try goes on where the last one broke off."""
        if target.exists() and not target.is_file():  # The draft would replace a pipe or a device.
            raise Invalid.of({"": f"{target} is not a regular file; give the path of one"})
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".trainshed-{secrets.token_hex(8)}.part")
        # Ranges count the bytes as they are sent, so no proxy may compress them.
        headers = {"Accept-Encoding": "identity"}

        def save(response: httpx.Response) -> None:
            with draft.open("ab" if response.status_code == 206 else "wb") as file:
                try:
                    file.writelines(response.iter_bytes())
                finally:
                    if etag := response.headers.get("etag"):
                        headers.update({"Range": f"bytes={file.tell()}-", "If-Range": etag})

        try:
            self.request("GET", path, query, headers=headers, read=save)
            return draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _pool(self, address: Address) -> httpx.Client:
        if address.url not in self._pools:
            # Plain HTTP needs no certificates, and loading them takes longer than a request.
            is_plain = address.url.startswith("http:")
            verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else True
            # With a transport of its own, httpx ignores the proxy variables.
            direct = httpx.HTTPTransport(verify=verify) if address.is_loopback else None
            try:
                self._pools[address.url] = httpx.Client(verify=verify, transport=direct)
            except (ImportError, ValueError, httpx.InvalidURL) as error:
                raise TrainshedError(f"cannot use the proxy variables: {error}") from None
        return self._pools[address.url]


def path_of(kind: str, its_id: str, below: str = "") -> str:
    if not its_id.strip("."):  # In a URL, it would name another route.
        raise Invalid.of({kind: f'"{its_id}" is not the id of a {kind}'})
    return f"/v1/{kind}s/{quote(its_id, safe='')}/{below}".removesuffix("/")


def _problem(response: httpx.Response, address: Address) -> dict[str, Any]:
    """The answer's problem document; one is made up for an answer from a proxy or a stranger."""
    response.read()
    try:
        given = response.json()
    except ValueError:
        given = None
    status = response.status_code
    problem: dict[str, Any] = {
        "type": "about:blank",
        "title": response.reason_phrase,
        "detail": f"{address.url} answered {status} {response.reason_phrase}",
        **(given if isinstance(given, dict) else {}),
        "status": status,
    }
    if response.has_redirect_location:
        problem["detail"] = f"{address.url} redirects to {response.headers['location']}; use that"
    elif status == 401:
        fault = "does not accept this token" if address.token else "needs a token"
        problem["detail"] = (
            f"the service at {address.url} {fault}. Give yours to `trainshed login`, or set "
            "TRAINSHED_TOKEN. The service's own is in the file `token` in its home folder, unless "
            "it was started with one"
        )
    return problem
