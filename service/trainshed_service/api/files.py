"""What a job keeps: checkpoints, its model and artifacts."""

import hashlib
from functools import partial
from typing import Annotated, Literal

from anyio import to_thread
from fastapi import APIRouter, Path, Query, Request, Response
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
from trainshed_core.tensor_files import MODEL, Span, indexes_among, plain_file
from trainshed_service import layout
from trainshed_service.api.dependencies import ForMembers, ForViewers, JobId
from trainshed_service.api.downloads import Download, read_stored, send
from trainshed_service.api.models import as_tar, pretrained_folder
from trainshed_service.api.openapi import also
from trainshed_service.api.replies import BINARY_TYPE
from trainshed_service.errors import NotFound
from trainshed_service.store.checkpoints import Choice, StoredCheckpoint
from trainshed_service.store.store import Store

_DOWNLOAD = also(206, 416, files=[BINARY_TYPE])
Which = Literal["latest", "best"] | Annotated[int, Field(ge=0, le=MAX_COUNT)]
WhichInPath = Annotated[Which, Path(description="`latest`, `best` or an iteration.")]

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["files"])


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

    def find() -> Download:
        found = _script_checkpoint(api.store, job_id, which)
        return _file_of(job_id, found, name, name.rpartition("/")[2])

    return await to_thread.run_sync(send, request, api.backend.storage, find)


def _script_checkpoint(store: Store, job_id: str, which: Choice) -> StoredCheckpoint:
    if not store.jobs.get(job_id).config.get("script"):
        raise NotFound(f"job {job_id} is no script; its weights are at /v1/jobs/{job_id}/model")
    return store.checkpoints.find(job_id, which)


def _saved(checkpoint: StoredCheckpoint) -> dict[str, FileInfo]:
    ours = f"{SCRIPT_STATE_FOLDER}/"
    return {file.name: file for file in checkpoint.files if not file.name.startswith(ours)}


def _file_of(job_id: str, checkpoint: StoredCheckpoint, name: str, save_as: str) -> Download:
    """Only a script's checkpoint can lack the model's."""
    files = _saved(checkpoint)
    if name not in files:
        raise NotFound(
            f"the script's checkpoint {checkpoint.iteration} has no {name[:200]!r}; it has "
            f"{', '.join(sorted(files)[:10]) or 'no files'}. `trainshed download` saves them all"
        )
    file = files[name]
    return _whole(layout.checkpoint_file(job_id, checkpoint.folder, file), file, save_as)


def _whole(path: str, file: FileInfo, save_as: str) -> Download:
    return Download([Span(file.name, 0, file.size)], {file.name: path}, file.sha256, save_as)


@router.get("/model", response_class=Response, responses=_DOWNLOAD)
async def download_model(
    api: ForViewers,
    request: Request,
    job_id: JobId,
    checkpoint: Annotated[
        Which | None,
        Query(description="Default: `best` if the job has a rule for the best, else `latest`."),
    ] = None,
    model_format: Annotated[
        Literal["safetensors", "pretrained"],
        Query(alias="format", description="`pretrained` is a tar of a `from_pretrained` folder."),
    ] = "safetensors",
) -> Response:
    """The weights, as safetensors that load into the plain model."""

    def find() -> Download:
        config = api.store.jobs.get(job_id).config
        if config["operation"] != "training":
            hint = f"; download job {config['init_from']['job']}'s" if config["init_from"] else ""
            raise NotFound(f"an {config['operation']} job has no model of its own{hint}")
        found = api.store.checkpoints.find(job_id, checkpoint)
        name, files = f"{job_id}-{found.iteration}", _saved(found).values()
        sizes = {file.name: file.size for file in files}
        paths = {file.name: layout.checkpoint_file(job_id, found.folder, file) for file in files}
        version = hashlib.sha256(f"{model_format} {found.files}".encode()).hexdigest()
        read = partial(read_stored, api.backend.storage, paths)
        if model_format == "pretrained":
            return Download(as_tar(pretrained_folder(sizes, read)), paths, version, f"{name}.tar")
        if indexes_among(MODEL, sizes):
            return Download(plain_file(MODEL, sizes, read), paths, version, f"{name}.safetensors")
        return _file_of(job_id, found, MODEL_FILE, f"{name}.safetensors")

    return await to_thread.run_sync(send, request, api.backend.storage, find)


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

    def find() -> Download:
        files = {file.name: file for file in api.store.files.of(job_id, "artifacts")}
        if not (info := files.get(name)):
            shown = name[:200]
            raise NotFound(f"job {job_id} has no artifact {shown!r}{did_you_mean(shown, files)}")
        return _whole(layout.artifact(job_id, info.sha256), info, name.rpartition("/")[2])

    return await to_thread.run_sync(send, request, api.backend.storage, find)


@router.get("/inputs/{sha256}", response_class=Response, responses=_DOWNLOAD)
async def download_input(
    api: ForMembers,
    request: Request,
    job_id: JobId,
    sha256: Annotated[str, Path(description="An uploaded input's, as in the job's provenance.")],
) -> Response:
    """One of the uploads that the job was given."""

    def find() -> Download:
        for upload in api.store.uploads.of_job(job_id):
            if upload.sha256 == sha256:
                name = upload.names[0]
                return _whole(layout.upload(sha256), FileInfo(name, upload.size, sha256), name)
        raise NotFound(f"job {job_id} has no such upload; /v1/jobs/{job_id}/provenance lists them")

    return await to_thread.run_sync(send, request, api.backend.storage, find)
