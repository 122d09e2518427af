"""Request bodies, read under a limit."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from anyio import to_thread
from fastapi import HTTPException, Request
from pydantic import BaseModel

from trainshed_core.config.parsing import MAX_CONFIG_BYTES, parse_with_lines
from trainshed_core.config.validation import validate
from trainshed_service.errors import TooLarge


async def body_chunks(request: Request, limit: int, remedy: str) -> AsyncIterator[bytes]:
    headers = request.headers
    if headers.get("content-type", "").lower().startswith("multipart/"):
        raise HTTPException(415, "send the file itself as the body, as `curl --data-binary` does")
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise HTTPException(415, "send the body without a Content-Encoding")
    too_large = TooLarge(f"the body is larger than {limit:,} bytes; {remedy}")
    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > limit:
            raise too_large
        yield chunk


@dataclass(frozen=True, eq=False)
class Document:
    """The dependency that gives a body of JSON or YAML, whatever its Content-Type, as a `model`.

    A body parameter of FastAPI's would take only JSON, and be read before the permission's check.
    """

    model: type[BaseModel]
    examples: dict[str, Any]
    limit: int = MAX_CONFIG_BYTES
    schema: Callable[..., dict[str, Any]] | None = None
    """Gives the JSON Schema for a `ref_template`, where it is not the model's own."""

    async def __call__(self, request: Request) -> Any:
        is_config = self.limit == MAX_CONFIG_BYTES
        remedy = "put large data in an upload" if is_config else "send a shorter one"
        body = b"".join([chunk async for chunk in body_chunks(request, self.limit, remedy)])
        return await to_thread.run_sync(self._read, body)

    def _read(self, body: bytes) -> Any:
        return validate(self.model, parse_with_lines(body).values)


class UncheckedDocument(Document):
    """Gives the body as `Parsed`, for a config that may inherit keys before it is checked."""

    def _read(self, body: bytes) -> Any:
        return parse_with_lines(body)
