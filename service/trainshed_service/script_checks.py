"""What can be known of a script job at submission, beyond its config."""

import tarfile
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from trainshed_core.config import JobConfig
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.script import missing_script
from trainshed_core.config.uploads import find_uploads
from trainshed_core.folders import CODE_LIMITS
from trainshed_core.schemas.jobs import Job
from trainshed_core.storage import Storage
from trainshed_service import layout
from trainshed_service.backend import Backend

MAX_LISTED_BYTES = 32 * 2**20
"""A larger archive is left to the worker, so that no request spends long on it."""


def check_script_is_there(backend: Backend, config: JobConfig) -> None:
    path = config.script and config.script.path
    if not path or path.startswith("/") or not find_uploads(code := {"code": config.code}):
        return
    [upload] = backend.store.uploads.of(code)
    names = upload.names
    if not names[0].endswith(".py"):
        if upload.size > MAX_LISTED_BYTES:
            return
        try:
            names = _listing(backend.storage, upload.sha256)
        except Exception:  # Compressed, damaged or no archive: the worker says which.
            return
    # The worker also looks inside an archive's lone folder.
    known = {*names, *(name.partition("/")[2] for name in names)}
    if str(PurePosixPath(path)) not in known:
        raise ConfigError.at("script.path", missing_script(path, names))


def check_same_kind(source: Job, values: dict[str, Any]) -> None:
    """Only a script can read a script's checkpoint, and it can read no other."""
    if not source.config.get("script"):
        if values.get("script"):
            why = f"job {source.id} is no script; download its model, and give it in script.args"
            raise ConfigError.at("init_from.job", why)
    elif values.get("model") or values.get("operation", "training") != "training":
        raise ConfigError.at(
            "init_from.job",
            f"job {source.id} is a script, whose checkpoints only its own code can read; "
            "fork it with other script.args, or download its files",
        )


@lru_cache(4)  # A sweep asks for each of its values, and for each trial.
def _listing(storage: Storage, sha256: str) -> list[str]:
    members = _members(storage, layout.upload(sha256))
    return [str(PurePosixPath(name)) for name in islice(members, CODE_LIMITS.files)]


def _members(storage: Storage, path: str) -> Iterator[str]:
    with storage.open(path) as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                yield from (member.name for member in tar)
        except tarfile.ReadError:
            yield from (name.replace("\\", "/") for name in zipfile.ZipFile(file).namelist())
