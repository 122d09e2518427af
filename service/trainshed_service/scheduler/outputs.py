"""Brings an attempt's checkpoints and artifacts from its nodes to the storage.

Checkpoints are stored in order. Those that wait are thinned out: one that the job's rules would
delete anyway is skipped, and on slow storage so is any that a newer one can stand in for.
"""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from trainshed_core.errors import JobError
from trainshed_core.protocol import ArtifactSnapshot, CheckpointPart, FileInfo
from trainshed_core.schemas.jobs import State
from trainshed_core.storage import CHUNK_BYTES, Storage
from trainshed_core.tensor_files import is_shard
from trainshed_service import layout
from trainshed_service.housekeeping import empty_trash, remove_unrecorded
from trainshed_service.scheduler.context import SchedulerContext, on_storage, retry_db, together
from trainshed_service.scheduler.pool import Device
from trainshed_service.store import clock
from trainshed_service.store.attempts import Claim
from trainshed_service.store.checkpoints import StoredCheckpoint

SLOW_SECONDS = 2
"""Storage that takes longer for a checkpoint gets only the newest of those that wait."""
MAX_BACKLOG = 5
"""How many unstored checkpoints a rank may have on its disk. Then it waits."""
CLEARING_SECONDS = 3600
DRAFT_SECONDS = 5
"""How long an attempt waits for a draft's removal, on storage that may hang."""

_clearing: set[asyncio.Task[None]] = set()
"""Tasks that outlive their attempts. The event loop holds only weak references."""

Artifacts = dict[str, FileInfo]
"""By name."""


@dataclass(frozen=True, eq=False)
class _Waiting:
    """A checkpoint that all ranks have written."""

    parts: list[CheckpointPart]
    artifacts: list[FileInfo]

    @property
    def iteration(self) -> int:
        return self.parts[0].at.iteration


class Collector:
    """`hosts` are one of `devices` on each node, rank 0's first."""

    def __init__(
        self, context: SchedulerContext, claim: Claim, devices: list[Device], hosts: list[Device]
    ) -> None:
        self._context = context
        self._claim = claim
        self._devices = devices
        self._hosts = hosts
        self._parts: defaultdict[int, dict[int, CheckpointPart]] = defaultdict(dict)
        self._waiting: list[_Waiting] = []
        self._storing: _Waiting | None = None
        self._node_storing: asyncio.Future[bool] | None = None
        self._arrived = asyncio.Event()
        self._closed = False
        self._seconds = 0.0
        """How long the last checkpoint's files took to store."""
        self._skipped = 0
        self._artifacts: Artifacts = {}
        """The job's, as of the newest snapshots."""
        self._seen: dict[str, Artifacts] = {}
        """Each node's, as of its newest snapshot."""
        self._copies: dict[str, tuple[Device, str]] = {}
        """Where the contents lie that are not stored yet, by hash."""
        self._stored: set[str] = set()
        """The hashes of the contents that were stored or put back in this attempt."""
        self._earlier: set[str] = set()
        """Those of all that earlier attempts stored."""
        self._shards: set[str] = set()
        """The hashes of the last checkpoint's shards, which were stored or verified just then."""
        self._has_shards = False
        """Until a job has any, it pays for no look at its stored shards."""
        self._interim: str | None = None
        """The folder of the last checkpoint, if that is an interim one."""

    async def begin(self, verified: Iterable[FileInfo] = ()) -> None:
        """Call it once the inputs are in place, and before the ranks start.

        `verified` are the files of the checkpoints that the attempt starts from.
        """
        self._shards = _shard_hashes(verified)
        self._has_shards = bool(self._shards)
        artifacts: list[FileInfo] = []
        if self._claim.attempt:
            files, job_id = self._context.store.files, self._claim.job_id
            artifacts = await retry_db(files.of, job_id, "artifacts")
            self._earlier = await retry_db(files.artifact_hashes, job_id)
        self._artifacts = _by_name(artifacts)
        self._seen = {host.node: _by_name(artifacts) for host in self._hosts}
        self._stored = _hashes(artifacts)

    def add(self, rank: int, part: CheckpointPart) -> None:
        """Call it only once the rank's earlier events are stored."""
        parts = self._parts[part.number]
        parts[rank] = part
        if len(parts) < len(self._devices):
            return
        del self._parts[part.number]
        ordered = [parts[rank] for rank in sorted(parts)]
        snapshots = zip(self._devices, (part.artifacts for part in ordered), strict=True)
        self._merge([(device, snapshot) for device, snapshot in snapshots if snapshot])
        self._waiting.append(_Waiting(ordered, list(self._artifacts.values())))
        self._thin_out()
        self._arrived.set()

    def close(self) -> None:
        self._closed = True
        self._arrived.set()

    async def run(self) -> None:
        """Store the checkpoints that all ranks have sent, until `close`."""
        while self._waiting or not self._closed:
            if not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
                continue
            storing = self._storing = self._waiting.pop(0)
            await self._store_checkpoint(storing)
            self._storing = None
            self._release(storing)
            self._thin_out()
            await self._remove_needless()

    @property
    def unstored_iteration(self) -> int | None:
        """Of the newest checkpoint that the ranks have written and the storage does not have."""
        newest = self._waiting[-1] if self._waiting else self._storing
        return newest.iteration if newest else None

    async def store_artifacts(self, *, cancelled: bool = False) -> None:
        """End the ranks, and store the artifacts as they have left them."""
        if not self._seen:
            return
        cut = await together(*(d.actor.unfinished_artifacts.remote() for d in self._devices))
        if None in cut:  # Not all ranks were started.
            return
        available = self._stored | self._copies.keys()
        snapshots = await together(
            *(host.actor.snapshot_artifacts.remote(available) for host in self._hosts)
        )
        before = dict(self._artifacts)
        self._merge(list(zip(self._hosts, snapshots, strict=True)))
        for name in set[str]().union(*cut):
            self._artifacts.pop(name, None)
            if name in before:
                self._artifacts[name] = before[name]
        if self._artifacts or self._stored:
            files, claim = list(self._artifacts.values()), self._claim
            await self._store_contents(files)
            put = self._context.store.files.put_artifacts
            await retry_db(put, claim.job_id, claim.attempt, files, cancelled=cancelled)
            await self._remove_needless()

    def _merge(self, snapshots: list[tuple[Device, ArtifactSnapshot]]) -> None:
        """Apply what each node has changed. Where several changed one name, the first wins."""
        changed: Artifacts = {}
        for device, snapshot in reversed(snapshots):
            before, now = self._seen[device.node], _by_name(snapshot.files)
            self._seen[device.node] = now
            for name in before.keys() - now.keys():
                self._artifacts.pop(name, None)
            changed |= {name: file for name, file in now.items() if before.get(name) != file}
            twins = [path for sha256, path in snapshot.copies.items() if sha256 in self._copies]
            if twins:
                device.actor.discard.remote(twins)
            for sha256, path in snapshot.copies.items():
                self._copies.setdefault(sha256, (device, path))
        self._artifacts |= changed

    def _thin_out(self) -> None:
        """Skip the waiting checkpoints that are not worth their time."""
        rules, waiting = self._claim.config["checkpoints"], self._waiting
        recent = sorted({w.iteration for w in waiting})[-rules["keep_last"] :]
        best = [w for w in waiting if w.parts[0].best][-1:]
        self._waiting = []
        for checkpoint in waiting:
            is_round = rules["keep_every"] and (checkpoint.iteration + 1) % rules["keep_every"] == 0
            # No later checkpoint may be stored before these: a restart would never make them again.
            required = checkpoint is waiting[-1] or checkpoint in best or is_round
            if required or (checkpoint.iteration in recent and self._seconds <= SLOW_SECONDS):
                self._waiting.append(checkpoint)
            else:
                self._skipped += self._seconds > SLOW_SECONDS
                self._release(checkpoint)
        spare = self._copies.keys() - (self._needed() - self._stored)
        for device, copies in self._by_device(spare).items():
            device.actor.discard.remote(list(copies))
        self._copies = {k: copy for k, copy in self._copies.items() if k not in spare}

    def _release(self, checkpoint: _Waiting) -> None:
        for device, part in zip(self._devices, checkpoint.parts, strict=True):
            device.actor.discard.remote([part.folder])

    def _needed(self) -> set[str]:
        """The hashes of the artifacts that are yet to be recorded, or may be again."""
        unrecorded = filter(None, [self._storing, *self._waiting])
        return _hashes(self._artifacts.values()).union(*(_hashes(w.artifacts) for w in unrecorded))

    def _by_device(self, hashes: Iterable[str]) -> dict[Device, dict[str, str]]:
        """For each device that has copies of these artifacts, their paths in the storage."""
        moves: dict[Device, dict[str, str]] = defaultdict(dict)
        for sha256 in hashes:
            device, copy = self._copies[sha256]
            moves[device][copy] = layout.artifact(self._claim.job_id, sha256)
        return moves

    async def _store_checkpoint(self, waiting: _Waiting) -> None:
        context, claim, parts = self._context, self._claim, waiting.parts
        first, rules = parts[0], claim.config["checkpoints"]
        folder = layout.checkpoint(claim.job_id, first.at.iteration, claim.attempt, first.number)
        files = [file for part in parts for file in part.files]
        if not all(_is_inside(file.name) for file in files):
            raise JobError("a checkpoint's files must lie inside its folder")
        if not all(re.fullmatch("[0-9a-f]{64}", f.sha256) for f in (*files, *waiting.artifacts)):
            raise JobError("a checkpoint's files must each come with their SHA-256")
        shards, interim = _shard_hashes(files), first.interim and not first.best
        checkpoint = StoredCheckpoint(
            iteration=first.at.iteration,
            epoch=first.at.epoch,
            attempt=claim.attempt,
            folder=folder,
            files=files,
            events=[part.events for part in parts],
            media=[part.media for part in parts],
            best=first.best,
            metrics=first.metrics,
            time=clock.now(),
        )
        skipped, self._skipped = self._skipped, 0
        note = f"skipped {skipped} to catch up, since storing one took {self._seconds:.0f} s"
        recording = False
        try:
            began = time.monotonic()
            await self._store_files(parts, folder)
            await self._store_contents(waiting.artifacts)
            self._seconds, recording = time.monotonic() - began, True
            await retry_db(
                context.store.checkpoints.add,
                *(claim.job_id, checkpoint, rules["keep_last"], rules["keep_every"]),
                artifacts=waiting.artifacts,
                note=note if skipped else None,
                interim=interim,
                replaces=self._interim,
            )
            self._interim = folder if interim else None
            if shards or self._has_shards:
                self._shards, self._has_shards = shards, True
                await self._remove_unused_shards()
        except asyncio.CancelledError:
            # A cancelled call to the database goes on in its thread, and may yet record it.
            clearing = asyncio.create_task(self._clear_up(None if recording else folder))
            _clearing.add(clearing)
            clearing.add_done_callback(_clearing.remove)
            raise
        except Exception:
            with suppress(Exception):  # The next attempt removes what is left.
                self._stored -= await on_storage(
                    remove_unrecorded, context.store, context.storage, claim.job_id, claim.attempt
                )
            raise
        context.jobs[claim.job_id].note_checkpoint(checkpoint.iteration)
        context.changed(claim.job_id)

    async def _store_files(self, parts: list[CheckpointPart], folder: str) -> None:
        """All but the shards that the storage has."""
        job_id, present = self._claim.job_id, set[str]()
        if self._shards:
            names = await on_storage(self._context.storage.names_in, layout.shards(job_id))
            present = self._shards.intersection(names)
        for device, part in zip(self._devices, parts, strict=True):
            moves = {}
            for file in part.files:
                if not (is_shard(file.name) and file.sha256 in present):
                    path = layout.checkpoint_file(job_id, folder, file)
                    moves[f"{part.folder}/{file.name}"] = path
                    present |= _shard_hashes([file])
            await self._fetch(device, moves)

    async def _remove_unused_shards(self) -> None:
        """Not through the trash: the same shard may be stored again before that is emptied."""
        storage, folder = self._context.storage, layout.shards(self._claim.job_id)
        used = await retry_db(self._context.store.files.shard_hashes, self._claim.job_id)
        with suppress(OSError):  # The next checkpoint tries again.
            for name in set(await on_storage(storage.names_in, folder)) - used:
                await on_storage(storage.remove, f"{folder}/{name}")

    async def _clear_up(self, folder: str | None) -> None:
        """After the attempt was cut off: let its node finish the file in hand, and remove it.

        It holds no device meanwhile, so the job's next attempt may be storing files by then.
        """
        context, job_id = self._context, self._claim.job_id
        with suppress(Exception):
            if self._node_storing:
                await asyncio.wait([self._node_storing], timeout=CLEARING_SECONDS)
            if await retry_db(context.store.jobs.state, job_id) == State.CANCELLED:
                attempt = self._claim.attempt
                await on_storage(remove_unrecorded, context.store, context.storage, job_id, attempt)
            elif folder:
                await on_storage(context.storage.remove, folder)

    async def _store_contents(self, artifacts: list[FileInfo]) -> None:
        missing = _hashes(artifacts) - self._stored
        for device, moves in self._by_device(missing).items():
            await self._fetch(device, moves)
        self._stored |= missing

    async def _remove_needless(self) -> None:
        """Remove the checkpoints that were dropped, and the artifacts that only they had."""
        store, storage, job_id = self._context.store, self._context.storage, self._claim.job_id
        await on_storage(empty_trash, store, storage)
        if (self._stored | self._earlier) <= self._needed():
            return
        recorded = await retry_db(store.files.artifact_hashes, job_id)
        needless = (self._stored | self._earlier) - recorded - self._needed()
        self._stored -= needless
        self._earlier -= needless
        for sha256 in needless:
            with suppress(OSError):  # It only takes up room until the job is deleted.
                await on_storage(storage.remove, layout.artifact(job_id, sha256))

    async def _fetch(self, device: Device, moves: dict[str, str]) -> None:
        """Store a device's files: directly if its node sees the storage, else through Ray."""
        if not moves:
            return
        self._node_storing = asyncio.ensure_future(device.actor.store.remote(moves))
        if await asyncio.shield(self._node_storing):
            return
        for source, path in moves.items():
            await _copy_through_ray(device, source, self._context.storage, path)


async def _copy_through_ray(device: Device, source: str, storage: Storage, path: str) -> None:
    drafting = ExitStack()

    def remove_draft() -> None:
        with suppress(Exception):  # Housekeeping removes a draft that stays.
            drafting.close()

    try:
        file, draft = await on_storage(lambda: drafting.enter_context(storage.draft()))
        start, chunk = 0, await device.actor.read.remote(source, 0)
        while len(chunk) == CHUNK_BYTES:
            start += CHUNK_BYTES
            following = device.actor.read.remote(source, start)
            _, chunk = await together(on_storage(file.write, chunk), following)
        await on_storage(file.write, chunk)
        await on_storage(file.close)
        await on_storage(storage.publish, draft, path)
    finally:
        await asyncio.wait([asyncio.create_task(on_storage(remove_draft))], timeout=DRAFT_SECONDS)


def _is_inside(name: str) -> bool:
    return not {"", ".", ".."}.intersection(name.split("/"))


def _by_name(files: Iterable[FileInfo]) -> Artifacts:
    return {file.name: file for file in files}


def _hashes(files: Iterable[FileInfo]) -> set[str]:
    return {file.sha256 for file in files}


def _shard_hashes(files: Iterable[FileInfo]) -> set[str]:
    return {file.sha256 for file in files if is_shard(file.name)}
