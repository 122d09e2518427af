"""A node's own way to the storage, which may be there at one moment and gone at the next."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainshed_core.storage import Storage

CONNECT_SECONDS = 30
PROBE_SECONDS = 10


class Mount:
    """`probe` names a stored file, to tell the service's storage from a path of its name."""

    def __init__(self, url: str, probe: str) -> None:
        self._url, self._probe = url, probe
        self._storage: Storage | None = None
        self._probing: asyncio.Task[bool] | None = None
        self._patience_ends = 0.0

    async def connect(self) -> None:
        """Unless the node can read and write the storage now, its files always go through Ray."""

        def reach() -> Storage:
            storage = Storage(self._url, self._probe)
            storage.read(self._probe, 0, 1)
            with storage.draft():
                return storage

        with suppress(Exception):
            self._storage = await asyncio.wait_for(asyncio.to_thread(reach), CONNECT_SECONDS)

    async def in_sight(self) -> Storage | None:
        """The storage, if the node sees it now."""
        if self._storage is None:
            return None
        # A call to a mount that hangs keeps its thread, so there is only ever one.
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(_succeeds(self._storage.read, self._probe, 0, 1))
            self._patience_ends = time.monotonic() + PROBE_SECONDS
        probing = self._probing
        await asyncio.wait([probing], timeout=max(0, self._patience_ends - time.monotonic()))
        return self._storage if probing.done() and probing.result() else None

    async def store(self, moves: dict[str, str]) -> bool:
        """Store local files at these paths. False where the service must fetch them instead.

        If the fault is the storage's own, the service meets it next.
        """
        if not (storage := await self.in_sight()):
            return False
        for source, path in moves.items():
            taking = asyncio.create_task(_succeeds(storage.take, Path(source), path))
            # A large file may take any time, for as long as the mount answers.
            while not (await asyncio.wait([taking], timeout=PROBE_SECONDS))[0]:
                if not await self.in_sight():
                    return False
            if not taking.result():
                return False
        # Had it been unmounted meanwhile, the files would lie in the bare mount point.
        return await self.in_sight() is not None


async def _succeeds(call: Callable[..., object], *arguments: object) -> bool:
    try:
        await asyncio.to_thread(call, *arguments)
    except Exception:  # Each file system has errors of its own.
        return False
    return True
