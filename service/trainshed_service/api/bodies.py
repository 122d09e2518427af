"""Request bodies, read under a limit."""

from collections.abc import AsyncIterator

from fastapi import HTTPException, Request

from trainshed_core.config.parsing import MAX_CONFIG_BYTES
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


async def small_body(request: Request, limit: int = MAX_CONFIG_BYTES) -> bytes:
    """A config, or another JSON or YAML document, whatever Content-Type it came with."""
    remedy = "put large data in an upload" if limit == MAX_CONFIG_BYTES else "send a shorter one"
    chunks = body_chunks(request, limit, remedy)
    return b"".join([chunk async for chunk in chunks])
