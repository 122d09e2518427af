"""Brings an attempt's files to its nodes, and settles where the attempt starts.

A node's word that a file is missing or damaged counts for nothing. The service then sends the file
itself, and only what it finds in the storage with its own eyes is believed.
"""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec import structs

from trainshed_core.errors import JobError
from trainshed_core.launch import Damaged, Folders, Input
from trainshed_core.protocol import FileInfo, ScaleChange
from trainshed_core.storage import CHUNK_BYTES, Storage
from trainshed_core.tensor_files import rank_of_shard
from trainshed_service import layout
from trainshed_service.housekeeping import remove_unrecorded
from trainshed_service.scheduler.awake import within
from trainshed_service.scheduler.context import SchedulerContext, on_storage, retry_db, together
from trainshed_service.scheduler.pool import Device, NotStarted, hosts_of
from trainshed_service.store.attempts import Claim
from trainshed_service.store.checkpoints import StoredCheckpoint

STORAGE_SECONDS = 120
SLOWEST_BYTES_PER_SECOND = 250_000
SLOWEST_FILES_PER_SECOND = 1
"""Each step of a start may take `STORAGE_SECONDS`, and the time that its files need at these rates.

After that the storage or a node's mount is taken to hang, and the job queues again.
"""
T = TypeVar("T")


class NodeFault(Exception):
    """A node did not keep a file as the service sent it. Another attempt may get further."""


@dataclass(frozen=True)
class Start:
    uploads: dict[str, str]
    """Each upload's place below the attempt's folder, by its hash."""
    resumes: bool
    has_init: bool
    scale_changes: list[ScaleChange]
    verified: list[FileInfo]
    """The files of the checkpoints that it starts from."""


async def prepare(context: SchedulerContext, claim: Claim, devices: list[Device]) -> Start:
    """`devices` are the ranks', in order."""
    store, job_id = context.store, claim.job_id
    uploads, init, changes = await retry_db(
        lambda: (
            store.uploads.of_job(job_id),
            store.files.of(job_id, "init") if claim.config["init_from"] else [],
            store.attempts.scale_changes(job_id),
        )
    )
    places = {u.sha256: [f"{Folders.UPLOADS}/{u.sha256}/{n}" for n in u.names] for u in uploads}
    inputs = [
        Input(FileInfo(place, upload.size, upload.sha256), layout.upload(upload.sha256))
        for upload in uploads
        for place in places[upload.sha256]
    ]
    inputs += _checkpoint_inputs(job_id, init, layout.init(job_id), Folders.INIT)
    if damaged := await _deliver(context.storage, devices, inputs):
        raise JobError(
            f"a stored file is damaged: {_first(damaged)}. Mount or restore the storage "
            f"({context.storage.url}) and resume the job, or submit it again"
        )
    resumed = await _restore(context, claim, devices) if claim.attempt else None
    firsts, verified = (
        {k: v[0] for k, v in places.items()},
        init + (resumed.files if resumed else []),
    )
    return Start(firsts, resumed is not None, bool(init), changes, verified)


async def _restore(
    context: SchedulerContext, claim: Claim, devices: list[Device]
) -> StoredCheckpoint | None:
    """Go back to the newest checkpoint that is whole: its files, its events and its artifacts."""
    store, job_id = context.store, claim.job_id
    newest = await _newest_whole(context, claim, devices)
    artifacts = (
        await retry_db(store.files.of_checkpoint, job_id, newest.iteration) if newest else []
    )
    inputs = {
        Input(_below(Folders.ARTIFACTS, f), layout.artifact(job_id, f.sha256), writable=True): f
        for f in artifacts
    }
    # A job goes on without an artifact that is lost, as after a restore from a live backup.
    lost = await _deliver(context.storage, devices, list(inputs))
    found = [file for wanted, file in inputs.items() if wanted not in lost]

    def rewind() -> None:
        keep = (newest.attempt, newest.events) if newest else None
        store.events.rewind(job_id, claim.attempt, keep)
        store.media.rewind(
            job_id, claim.attempt, (newest.attempt, newest.media) if newest else None
        )
        store.files.put_artifacts(job_id, claim.attempt, found, lost=list(lost.values()))
        store.attempts.restored(claim, newest.at if newest else None)

    await retry_db(rewind)
    clearing = on_storage(remove_unrecorded, store, context.storage, job_id, claim.attempt)
    await _in_time(STORAGE_SECONDS, clearing)
    context.changed(job_id)
    return newest


async def _newest_whole(
    context: SchedulerContext, claim: Claim, devices: list[Device]
) -> StoredCheckpoint | None:
    """Deliver it. Damaged ones are dropped only once an earlier one has proved to be whole."""
    checkpoints, job_id = context.store.checkpoints, claim.job_id
    faults: list[tuple[StoredCheckpoint, str]] = []
    for checkpoint in reversed(await retry_db(checkpoints.of, job_id)):
        inputs = _checkpoint_inputs(job_id, checkpoint.files, checkpoint.folder, Folders.RESUME)
        # On the same number of devices, a rank reads no rows but those that it wrote.
        is_same_gang = len(checkpoint.events) == len(devices)
        readers = {
            wanted: devices[rank]
            for wanted, file in zip(inputs, checkpoint.files, strict=True)
            if is_same_gang and not claim.config.get("script")
            if (rank := rank_of_shard(file.name)) is not None and rank < len(devices)
        }
        if damaged := await _deliver(context.storage, devices, inputs, readers):
            faults.append((checkpoint, _first(damaged)))
            await together(
                *(host.actor.discard.remote([Folders.RESUME]) for host in hosts_of(devices))
            )
            continue
        for newer, why in faults:
            await retry_db(partial(checkpoints.drop_damaged, job_id, claim.attempt, newer, why))
        return checkpoint
    if faults:  # Starting again from nothing would supersede the job's history.
        raise JobError(
            f"none of the job's checkpoints is whole in {context.storage.url} ({faults[0][1]}); "
            "mount or restore the storage, or correct --storage-url, then resume the job. "
            "To start over, submit its config again"
        )
    return None


def _checkpoint_inputs(job_id: str, files: list[FileInfo], stored: str, folder: str) -> list[Input]:
    return [
        Input(_below(folder, file), layout.checkpoint_file(job_id, stored, file), verify=True)
        for file in files
    ]


def _below(folder: str, file: FileInfo) -> FileInfo:
    return structs.replace(file, name=f"{folder}/{file.name}")


def _first(damaged: dict[Input, str]) -> str:
    return next(iter(damaged.values()))


async def _deliver(
    storage: Storage,
    devices: list[Device],
    inputs: list[Input],
    readers: dict[Input, Device] | None = None,
) -> dict[Input, str]:
    """Put each file on every node, or on that of its one reader.

    Gives those that are damaged in the storage, and how.
    """
    if not inputs:
        return {}
    damaged: dict[Input, str] = {}

    async def to(host: Device) -> None:
        missing = [each for each in inputs if (readers or {}).get(each, host).node == host.node]
        while missing and (missing := await host.actor.gather.remote(missing)):
            # A file that is wanted under several names is sent once; the node's cache has it then.
            twins = defaultdict(list)
            for wanted in missing:
                twins[wanted.file.sha256].append(wanted)
            missing = []
            for wanted, *others in twins.values():
                try:
                    await _send(storage, host, wanted)
                except Damaged as error:
                    damaged[wanted] = str(error)
                missing += others

    hosts, size = hosts_of(devices), sum(wanted.file.size for wanted in inputs)
    for_each_host = size / SLOWEST_BYTES_PER_SECOND + len(inputs) / SLOWEST_FILES_PER_SECOND
    # Every node finishes before an error is raised, so that none still writes afterwards.
    sending = asyncio.gather(*map(to, hosts), return_exceptions=True)
    for result in await _in_time(STORAGE_SECONDS + len(hosts) * for_each_host, sending):
        if isinstance(result, BaseException):
            raise result
    return damaged


async def _in_time(seconds: float, call: Awaitable[T]) -> T:
    try:
        return await within(seconds, call)
    except TimeoutError:
        raise NotStarted(
            f"the job's files were not in place after {seconds:,.0f} s; "
            "check the storage, and its mount on each node"
        ) from None


async def _send(storage: Storage, host: Device, wanted: Input) -> None:
    """Through Ray. Raises Damaged where the service's own reading of the file is wrong."""
    digest, size, present = hashlib.sha256(), 0, True

    def read() -> bytes:
        nonlocal size, present
        end = min(size + CHUNK_BYTES, wanted.file.size)
        try:
            chunk = storage.read(wanted.path, size, end) if end > size else b""
        except FileNotFoundError:
            chunk, present = b"", False
        digest.update(chunk)
        size += len(chunk)
        return chunk

    chunk = await on_storage(read)
    while chunk:
        _, chunk = await together(host.actor.receive.remote(wanted, chunk), on_storage(read))
    try:
        await host.actor.receive.remote(wanted, b"")
    except Damaged:
        Damaged.check(wanted.file, size if present else None, digest.hexdigest())
        raise NodeFault(
            f"{wanted.file.name} is whole in the storage, and was damaged on its way to the disk "
            f"of device {host.id}; check that node"
        ) from None
