"""What happens to answers on their way out: ETags, and compression."""

import hashlib

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainshed_service.api.replies import BINARY_TYPE, JSON_TYPE, PARQUET_TYPE

GZIP_FROM_BYTES = 4096

_LOOPBACK = ("127.0.0.1", "::1")


class ETags:
    """Tags the JSON of each route that declares a 304, and answers 304 to a caller who has it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start: Message | None = None

        async def send_tagged(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start" and _takes_etag(scope, message):
                start = message
                return
            if start:
                # Weak, since the gzipped body has it too.
                tag = f'"{hashlib.sha256(message["body"]).hexdigest()[:24]}"'
                headers = {"ETag": f"W/{tag}", "Cache-Control": "private, no-cache"}
                held = Headers(scope=scope).get("if-none-match", "")
                if held == "*" or tag in held:
                    return await Response(None, 304, headers)(scope, receive, send)
                MutableHeaders(scope=start).update(headers)
                await send(start)
            await send(message)

        await self._app(scope, receive, send_tagged)


def _takes_etag(scope: Scope, start: Message) -> bool:
    """JSON is never streamed, so its one body message holds all of it."""
    return (
        start["status"] == 200
        and 304 in getattr(scope.get("route"), "responses", ())
        and Headers(scope=start).get("content-type") == JSON_TYPE
    )


class Compression:
    """Gzips answers, but not the API's to this machine, where it would only slow training."""

    def __init__(self, app: ASGIApp) -> None:
        self._plain = app
        # A stored file is sent as it is, since `Range` counts its bytes.
        self._gzip = GZipMiddleware(
            app, GZIP_FROM_BYTES, 1, exclude_content_types=(BINARY_TYPE, PARQUET_TYPE)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        host, _ = scope.get("client") or ("", 0)
        # The dashboard's files have no user. They are gzipped anyway, for the sake of SSH tunnels.
        is_local_call = host in _LOOPBACK and "user" in scope
        await (self._plain if is_local_call else self._gzip)(scope, receive, send)
