"""Writes and hashes checkpoints while training goes on."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import thread_time

import msgspec

from trainshed.device.artifacts import ArtifactFolder, Copies, sha256_of
from trainshed.device.backlog import Backlog
from trainshed.training.checkpoints.inputs import InputRecord
from trainshed.training.checkpoints.staging import StagedFile
from trainshed.training.reporter import Reporter
from trainshed_core.protocol import AttemptSpec, CheckpointPart, FileInfo

Files = dict[str, StagedFile]
"""By name."""


class Writer:
    """Holds one checkpoint at a time, which bounds the memory that the copies take."""

    def __init__(self, reporter: Reporter, spec: AttemptSpec) -> None:
        self._reporter = reporter
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._backlog = Backlog(spec)
        self._artifacts = ArtifactFolder(spec.artifact_dir, spec.work_dir)
        self._inputs = InputRecord(spec, reporter.link.send)
        nodes = spec.nodes or [0] * spec.world_size
        self._is_first_of_node = nodes.index(nodes[spec.rank]) == spec.rank
        self.seconds = 0.0
        """The processor time that the last one took, without what is spent only once."""
        self._is_first = True

    def record_inputs(self) -> None:
        """Call it once the data is loaded. Raises JobError where a resume finds other inputs."""
        if self._is_first_of_node:
            self._inputs.check()
            self._inputs.begin()

    def finish(self) -> None:
        """Call it before the outcome is sent. Raises what a write raised."""
        self._thread.shutdown()
        self.wait()
        self._inputs.wait()

    def start(self, part: CheckpointPart, files: Files, barrier: Callable[[], object]) -> None:
        """Write the files, then send the events that came before them, then `part`.

        Every rank calls it at once. The artifacts are copied here, while no job code runs.
        """
        self._artifacts.flush_open_files()
        barrier()
        copies = self._artifacts.copy() if self._is_first_of_node else None
        barrier()
        self._writing = self._thread.submit(self._write, part, files, copies)

    def wait(self) -> None:
        """Raises what the write raised."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def check(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    @property
    def is_writing(self) -> bool:
        return self._writing is not None

    def behind(self) -> bool:
        """Whether a checkpoint is still being written or stored."""
        self.check()
        return self.is_writing or len(self._backlog) > 0

    def _write(self, part: CheckpointPart, files: Files, copies: Copies | None) -> None:
        folder = Path(part.folder)
        self._backlog.add(folder)
        try:
            paths = self._inputs.save(folder)
            infos = [FileInfo(path.name, path.stat().st_size, sha256_of(path)) for path in paths]
            started = thread_time()
            for name in list(files):
                file, began = files.pop(name), thread_time()  # Each frees its memory as it goes.
                infos.append(file.save(folder, name))
                if self._is_first and file.is_frozen:
                    started += thread_time() - began
            artifacts = self._artifacts.describe(copies) if copies else None
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self.seconds, self._is_first = thread_time() - started, False
        self._reporter.flush()
        self._reporter.link.send(msgspec.structs.replace(part, files=infos, artifacts=artifacts))
