"""Watches the disks and the storage that every job needs. While one is unfit, no job starts."""

import asyncio
import errno
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from trainshed_core.machine import disk_problem, is_nearly_full
from trainshed_core.storage import Storage
from trainshed_service.scheduler.awake import within

logger = logging.getLogger(__name__)

CHECK_SECONDS = 2
ANSWER_SECONDS = 20
NEW_THREAD_SECONDS = 300
"""A probe may hang for good, even once its mount is back. So often, a new thread takes over."""
T = TypeVar("T")


class Disks:
    def __init__(
        self, storage: Storage, probe: str, folders: list[Path], wake: Callable[[], None]
    ) -> None:
        """`folders` are the local ones besides the storage, such as SQLite's."""
        self.problem: str | None = None
        self._storage = storage
        self._probe = probe
        self._folders = folders
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "disks")
        self._new_thread_at = 0.0

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self.check(write=self.problem is not None)

    async def check(self, *, write: bool = True) -> str | None:
        """Update `problem` and give it. Only with `write` is a remote storage asked."""
        try:
            problem = await self._ask(partial(self._find_problem, write))
        except TimeoutError:
            problem = "a disk or the storage does not answer; check its mount or its server"
        if problem != self.problem and (problem or write):
            logger.warning("%s", f"{problem}. Jobs wait for that" if problem else "jobs go on")
            self.problem = problem
            self._wake()
        return self.problem

    async def is_tight(self) -> bool:
        """Whether a disk is nearly full, or cannot be asked."""

        def find() -> bool:
            folders = filter(None, [self._storage.local_path(""), *self._folders])
            return any(map(is_nearly_full, folders))

        try:
            return await self._ask(find)
        except OSError:
            return True

    async def _ask(self, call: Callable[[], T]) -> T:
        try:
            return await within(ANSWER_SECONDS, asyncio.wrap_future(self._thread.submit(call)))
        except TimeoutError:
            if time.monotonic() >= self._new_thread_at:
                self._thread = ThreadPoolExecutor(1, "disks")
                self._new_thread_at = time.monotonic() + NEW_THREAD_SECONDS
            raise

    def _find_problem(self, write: bool) -> str | None:
        folders = (disk_problem(folder, write=write) for folder in self._folders)
        return self._storage_problem(write) or next(filter(None, folders), None)

    def _storage_problem(self, write: bool) -> str | None:
        try:
            if root := self._storage.local_path(""):
                return disk_problem(root, write=write)
            if write:
                self._storage.read(self._probe, 0, 1)
                with self._storage.draft() as (file, _):
                    file.write(b"probe")
                    file.close()
        except Exception as error:  # Each file system has errors of its own.
            if getattr(error, "errno", None) == errno.ENODEV or isinstance(
                error, FileNotFoundError
            ):
                return f"the storage has lost its file {self._probe}; mount or restore the storage"
            return f"the storage cannot be used ({type(error).__name__}); check it and its keys"
        return None
