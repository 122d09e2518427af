"""What every request passes first: the token check, before it is routed or its body is read."""

import time

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainshed_core.errors import Problem
from trainshed_service.api.callers import STRANGER, identify
from trainshed_service.api.dependencies import Api
from trainshed_service.api.problems import problem_response
from trainshed_service.errors import Unavailable

_HEADERS = {
    b"x-content-type-options": b"nosniff",
    b"x-frame-options": b"DENY",
    b"referrer-policy": b"no-referrer",
    b"cross-origin-resource-policy": b"same-origin",
}
_DATA_HEADERS = _HEADERS | {
    b"cache-control": b"no-store",
    b"content-security-policy": b"default-src 'none'; frame-ancestors 'none'",
}


def needs_token(path: str) -> bool:
    return path.startswith(("/v1/", "/metrics")) and path != "/v1/schema"


class Guard:
    """Finds who is calling, adds the security headers and counts requests."""

    def __init__(self, app: ASGIApp, api: Api) -> None:
        self._app = app
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        guarded = needs_token(path)
        started = time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = dict(message["headers"])
                defaults = _DATA_HEADERS if guarded else _HEADERS
                added = [header for header in defaults.items() if header[0] not in own]
                message["headers"] = [*message["headers"], *added]
                seconds = time.perf_counter() - started
                self._api.metrics.observe(scope, message["status"], seconds)
            await send(message)

        refusal = None
        if guarded:
            try:
                refusal = await self._authenticate(scope, path) or _tidy_query(scope)
            except Unavailable:  # Without the database's address, since this may be anybody.
                refusal = problem_response(503, "the token cannot be checked just now; try again")
        await (refusal or self._app)(scope, receive, send_with_headers)

    async def _authenticate(self, scope: Scope, path: str) -> Response | None:
        """Set `request.user`, or give the 401. What the caller may do is each route's to say."""
        header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        scheme, _, token = header.partition(b" ")
        caller = STRANGER
        if scheme.lower() == b"bearer":
            caller = await identify(self._api.backend, token.strip())
        query, found, ticket = scope["query_string"].rpartition(b"ticket=")
        if found and query[-1:] in (b"", b"&") and scope["method"] in ("GET", "HEAD"):
            scope["query_string"] = query[:-1]
            maker = self._api.tickets.redeem(ticket, path, query[:-1])
            if not caller.role:  # Its maker's token may have been revoked since.
                caller = await identify(self._api.backend, maker.token)
            if not caller.role:
                return _unauthorized("this link has been used or has expired; ask for a new one")
        if not caller.role:
            what = "the token is wrong, revoked or expired" if token else "this call needs a token"
            return _unauthorized(f"{what}; send yours as `Authorization: Bearer TOKEN`")
        scope["user"] = caller
        return None


def _unauthorized(detail: str) -> Response:
    return problem_response(401, detail, headers={"WWW-Authenticate": "Bearer"})


def _tidy_query(scope: Scope) -> Response | None:
    """Drop empty parameters, which templates leave for "any"; refuse NUL, as PostgreSQL would."""
    kept = []
    for pair in scope["query_string"].split(b"&"):
        name, equals, value = pair.partition(b"=")
        if b"%00" in pair:
            problem = Problem(name.decode("latin-1"), "holds a NUL character; remove it")
            return problem_response(422, str(problem), [problem])
        if value or not equals:
            kept.append(pair)
    scope["query_string"] = b"&".join(kept)
    return None
