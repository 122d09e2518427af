"""Answers that no model serialises: JSON that is ready to send, and files to download."""

import re
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from urllib.parse import quote

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

JSON_TYPE = "application/json"
BINARY_TYPE = "application/octet-stream"
PARQUET_TYPE = "application/vnd.apache.parquet"
CACHE_BYTES = 32 * 2**20

_ENTRY_BYTES = 1024


class RawJson(Response):
    """Bytes that are JSON already. The route names their type as its `response_model`."""

    media_type = JSON_TYPE


class BodyCache:
    """The newest answers as JSON, so that many viewers of one curve cost little more than one."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Hashable, bytes]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable, version: Hashable, make: Callable[[], BaseModel]) -> bytes:
        """Read `version` first: then a change while `make` runs can only cause one more miss."""
        with self._lock:
            if (entry := self._entries.get(key)) and entry[0] == version:
                self._entries.move_to_end(key)
                return entry[1]
        body = make().model_dump_json().encode()
        with self._lock:
            self._forget(key)
            self._entries[key] = version, body
            self._size += len(body) + _ENTRY_BYTES
            while self._size > CACHE_BYTES:
                self._forget(next(iter(self._entries)))
        return body

    def _forget(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= len(entry[1]) + _ENTRY_BYTES


def download(
    chunks: Iterator[bytes] | AsyncIterator[bytes],
    name: str,
    media_type: str,
    headers: dict[str, str] | None = None,
) -> Response:
    """A file that a browser saves and never shows, whatever its name and content."""
    plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    disposition = f'attachment; filename="{plain}"'
    if plain != name:
        disposition += f"; filename*=UTF-8''{quote(name, safe='')}"
    headers = {"Content-Disposition": disposition, **(headers or {})}
    return StreamingResponse(chunks, headers=headers, media_type=media_type)
