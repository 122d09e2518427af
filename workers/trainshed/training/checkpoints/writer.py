"""Writes and hashes checkpoints while training goes on."""

import errno
import hashlib
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import msgspec
from safetensors import SafetensorError
from safetensors.torch import save_file

from trainshed.training.packing import Tensors
from trainshed.training.reporter import Reporter
from trainshed_core.protocol import CheckpointPart, FileInfo

Files = dict[str, tuple[Tensors, dict[str, str] | None]]
"""Tensors and metadata, by file name."""


class Writer:
    """Holds one checkpoint at a time, which bounds the memory that the copies take."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._written: list[Path] = []
        self.seconds = 0.0
        """How long the last one took."""

    def start(self, part: CheckpointPart, files: Files) -> None:
        """Write the files, then send the events that came before them, then `part`."""
        self._writing = self._thread.submit(self._write, part, files)

    def wait(self) -> None:
        """Raises what the write raised."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def check(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def behind(self) -> bool:
        """Whether the last checkpoint is still being written, or lies uncollected."""
        self.check()
        return self._writing is not None or any(path.exists() for path in self._written)

    def _write(self, part: CheckpointPart, files: Files) -> None:
        started = perf_counter()
        folder = Path(part.folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            infos = [_save(folder / name, *content) for name, content in files.items()]
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._written = [folder / name for name in files]
        self.seconds = perf_counter() - started
        self._reporter.flush()
        self._reporter.link.send(msgspec.structs.replace(part, files=infos))


def _save(path: Path, tensors: Tensors, metadata: dict[str, str] | None) -> FileInfo:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        # It reports the system's errors only as text.
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if f"(os error {code})" in str(error):
                raise OSError(code, os.strerror(code), str(path)) from error
        raise
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return FileInfo(path.name, path.stat().st_size, digest)
