"""What a job keeps: checkpoints, its model and artifacts."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, BinaryIO, Literal, NamedTuple

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Path, Query, Request, Response
from pydantic import Field

from trainshed_core.config.base import MAX_COUNT
from trainshed_core.errors import did_you_mean
from trainshed_core.protocol import MODEL_FILE, FileInfo
from trainshed_core.schemas.jobs import Artifact, Artifacts, Checkpoints
from trainshed_core.storage import Storage
from trainshed_service import layout
from trainshed_service.api.dependencies import ForViewers, JobId
from trainshed_service.api.openapi import also
from trainshed_service.api.replies import BINARY_TYPE, download
from trainshed_service.errors import NotFound

_CHUNK_BYTES = 2**20
_OPEN_TRIES = 3
_ONE_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})", re.IGNORECASE)
_DOWNLOAD = also(206, 416, files=[BINARY_TYPE])

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["files"])


class _Stored(NamedTuple):
    path: str
    info: FileInfo
    save_as: str


@router.get("/checkpoints", responses=also(304))
async def list_checkpoints(api: ForViewers, job_id: JobId) -> Checkpoints:
    """The checkpoints that are kept."""
    kept = await api.read(lambda: api.store.checkpoints.of(job_id))
    return Checkpoints(checkpoints=[checkpoint.describe() for checkpoint in kept])


@router.get("/model", response_class=Response, responses=_DOWNLOAD)
async def download_model(
    api: ForViewers,
    request: Request,
    job_id: JobId,
    checkpoint: Annotated[
        Literal["latest", "best"] | Annotated[int, Field(ge=0, le=MAX_COUNT)] | None,
        Query(description="Default: `best` if the job has a rule for the best, else `latest`."),
    ] = None,
) -> Response:
    """The weights, as safetensors that load into the plain model."""

    def find() -> _Stored:
        config = api.store.jobs.get(job_id).config
        if config["operation"] != "training":
            hint = f"; download job {config['init_from']['job']}'s" if config["init_from"] else ""
            raise NotFound(f"an {config['operation']} job has no model of its own{hint}")
        found = api.store.checkpoints.find(job_id, checkpoint)
        [info] = (file for file in found.files if file.name == MODEL_FILE)
        save_as = f"{job_id}-{found.iteration}.safetensors"
        return _Stored(f"{found.folder}/{MODEL_FILE}", info, save_as)

    return await to_thread.run_sync(_send, request, api.backend.storage, find)


@router.get("/artifacts", responses=also(304))
async def list_artifacts(api: ForViewers, job_id: JobId) -> Artifacts:
    """The files that the job wrote to `run.artifact_dir`, predictions among them."""
    files = await api.read(lambda: api.store.files.of(job_id, "artifacts"))
    return Artifacts(artifacts=[Artifact(name=file.name, size=file.size) for file in files])


@router.get("/artifacts/{name:path}", response_class=Response, responses=_DOWNLOAD)
async def download_artifact(
    api: ForViewers,
    request: Request,
    job_id: JobId,
    name: Annotated[str, Path(examples=["predictions.csv"])],
) -> Response:
    """One artifact."""

    def find() -> _Stored:
        files = {file.name: file for file in api.store.files.of(job_id, "artifacts")}
        if not (info := files.get(name)):
            shown = name[:200]
            raise NotFound(f"job {job_id} has no artifact {shown!r}{did_you_mean(shown, files)}")
        return _Stored(layout.artifact(job_id, info.sha256), info, name.rpartition("/")[2])

    return await to_thread.run_sync(_send, request, api.backend.storage, find)


def _send(request: Request, storage: Storage, find: Callable[[], _Stored]) -> Response:
    """The file is opened before the answer begins, since a running job may replace it any time."""
    for _ in range(_OPEN_TRIES):
        path, info, save_as = find()
        etag = f'"{info.sha256}"'
        part = _asked_part(request, info.size, etag)
        try:
            file = storage.open(path)
        except FileNotFoundError:
            continue
        span = part or range(info.size)
        headers = {"Content-Length": str(len(span)), "ETag": etag, "Accept-Ranges": "bytes"}
        response = download(_chunks(file, span), save_as, BINARY_TYPE, headers)
        if part:
            response.status_code = 206
            response.headers["Content-Range"] = f"bytes {part[0]}-{part[-1]}/{info.size}"
        return response
    raise NotFound(f"{info.name} is recorded, but its file is missing from the service's storage")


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


def _chunks(file: BinaryIO, span: range) -> Iterator[bytes]:
    with file:
        file.seek(span.start)
        for start in span[::_CHUNK_BYTES]:
            yield file.read(min(_CHUNK_BYTES, span.stop - start))
