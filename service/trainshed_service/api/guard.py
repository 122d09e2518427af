"""What every request passes first: the token check, before any of its body is read."""

import hmac
import time

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainshed_core.config.problems import Problem
from trainshed_core.schemas.service import Access
from trainshed_service.api.context import Context
from trainshed_service.api.problems import problem_response

ACCESS = "trainshed.access"
"""The key of the scope that holds what the caller may do."""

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
    """Checks tokens, adds the security headers and counts requests."""

    def __init__(self, app: ASGIApp, context: Context) -> None:
        self._app = app
        self._context = context
        backend = context.backend
        tokens: dict[Access, str | None] = {
            "read": backend.settings.read_token,
            "write": backend.token,
        }
        self._tokens = {access: token.encode() for access, token in tokens.items() if token}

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
                self._context.metrics.observe(scope, message["status"], seconds)
            await send(message)

        response = None
        if guarded:
            refusal = self._admit(scope, path) or _tidy_query(scope)
            response = refusal or await self._context.reader.answer_again(scope)
        await (response or self._app)(scope, receive, send_with_headers)

    def _admit(self, scope: Scope, path: str) -> Response | None:
        """Note what the caller may do, or give the answer that turns it away."""
        header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        scheme, _, token = header.partition(b" ")
        access: Access | None = None
        if scheme.lower() == b"bearer":
            for kind, expected in self._tokens.items():
                if hmac.compare_digest(token.strip(), expected):
                    access = kind
        query, found, ticket = scope["query_string"].rpartition(b"ticket=")
        if found and query[-1:] in (b"", b"&") and scope["method"] in ("GET", "HEAD"):
            scope["query_string"] = query[:-1]
            if self._context.tickets.redeem(ticket, path, query[:-1]):
                access = access or "read"
            elif not access:
                return _unauthorized("this link has been used or has expired; ask for a new one")
        if not access:
            what = "the token is wrong" if token else "this call needs a token"
            return _unauthorized(f"{what}; send the service's as `Authorization: Bearer TOKEN`")
        # A ticket changes nothing, and lets nobody read more than its maker can.
        if access == "read" and scope["method"] not in ("GET", "HEAD") and path != "/v1/tickets":
            return problem_response(
                403, "the read token may only GET; use the service's main token"
            )
        scope[ACCESS] = access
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
