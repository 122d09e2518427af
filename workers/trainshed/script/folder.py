"""The writable copy of `code` that a node's ranks run in, and what of it becomes artifacts."""

import json
import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

from trainshed.archives import as_sent, is_archive, unpack, wrapped_folder
from trainshed.data.cache import is_upload
from trainshed.data.files import LocalFile, locate
from trainshed.device.artifacts import MAX_ARTIFACTS
from trainshed_core.config import JobConfig
from trainshed_core.config.script import Script, missing_script
from trainshed_core.config.uploads import split_option
from trainshed_core.errors import JobError
from trainshed_core.folders import CODE_LIMITS, is_litter
from trainshed_core.locks import locked
from trainshed_core.protocol import AttemptSpec
from trainshed_core.storage import link_or_copy

MAX_COPIED_BYTES = 256 * 2**20
"""A larger upload among a script's arguments is read where it lies in the node's cache."""
PARENT = "_parent/"
"""How the names begin of the artifacts that a script wrote to `../`."""
_CODE = "code/"


def files_below(folder: Path) -> dict[str, os.stat_result]:
    """Its plain files by their relative names, without hidden ones and Python's caches."""
    found, pending = {}, [""]
    while pending:
        prefix = pending.pop()
        # The script goes on making and removing files meanwhile.
        with suppress(OSError), os.scandir(folder / prefix) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")
                elif entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        found[prefix + entry.name] = entry.stat()
    return found


class WorkingCopy:
    def __init__(self, spec: AttemptSpec, config: JobConfig) -> None:
        assert config.script is not None
        self._script, self._code = config.script, config.code
        self._work_dir, self._cache_dir = Path(spec.work_dir), Path(spec.cache_dir)
        self._artifact_dir = Path(spec.artifact_dir)
        self._stamps_file = self._work_dir / "code.json"
        self._has_warned = False
        self._parent = self._work_dir / "script"
        self.path = self._parent / _CODE

    def make(self) -> None:
        """Copy the code, and over it what an earlier attempt created, unless another rank has.

        The caller holds the lock of the attempt's `work_dir`.
        """
        if self._stamps_file.exists():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        if self._code is not None:
            self._copy_code(locate(self._code, "code", self._cache_dir))
        for source, target in self._uploads().values():
            if target != source:
                _copy(source, target)
        stamps = {name: _stamp(status) for name, status in files_below(self.path).items()}
        if (path := self._script.path) and not (self.path / path).is_file():
            raise JobError(f"script.path: {missing_script(path, stamps)}")
        for name, status in files_below(self._artifact_dir).items():
            _link(self._artifact_dir / name, self.path_of(name))
            stamps[name] = [status.st_size]  # No file's stamp, so that it stays an artifact.
        self._stamps_file.write_text(json.dumps(stamps))

    def initial_sizes(self) -> dict[str, int]:
        """Of the files that were there before any script began."""
        return {name: stamp[0] for name, stamp in json.loads(self._stamps_file.read_text()).items()}

    def path_of(self, name: str) -> Path:
        """Where the script has the artifact `name`."""
        is_outside = name.startswith(PARENT)
        return self._parent / name.removeprefix(PARENT) if is_outside else self.path / name

    def arguments(self) -> list[str]:
        """The script's arguments, in which each upload is the path of a file or folder."""
        uploads = self._uploads()
        return [
            f"{option}{uploads[word][1] if word in uploads else word}"
            for option, word in map(split_option, self._script.arguments)
        ]

    def publish(self) -> list[str]:
        """Make the artifact folder hold just the files that the script has made or changed.

        They are hard links, so they follow its later writes. Gives the names of all such files.
        """
        with locked(self._work_dir):
            original = json.loads(self._stamps_file.read_text())
            files = {
                name.removeprefix(_CODE) if name.startswith(_CODE) else PARENT + name: status
                for name, status in files_below(self._parent).items()
            }
            created = [name for name in files if original.get(name) != _stamp(files[name])]
            missing = set(self._within_the_limit(created))
            for name, status in files_below(self._artifact_dir).items():
                if name not in missing:
                    (self._artifact_dir / name).unlink()
                elif os.path.samestat(status, files[name]):
                    missing.remove(name)
            for name in missing:
                with suppress(FileNotFoundError):  # A script has just removed it.
                    _link(self.path_of(name), self._artifact_dir / name)
        return created

    def _uploads(self) -> dict[str, tuple[Path, Path]]:
        """For each argument that is an upload: where it lies, and where the script is to find it.

        A script may write wherever an argument points, so it gets a copy of all but large data.
        """
        uploads = {}
        for _, word in map(split_option, self._script.arguments):
            if is_upload(path := Path(word)) and path.is_file():
                source = as_sent(LocalFile(path, "script.args"), self._cache_dir)
                name = path.name if source == path else path.stem
                copy = self.path / "uploads" / path.parent.name[:8] / name
                uploads[word] = source, copy if path.stat().st_size <= MAX_COPIED_BYTES else source
        return uploads

    def _within_the_limit(self, names: list[str]) -> list[str]:
        """A data set that the script unpacked must not cost the job its model."""
        if len(names) <= MAX_ARTIFACTS:
            return names
        if not self._has_warned:
            self._has_warned = True
            print(
                f"trainshed: the script made {len(names):,} files, and a job keeps "
                f"{MAX_ARTIFACTS:,} artifacts: those in the fullest folders are left out",
                file=sys.stderr,
            )
        by_top: dict[str, list[str]] = {}
        for name in sorted(names, key=lambda name: (name.count("/"), name)):
            by_top.setdefault(name.removeprefix(PARENT).partition("/")[0], []).append(name)
        ordered = [name for group in sorted(by_top.values(), key=len) for name in group]
        return ordered[:MAX_ARTIFACTS]

    def _copy_code(self, code: LocalFile) -> None:
        if code.path.is_dir():
            source = code.path
            sizes = [status.st_size for status in files_below(source).values()]
            if len(sizes) > CODE_LIMITS.files:
                raise code.error(f"it holds more than the limit of {CODE_LIMITS.files:,} files")
            code.expect_room(sum(sizes), CODE_LIMITS.bytes, self.path)
        elif code.path.suffix != ".py" and is_archive(code.path):
            source = _root_of(unpack(code, CODE_LIMITS, self._cache_dir), self._script)
        else:
            # An upload lies beside itself under every name that it has come with.
            for file in code.path.parent.iterdir() if is_upload(code.path) else [code.path]:
                _copy(file, self.path / file.name)
            return
        _copy(source, self.path)


def _root_of(unpacked: Path, script: Script) -> Path:
    """An archive's lone folder is a wrapper, unless the script's name starts with it."""
    inner = wrapped_folder(unpacked, bool)
    if inner is None:
        return unpacked
    if script.module is not None:
        is_named = script.module.partition(".")[0] == inner.name
        return unpacked if is_named and not (inner / inner.name).is_dir() else inner
    return unpacked if (unpacked / str(script.path)).is_file() else inner


def _copy(source: Path, target: Path) -> None:
    """A writable copy of a file, or of a folder without its hidden files. Links stay links."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for entry in (entry for entry in source.iterdir() if not is_litter(entry.name)):
            if entry.is_symlink():
                (target / entry.name).symlink_to(entry.resolve())
            elif entry.is_dir() or entry.is_file():
                _copy(entry, target / entry.name)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    status = source.stat()
    target.chmod(stat.S_IMODE(status.st_mode) | 0o600)
    # A time in the past, so that a change within the clock's first tick still shows.
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns - 10**9))


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_dir():
        shutil.rmtree(target)
    target.unlink(missing_ok=True)
    link_or_copy(source, target)


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]
