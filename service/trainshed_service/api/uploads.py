"""Uploads: files that configs name by their hash."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated

from anyio import CancelScope, to_thread
from fastapi import APIRouter, Path, Query, Request

from trainshed_core.config.uploads import UPLOAD_PREFIX
from trainshed_core.schemas.jobs import Upload
from trainshed_core.schemas.service import Columns, Role
from trainshed_service import columns, housekeeping, layout
from trainshed_service.api.bodies import body_chunks
from trainshed_service.api.dependencies import Api, ForMembers, ForViewers
from trainshed_service.api.openapi import BINARY_BODY
from trainshed_service.backend import Backend
from trainshed_service.errors import Forbidden, NotFound

MAX_NAME_BYTES = 200
_BATCH_BYTES = 4 * 2**20
_UNNAMED = "upload"
_NO_UPLOAD = "there is no such upload; send the file to POST /v1/uploads"
_SHA256 = re.compile("[0-9a-f]{64}")

router = APIRouter(prefix="/v1/uploads", tags=["files"])
Sha256 = Annotated[str, Path(description="The file's SHA-256, in hex.")]


@router.post("", status_code=201, openapi_extra=BINARY_BODY)
async def upload_file(
    api: ForMembers,
    request: Request,
    filename: Annotated[
        str,
        Query(
            max_length=4096,
            description="The name that the job sees. A `.py` file is imported by it.",
            examples=["train.csv"],
        ),
    ] = _UNNAMED,
) -> Upload:
    """Store the body as a file. One that no job uses is removed after a day."""
    limit = api.backend.settings.max_upload_bytes
    chunks = body_chunks(request, limit, "name the file by a path or URL that the workers can read")
    draft = _Draft(api.backend, api.caller.name)
    try:
        await _copy(chunks, draft)
        return await to_thread.run_sync(draft.publish, safe_name(filename))
    finally:
        with CancelScope(shield=True):
            await to_thread.run_sync(draft.close)


@router.get("/{sha256}")
async def get_upload(
    api: ForViewers,
    sha256: Sha256,
    filename: Annotated[
        str | None,
        Query(max_length=4096, description="The name that jobs submitted from now on see."),
    ] = None,
) -> Upload:
    """Whether a file is there already, so that it need not be sent again.

    If it is, this counts as sending it: it is kept for another day, under `filename` if given.
    """
    if filename is not None and not api.caller.may(Role.MEMBER):
        raise Forbidden("only those who may upload may give an upload a name; omit `filename`")
    sha256 = sha256.lower().removeprefix("upload:")
    name = None if filename is None else safe_name(filename)

    def renew() -> int | None:
        # A file that the storage has lost must be sent again.
        if _is_usable(api, sha256):
            return api.store.uploads.renew(sha256, name, api.caller.name)
        return None

    size = await to_thread.run_sync(renew)
    if size is None:
        raise NotFound(_NO_UPLOAD)
    return Upload(ref=f"upload:{sha256}", size=size)


@router.get("/{sha256}/columns")
async def get_columns(api: ForMembers, sha256: Sha256) -> Columns:
    """The names in a table's header. None unless it is Parquet, or uncompressed CSV or TSV."""

    def read() -> Columns:
        if not _is_usable(api, sha256):
            raise NotFound(_NO_UPLOAD)
        return Columns(columns=columns.columns_of(api.backend.storage, sha256))

    return await to_thread.run_sync(read)


def _is_usable(api: Api, sha256: str) -> bool:
    return (
        _SHA256.fullmatch(sha256) is not None
        and api.caller.may_use_upload(api.store.uploads.private([sha256]).get(sha256))
        and api.backend.storage.exists(layout.upload(sha256))
    )


def safe_name(filename: str) -> str:
    """The last part of a path, fit to be a file's name. A long one keeps its suffix."""
    name = "".join(c if c.isprintable() else "_" for c in re.split(r"[/\\]", filename)[-1].strip())
    name = name.encode()[-MAX_NAME_BYTES:].decode(errors="ignore")
    return name if name.strip(".") else _UNNAMED


class _Draft:
    """An upload on its way in. Each method blocks. Closing removes it, unless it is published."""

    def __init__(self, backend: Backend, sender: str) -> None:
        self._backend = backend
        self._sender = sender
        self._hash = hashlib.sha256()
        self._size = 0
        self._stack = ExitStack()
        self.close = self._stack.close

    def open(self) -> None:
        draft = self._backend.storage.draft(self._backend.settings.max_upload_bytes)
        self._file, self._path = self._stack.enter_context(draft)

    def write(self, chunks: list[bytes]) -> None:
        # One large buffer, since each call gives the interpreter's lock away and must win it back.
        data = b"".join(chunks)
        self._hash.update(data)
        self._file.write(data)
        self._size += len(data)

    def publish(self, name: str) -> Upload:
        self._file.close()
        sha256 = self._hash.hexdigest()
        store, storage = self._backend.store, self._backend.storage
        housekeeping.publish_upload(
            store, storage, self._path, sha256, self._size, name, self._sender
        )
        return Upload(ref=UPLOAD_PREFIX + sha256, size=self._size)


async def _copy(chunks: AsyncIterator[bytes], draft: _Draft) -> None:
    """Receive one batch while a thread hashes and writes the one before it."""
    writing = asyncio.ensure_future(to_thread.run_sync(draft.open))
    try:
        batch: list[bytes] = []
        size = 0
        async for chunk in chunks:
            batch.append(chunk)
            size += len(chunk)
            if size >= _BATCH_BYTES:
                await asyncio.shield(writing)
                writing = asyncio.ensure_future(to_thread.run_sync(draft.write, batch))
                batch, size = [], 0
    finally:
        await asyncio.shield(writing)
    await to_thread.run_sync(draft.write, batch)
