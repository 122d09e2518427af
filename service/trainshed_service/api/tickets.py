"""Tickets: a browser downloads by a plain link, and the token still stays out of every URL."""

import secrets
import time
from collections import defaultdict, deque
from typing import NamedTuple
from urllib.parse import quote, unquote

from trainshed_service.api.callers import STRANGER, Caller

TICKET_SECONDS = 60
MAX_TICKETS = 1000
"""Only so many of a user's newest tickets are good."""


class _Grant(NamedTuple):
    path: str
    query: str
    expires: float
    maker: Caller


class Tickets:
    """For the event loop only."""

    def __init__(self) -> None:
        self._grants: dict[bytes, _Grant] = {}
        self._issued: defaultdict[str, deque[bytes]] = defaultdict(deque)

    def issue(self, target: str, maker: Caller) -> str:
        """`target`, a path with any query, as a URL that can be got once without a token."""
        path, _, query = quote(target, safe="/?&=%+:,").partition("?")
        ticket, theirs = secrets.token_urlsafe(24), self._issued[maker.name]
        theirs.append(ticket.encode())
        if len(theirs) > MAX_TICKETS:
            self._grants.pop(theirs.popleft(), None)
        expires = time.monotonic() + TICKET_SECONDS
        self._grants[ticket.encode()] = _Grant(unquote(path), unquote(query), expires, maker)
        return f"{path}?{query}{'&' if query else ''}ticket={ticket}"

    def redeem(self, ticket: bytes, path: str, query: bytes) -> Caller:
        """Who made the ticket, if it is unused and for this URL. Otherwise `STRANGER`."""
        grant = self._grants.pop(ticket, None)
        if grant is None or time.monotonic() >= grant.expires:
            return STRANGER
        return grant.maker if (grant.path, grant.query) == (path, unquote(query)) else STRANGER
