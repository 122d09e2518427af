"""Messages over a stream socket: a length, then MessagePack."""

from asyncio import IncompleteReadError, StreamReader
from typing import IO

from msgspec import msgpack

_LENGTH_BYTES = 4


def frame(message: object) -> bytes:
    body = msgpack.encode(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def read_frame(stream: IO[bytes]) -> bytes | None:
    """The next body, or None when the other side has gone."""
    size = int.from_bytes(stream.read(_LENGTH_BYTES))
    body = stream.read(size)
    return body if 0 < size == len(body) else None


async def next_frame(stream: StreamReader) -> bytes | None:
    """The next body, or None when the other side has gone."""
    try:
        return await stream.readexactly(int.from_bytes(await stream.readexactly(_LENGTH_BYTES)))
    except (IncompleteReadError, ConnectionError):
        return None
