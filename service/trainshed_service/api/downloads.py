"""Sends stored files, or a file made of parts of them, whole or by range."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple

from fastapi import HTTPException, Request, Response

from trainshed_core.storage import Storage
from trainshed_core.tensor_files import BadTensorFileError, Content, Span, chunks, size_of
from trainshed_service.api.replies import BINARY_TYPE, download
from trainshed_service.errors import NotFound

_OPEN_TRIES = 3
_ONE_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})", re.IGNORECASE)


class Download(NamedTuple):
    content: Content
    paths: Mapping[str, str]
    """For each file that `content` names, its place in the storage."""
    version: str
    """Changes whenever the content does."""
    save_as: str


def send(request: Request, storage: Storage, find: Callable[[], Download]) -> Response:
    """Files are opened before the answer begins, since a running job may replace them any time."""
    for _ in range(_OPEN_TRIES):
        with ExitStack() as stack:
            try:
                found = find()
                files = _open(storage, found, stack)
            except FileNotFoundError:
                continue
            except BadTensorFileError as error:
                raise NotFound(f"the checkpoint is damaged: {error}; name another") from None
            size, etag = size_of(found.content), f'"{found.version}"'
            part = _asked_part(request, size, etag)
            span = part or range(size)
            headers = {"Content-Length": str(len(span)), "ETag": etag, "Accept-Ranges": "bytes"}
            body = _body(storage, found, span, files, stack.pop_all())
            response = download(body, found.save_as, BINARY_TYPE, headers)
            if part:
                response.status_code = 206
                response.headers["Content-Range"] = f"bytes {part[0]}-{part[-1]}/{size}"
            return response
    raise NotFound("that is recorded, but a file of it is missing from the service's storage")


def read_stored(storage: Storage, paths: Mapping[str, str], span: Span) -> bytes:
    return (
        storage.read(paths[span.file], span.offset, span.offset + span.size) if span.size else b""
    )


def _open(storage: Storage, found: Download, stack: ExitStack) -> dict[str, BinaryIO]:
    """None of a bucket's shards: a connection that waits for its turn would time out.

    If one of those goes meanwhile, the answer breaks off, and a new request gets the newer model.
    """
    spans = [part for part in found.content if isinstance(part, Span)]
    paths = {span.file: found.paths[span.file] for span in spans}
    if len(spans) == 1 or all(map(storage.local_path, paths.values())):
        return {name: stack.enter_context(storage.open(path)) for name, path in paths.items()}
    return {}


def _body(
    storage: Storage, found: Download, wanted: range, files: dict[str, BinaryIO], stack: ExitStack
) -> Iterator[bytes]:
    def read(span: Span) -> bytes:
        if (file := files.get(span.file)) is None:
            return read_stored(storage, found.paths, span)
        if file.tell() != span.offset:
            file.seek(span.offset)
        return file.read(span.size)

    with stack:
        yield from chunks(found.content, read, wanted)


def _asked_part(request: Request, size: int, etag: str) -> range | None:
    """The bytes that `Range` asks for. None for the whole file, which any other `Range` may get.

    Starlette's `FileResponse` would serve only a local file, and only one that is still there.
    """
    asked = _ONE_RANGE.fullmatch(request.headers.get("range", ""))
    if not asked or not any(asked.groups()) or request.headers.get("if-range", etag) != etag:
        return None
    first, last = asked.groups()
    if first:
        part = range(int(first), min(int(last) + 1, size) if last else size)
    else:
        part = range(max(size - int(last), 0), size)
    if not part:
        detail = f"the range holds none of the file's {size:,} bytes"
        raise HTTPException(416, detail, {"Content-Range": f"bytes */{size}"})
    return part
