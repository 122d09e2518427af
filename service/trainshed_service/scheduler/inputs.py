"""Brings an attempt's files to its nodes, and settles where the attempt starts."""

import asyncio
from dataclasses import dataclass
from pathlib import PurePosixPath

from msgspec import structs

from trainshed_core.errors import JobError
from trainshed_core.launch import Damaged, Folders, Input
from trainshed_core.protocol import FileInfo, ScaleChange
from trainshed_core.storage import CHUNK_BYTES, Storage
from trainshed_service import layout
from trainshed_service.scheduler.context import SchedulerContext, retry_db, together
from trainshed_service.scheduler.pool import Device
from trainshed_service.store.attempts import Claim
from trainshed_service.store.checkpoints import StoredCheckpoint


@dataclass(frozen=True)
class Start:
    uploads: dict[str, str]
    """Each upload's place below the attempt's folder, by its hash."""
    resumes: bool
    has_init: bool
    scale_changes: list[ScaleChange]


async def prepare(context: SchedulerContext, claim: Claim, hosts: list[Device]) -> Start:
    """`hosts` are one device on each of the attempt's nodes."""
    store, job_id = context.store, claim.job_id
    uploads, init, artifacts, kept, changes = await retry_db(
        lambda: (
            store.uploads.of_job(job_id),
            store.files.of(job_id, "init") if claim.config["init_from"] else [],
            store.files.of(job_id, "artifacts") if claim.attempt else [],
            store.checkpoints.of(job_id) if claim.attempt else [],
            store.attempts.scale_changes(job_id),
        )
    )
    places = {u.sha256: [f"{Folders.UPLOADS}/{u.sha256}/{n}" for n in u.names] for u in uploads}
    inputs = [
        Input(FileInfo(place, upload.size, upload.sha256), layout.upload(upload.sha256))
        for upload in uploads
        for place in places[upload.sha256]
    ]
    inputs += _checkpoint_inputs(init, layout.init(job_id), Folders.INIT)
    try:
        await _deliver(context.storage, hosts, inputs)
    except Damaged as error:
        raise JobError(f"a stored file is damaged: {_cause(error)}") from None
    resumed = await _restore(context, claim, hosts, kept) if claim.attempt else None
    await _put_back(context, claim, hosts, artifacts)
    return Start({k: v[0] for k, v in places.items()}, resumed is not None, bool(init), changes)


async def _restore(
    context: SchedulerContext, claim: Claim, hosts: list[Device], kept: list[StoredCheckpoint]
) -> StoredCheckpoint | None:
    """Go back to the newest checkpoint that is whole, and supersede the events after it."""
    store, job_id = context.store, claim.job_id
    folder = layout.checkpoints(job_id)
    present = await asyncio.to_thread(context.storage.names_in, folder)
    if kept and not present:  # Starting again from nothing would supersede the job's history.
        raise JobError(
            f"the job's checkpoints are not in {context.storage.url}; "
            "mount or restore the storage, or correct --storage-url, then resume the job"
        )
    while kept:
        try:
            inputs = _checkpoint_inputs(kept[-1].files, kept[-1].folder, Folders.RESUME)
            await _deliver(context.storage, hosts, inputs)
            break
        except Damaged as error:
            why = _cause(error)
            await retry_db(store.checkpoints.drop_damaged, job_id, claim.attempt, kept.pop(), why)
            await together(*(host.actor.discard.remote(Folders.RESUME) for host in hosts))
    newest = kept[-1] if kept else None

    def rewind() -> None:
        keep = (newest.attempt, newest.events) if newest else None
        store.events.rewind(job_id, claim.attempt, keep)
        store.attempts.restored(claim, newest.at if newest else None)
        # What an earlier attempt was storing when it was cut off.
        whole = {PurePosixPath(checkpoint.folder).name for checkpoint in kept}
        for name in set(present) - whole:
            context.storage.remove(f"{folder}/{name}")

    await retry_db(rewind)
    context.changed(job_id)
    return newest


async def _put_back(
    context: SchedulerContext, claim: Claim, hosts: list[Device], artifacts: list[FileInfo]
) -> None:
    """A job goes on without an artifact that is lost, as after a restore from a live backup."""
    inputs = [
        Input(_below(Folders.ARTIFACTS, f), layout.artifact(claim.job_id, f.sha256), writable=True)
        for f in artifacts
    ]
    try:
        await _deliver(context.storage, hosts, inputs)
    except Damaged as error:
        if len(artifacts) == 1:
            reason = f"going on without an artifact: {_cause(error)}"
            await retry_db(context.store.attempts.lose_artifact, claim, artifacts[0].name, reason)
            return
        for artifact in artifacts:
            await _put_back(context, claim, hosts, [artifact])


def _checkpoint_inputs(files: list[FileInfo], stored: str, folder: str) -> list[Input]:
    return [Input(_below(folder, file), f"{stored}/{file.name}", verify=True) for file in files]


def _below(folder: str, file: FileInfo) -> FileInfo:
    return structs.replace(file, name=f"{folder}/{file.name}")


def _cause(error: Damaged) -> str:
    return str(getattr(error, "cause", error))


async def _deliver(storage: Storage, hosts: list[Device], inputs: list[Input]) -> None:
    async def to(host: Device) -> None:
        missing = inputs
        while missing and (missing := await host.actor.gather.remote(missing)):
            # One at a time, since the others may be this file under other names.
            await _send(storage, host, missing.pop(0))

    # Every node finishes before an error is raised, so that none still writes afterwards.
    for result in await asyncio.gather(*map(to, hosts), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def _send(storage: Storage, host: Device, wanted: Input) -> None:
    async def read(start: int) -> bytes:
        end = min(start + CHUNK_BYTES, wanted.file.size)
        try:
            return (
                await asyncio.to_thread(storage.read, wanted.path, start, end)
                if end > start
                else b""
            )
        except FileNotFoundError:
            return b""  # The node reports the file as damaged.

    sent, chunk = 0, await read(0)
    while chunk:
        sent += len(chunk)
        _, chunk = await together(host.actor.receive.remote(wanted, chunk), read(sent))
    await host.actor.receive.remote(wanted, b"")
