"""Brings an attempt's checkpoints and artifacts from its nodes to the storage."""

import asyncio
from collections import defaultdict
from pathlib import PurePosixPath

from trainshed_core.errors import JobError
from trainshed_core.protocol import CheckpointPart
from trainshed_core.storage import CHUNK_BYTES
from trainshed_service import layout
from trainshed_service.housekeeping import empty_trash
from trainshed_service.scheduler.context import SchedulerContext, retry_db, together
from trainshed_service.scheduler.pool import Device
from trainshed_service.store import clock
from trainshed_service.store.attempts import Claim
from trainshed_service.store.checkpoints import StoredCheckpoint


class Collector:
    def __init__(
        self, context: SchedulerContext, claim: Claim, devices: list[Device], hosts: list[Device]
    ) -> None:
        self._context = context
        self._claim = claim
        self._devices = devices
        self._hosts = hosts
        self._parts: defaultdict[int, dict[int, CheckpointPart]] = defaultdict(dict)
        self._whole: asyncio.Queue[list[CheckpointPart] | None] = asyncio.Queue()

    def add(self, rank: int, part: CheckpointPart) -> None:
        """Call it only once the rank's earlier events are stored."""
        parts = self._parts[part.number]
        parts[rank] = part
        if len(parts) == len(self._devices):
            del self._parts[part.number]
            self._whole.put_nowait([parts[rank] for rank in sorted(parts)])

    def close(self) -> None:
        self._whole.put_nowait(None)

    async def run(self) -> None:
        """Store each checkpoint that all ranks have sent, in order, until `close`."""
        while parts := await self._whole.get():
            await self._store_checkpoint(parts)

    async def store_artifacts(self) -> None:
        store, claim = self._context.store, self._claim
        for host in self._hosts:
            if changed := await host.actor.changed_artifacts.remote():
                moves = {copy: layout.artifact(claim.job_id, file.sha256) for file, copy in changed}
                await self._fetch(host, moves)
                files = [file for file, _ in changed]
                stale = await retry_db(
                    store.files.put_artifacts, claim.job_id, claim.attempt, files
                )
                for sha256 in stale:
                    path = layout.artifact(claim.job_id, sha256)
                    await asyncio.to_thread(self._context.storage.remove, path)

    async def _store_checkpoint(self, parts: list[CheckpointPart]) -> None:
        context, claim, first = self._context, self._claim, parts[0]
        folder = layout.checkpoint(claim.job_id, first.at.iteration, claim.attempt, first.number)
        files = [file for part in parts for file in part.files]
        if any(PurePosixPath(file.name).name != file.name for file in files):
            raise JobError("a checkpoint's files must lie directly in its folder")
        checkpoint = StoredCheckpoint(
            iteration=first.at.iteration,
            epoch=first.at.epoch,
            attempt=claim.attempt,
            folder=folder,
            files=files,
            events=[part.events for part in parts],
            best=first.best,
            metrics=first.metrics,
            time=clock.now(),
        )
        rules = claim.config["checkpoints"]
        try:
            for device, part in zip(self._devices, parts, strict=True):
                moves = {f"{part.folder}/{f.name}": f"{folder}/{f.name}" for f in part.files}
                await self._fetch(device, moves)
            # First, so that a job resumed from this checkpoint finds all that it had written.
            await self.store_artifacts()
            await retry_db(
                context.store.checkpoints.add,
                *(claim.job_id, checkpoint, rules["keep_last"], rules["keep_every"]),
            )
        except Exception:
            await asyncio.to_thread(context.storage.remove, folder)
            raise
        context.jobs[claim.job_id].failure_streak = 0
        context.changed(claim.job_id)
        await retry_db(empty_trash, context.store, context.storage)

    async def _fetch(self, device: Device, moves: dict[str, str]) -> None:
        if device.info and device.info.reaches_storage:
            await device.actor.store.remote(moves)
            return
        storage = self._context.storage
        for source, path in moves.items():
            with storage.draft() as (file, draft):
                start, chunk = 0, await device.actor.hand_over.remote(source, 0)
                while len(chunk) == CHUNK_BYTES:
                    start += CHUNK_BYTES
                    following = device.actor.hand_over.remote(source, start)
                    _, chunk = await together(asyncio.to_thread(file.write, chunk), following)
                await asyncio.to_thread(file.write, chunk)
                await asyncio.to_thread(file.close)
                await asyncio.to_thread(storage.publish, draft, path)
