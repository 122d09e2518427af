"""A node's own way to the storage, which may be there at one moment and gone at the next."""

import asyncio
from pathlib import Path

from trainshed_core.storage import Storage

PROBE_SECONDS = 10


class Mount:
    """`probe` names a stored file, to tell the service's storage from a path of its name."""

    def __init__(self, url: str, probe: str) -> None:
        self._url, self._probe = url, probe
        self._storage: Storage | None = None

    async def connect(self) -> bool:
        """Whether the node can read and write the storage. If not, it never tries again."""

        def reach() -> Storage:
            storage = Storage(self._url, self._probe)
            storage.read(self._probe, 0, 1)
            with storage.draft():
                return storage

        try:
            self._storage = await asyncio.wait_for(asyncio.to_thread(reach), PROBE_SECONDS)
        except Exception:  # Each file system has errors of its own, and Ray is the way round all.
            return False
        return True

    async def in_sight(self) -> Storage | None:
        """The storage, if the node sees it now."""
        if storage := self._storage:
            try:
                reading = asyncio.to_thread(storage.read, self._probe, 0, 1)
                await asyncio.wait_for(reading, PROBE_SECONDS)
            except TimeoutError:
                self._storage = None  # Each call to a mount that hangs costs a thread for good.
            except Exception:
                return None
        return self._storage

    async def store(self, moves: dict[str, str]) -> bool:
        """Store local files at these paths. False where the service must fetch them instead."""
        if not (storage := await self.in_sight()):
            return False
        try:
            for source, path in moves.items():
                await asyncio.to_thread(storage.take, Path(source), path)
        except Exception:  # If the fault is the storage's own, the service meets it next.
            return False
        # Had it been unmounted meanwhile, the files would lie in the bare mount point.
        return await self.in_sight() is not None
