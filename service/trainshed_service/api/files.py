"""What a job keeps: checkpoints, its model and artifacts."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, BinaryIO, Literal, NamedTuple

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Path, Query, Request, Response
from pydantic import Field

from trainshed_core.config.base import MAX_COUNT
from trainshed_core.errors import did_you_mean
from trainshed_core.protocol import MODEL_FILE, SCRIPT_STATE_FOLDER, FileInfo
from trainshed_core.schemas.jobs import (
    Artifact,
    Artifacts,
    CheckpointFile,
    CheckpointFiles,
    Checkpoints,
)
from trainshed_core.storage import Storage
from trainshed_service import layout
from trainshed_service.api.dependencies import ForViewers, JobId
from trainshed_service.api.openapi import also
from trainshed_service.api.replies import BINARY_TYPE, download
from trainshed_service.errors import NotFound
from trainshed_service.store.checkpoints import Choice, StoredCheckpoint
from trainshed_service.store.store import Store

_CHUNK_BYTES = 2**20
_OPEN_TRIES = 3
_ONE_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})", re.IGNORECASE)
_DOWNLOAD = also(206, 416, files=[BINARY_TYPE])
Which = Literal["latest", "best"] | Annotated[int, Field(ge=0, le=MAX_COUNT)]
WhichInPath = Annotated[Which, Path(description="`latest`, `best` or an iteration.")]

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


@router.get("/checkpoints/{which}/files", responses=also(304))
async def list_checkpoint_files(
    api: ForViewers, job_id: JobId, which: WhichInPath
) -> CheckpointFiles:
    """The files that a script saved in one checkpoint."""
    found = await api.read(lambda: _script_checkpoint(api.store, job_id, which))
    files = [CheckpointFile(name=file.name, size=file.size) for file in _saved(found).values()]
    return CheckpointFiles(iteration=found.iteration, files=files)


@router.get("/checkpoints/{which}/files/{name:path}", response_class=Response, responses=_DOWNLOAD)
async def download_checkpoint_file(
    api: ForViewers,
    request: Request,
    job_id: JobId,
    which: WhichInPath,
    name: Annotated[str, Path(examples=["state.pt"])],
) -> Response:
    """One file of a script's checkpoint."""

    def find() -> _Stored:
        found = _script_checkpoint(api.store, job_id, which)
        return _Stored(*_file_of(found, name), name.rpartition("/")[2])

    return await to_thread.run_sync(_send, request, api.backend.storage, find)


def _script_checkpoint(store: Store, job_id: str, which: Choice) -> StoredCheckpoint:
    if not store.jobs.get(job_id).config.get("script"):
        raise NotFound(f"job {job_id} is no script; its weights are at /v1/jobs/{job_id}/model")
    return store.checkpoints.find(job_id, which)


def _saved(checkpoint: StoredCheckpoint) -> dict[str, FileInfo]:
    ours = f"{SCRIPT_STATE_FOLDER}/"
    return {file.name: file for file in checkpoint.files if not file.name.startswith(ours)}


def _file_of(checkpoint: StoredCheckpoint, name: str) -> tuple[str, FileInfo]:
    """Its path in the storage. Only a script's checkpoint can lack the model's."""
    files = _saved(checkpoint)
    if name not in files:
        raise NotFound(
            f"the script's checkpoint {checkpoint.iteration} has no {name[:200]!r}; it has "
            f"{', '.join(sorted(files)[:10]) or 'no files'}. `trainshed download` saves them all"
        )
    return f"{checkpoint.folder}/{name}", files[name]


@router.get("/model", response_class=Response, responses=_DOWNLOAD)
async def download_model(
    api: ForViewers,
    request: Request,
    job_id: JobId,
    checkpoint: Annotated[
        Which | None,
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
        save_as = f"{job_id}-{found.iteration}.safetensors"
        return _Stored(*_file_of(found, MODEL_FILE), save_as)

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
