"""What each input file held when the job read it, so that a resume never goes on with other data.

An upload cannot change. Paths on the workers and URLs can. A file whose stamp is as recorded is
not read again; one that was only touched or copied is known by its hash.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, json

from trainshed.data.cache import is_upload
from trainshed.data.files import locate
from trainshed_core.config.data import idx_labels_beside
from trainshed_core.config.uploads import find_texts, is_url, split_option
from trainshed_core.errors import JobError
from trainshed_core.folders import is_litter
from trainshed_core.protocol import SCRIPT_STATE_FOLDER, AttemptSpec, PathInput, PathsRead

HASH_SECONDS = 5
"""How long into an attempt its checkpoints wait for the hashes. After that, they go without."""


class Version(Struct):
    field: str
    size: int
    stamp: str
    """A digest of the names, sizes and times of its files."""
    sha256: str | None = None


class InputRecord:
    """Each node has one, which goes into every checkpoint as `inputs-<rank>.json`."""

    def __init__(self, spec: AttemptSpec, send: Callable[[PathsRead], None]) -> None:
        self._spec = spec
        self._send = send
        self._cache = Path(spec.cache_dir)
        self._subfolder = SCRIPT_STATE_FOLDER if spec.config.get("script") else ""
        self._found: list[_Input] = []
        self._recorded: list[Version] = []
        """What the checkpoint that the attempt resumes from has."""
        self._versions: list[Version] = []
        self._stamped = threading.Event()
        self._thread: threading.Thread | None = None
        self._deadline = 0.0

    def check(self) -> None:
        """Find the inputs, once the data is loaded. Raises JobError where a resume finds others."""
        self._found = list(self._inputs())
        if self._found and self._spec.resume_from:
            for file in Path(self._spec.resume_from, self._subfolder).glob("inputs-*.json"):
                self._recorded += json.decode(file.read_bytes(), type=list[Version])
            for found in self._found:
                if not self._is_output(found):
                    self._check(found, [v for v in self._recorded if v.field == found.field])

    def begin(self) -> None:
        """After `check`, start the thread that hashes them."""
        if self._found:
            self._deadline = time.monotonic() + HASH_SECONDS
            self._thread = threading.Thread(target=self._describe, args=[self._found], daemon=True)
            self._thread.start()

    def wait(self) -> None:
        """For the hashes, while the attempt is young."""
        if self._thread is not None:
            self._stamped.wait()
            self._thread.join(max(0, self._deadline - time.monotonic()))

    def save(self, folder: Path) -> list[Path]:
        """Write the record into a checkpoint's folder, if there is anything to record."""
        if self._thread is None:
            return []
        self.wait()
        file = folder / self._subfolder / f"inputs-{self._spec.rank}.json"
        pairs = zip(self._found, self._versions, strict=False)
        file.unlink(missing_ok=True)  # A script may have copied it from its last checkpoint.
        file.write_bytes(json.encode([v for found, v in pairs if not self._is_output(found)]))
        return [file]

    def _is_output(self, found: "_Input") -> bool:
        """A script's argument may name a file that it writes: one that changed while it ran."""
        if not found.field.startswith("script.args"):
            return False
        if self._spec.resume_from and all(v.field != found.field for v in self._recorded):
            return True
        with suppress(OSError):
            changed = found.path.stat().st_ctime
            return any(start <= changed <= end for start, end in self._spec.run_spans)
        return True

    def _inputs(self) -> Iterator["_Input"]:
        """The job's code and data files, and the files that its data factory or script is given."""
        data = self._spec.config.get("data") or {}
        for field, source, place in find_texts(self._spec.config):
            if is_upload(Path(source)) or field.partition(".")[0] not in ("code", "data", "script"):
                continue
            if place == "argument" or field == "script.path":
                # A folder among the arguments is as often a cache as it is data.
                _, path = split_option(source)
                if path.startswith("/") and os.path.isfile(path):  # noqa: PTH113
                    yield _Input(field, path, Path(path))
            elif place == "file":
                yield _Input(field, source, locate(source, field, self._cache).path)
                if data.get("type") == "idx":
                    yield from self._labels_beside(field, source)

    def _labels_beside(self, field: str, images: str) -> Iterator["_Input"]:
        split = self._spec.config["data"][field.split(".")[1]]
        if isinstance(split, dict) and split.get("labels"):
            return
        for labels in idx_labels_beside(images):
            with suppress(JobError):
                yield _Input(f"{field}.labels", labels, locate(labels, field, self._cache).path)
                return

    def _check(self, found: "_Input", recorded: list[Version]) -> None:
        now = found.version()
        if not recorded or any(version.stamp == now.stamp for version in recorded):
            return
        hashes = {version.sha256 for version in recorded if version.size == now.size} - {None}
        if hashes and found.sha256(now, self._cache) in hashes:
            return
        before = recorded[0].size
        sizes = f" ({before:,} bytes then, {now.size:,} now)" if before != now.size else ""
        # A URL may carry a signature or a password.
        name = "the file at that URL" if is_url(found.source) else found.source
        raise JobError(
            f"{found.field}: {name} has changed since the job's checkpoint{sizes}, so going on "
            "would not be the same run. Put back what was there and resume the job, or go on "
            f"with what is there now: trainshed fork {self._spec.job_id} --checkpoint latest"
        )

    def _describe(self, inputs: list["_Input"]) -> None:
        with suppress(OSError):  # A file has gone meanwhile. A resume will miss it too.
            try:
                for found in inputs:
                    self._versions.append(found.version())
            finally:
                self._stamped.set()
            self._report()
            for found, version in zip(inputs, self._versions, strict=True):
                version.sha256 = found.sha256(version, self._cache)
            self._report()

    def _report(self) -> None:
        """For the job's provenance."""
        if self._spec.rank == 0:
            self._send(PathsRead([PathInput(v.field, v.size, v.sha256) for v in self._versions]))


class _Input(Struct):
    field: str
    source: str
    path: Path

    def version(self) -> Version:
        size, stamp = 0, hashlib.sha256(os.fsencode(self.path))
        for name, file in self._files():
            status = file.stat()
            size += status.st_size
            stamp.update(
                ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
            )
        return Version(self.field, size, stamp.hexdigest()[:32])

    def sha256(self, version: Version, cache: Path) -> str | None:
        """Of the content that has this stamp, which a node reads once. None if it has changed."""
        note = cache / f"sha256-{version.stamp}"
        with suppress(OSError):
            if len(known := note.read_text()) == 64:
                return known
        digest = hashlib.sha256()
        for name, file in self._files():
            with file.open("rb") as content:
                of_file = hashlib.file_digest(content, "sha256")
            if name:
                digest.update(ascii(name).encode() + of_file.digest())
            else:  # A single file has the hash that `sha256sum` gives.
                digest = of_file
        if self.version().stamp != version.stamp:
            return None
        with suppress(OSError):
            note.write_text(digest.hexdigest())
        return digest.hexdigest()

    def _files(self) -> Iterator[tuple[str, Path]]:
        """With their names below the folder. Of a folder of code, only the modules count."""
        if self.path.is_file():
            yield "", self.path
        visited = set()
        for parent, folders, names in os.walk(self.path, followlinks=True):
            real = Path(parent).resolve()
            if real in visited:  # Links may lead in a circle.
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not is_litter(name))
            for file in (Path(parent, name) for name in sorted(names) if not is_litter(name)):
                if (self.field != "code" or file.suffix == ".py") and file.is_file():
                    yield str(file.relative_to(self.path)), file
