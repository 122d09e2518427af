"""Keeping the storage in step with the database, whatever crashes.

Only `empty_trash` and `remove_unrecorded` may be called outside the API's process, whose threads
agree through `_locks`.
"""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import PurePosixPath
from weakref import WeakValueDictionary

from trainshed_core.schemas.jobs import ENDED, Job, State
from trainshed_core.schemas.users import SERVICE_USER
from trainshed_core.storage import Storage
from trainshed_service import layout
from trainshed_service.store.store import Store

logger = logging.getLogger(__name__)

ABANDONED_AFTER = timedelta(days=2)
"""While the service runs, a file that is still unfinished after this long has lost its writer."""

_FOLDERS = (layout.JOBS, layout.UPLOADS)
_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
_locks_guard = threading.Lock()
_deleting = threading.Lock()


def storage_probe(storage: Storage) -> str:
    """The path of the file that tells this storage from any other. The first call makes it."""
    if names := storage.names_in(layout.PROBES):
        return f"{layout.PROBES}/{names[0]}"
    path = f"{layout.PROBES}/{secrets.token_hex(16)}"
    with storage.draft() as (file, draft):
        file.write(b"probe")
        file.close()
        storage.publish(draft, path)
    return path


def clear_at_start(storage: Storage) -> None:
    """Remove what the last service was writing. Call it before anything writes."""
    with _logging_failure("remove unfinished files"):
        storage.remove_unfinished(_FOLDERS, older_than=None)


def keep_house(store: Store, storage: Storage, unused_upload_seconds: float) -> None:
    """Remove what is no longer needed. A chore that fails is logged, and holds up no other."""
    chores: dict[str, Callable[[], object]] = {
        "set disk space aside": store.database.keep_reserve,
        "remove the events of deleted jobs": store.events.sweep,
        "empty the trash": lambda: empty_trash(store, storage),
        "collect unused uploads": lambda: collect_uploads(store, storage, unused_upload_seconds),
        "remove unfinished files": lambda: storage.remove_unfinished(_FOLDERS, ABANDONED_AFTER),
    }
    for what, chore in chores.items():
        with _logging_failure(what):
            chore()


def report_unknown_files(store: Store, storage: Storage) -> None:
    """Warn of jobs' folders and uploads that this database knows nothing of. They stay."""
    for folder in _FOLDERS:
        with _logging_failure(f"list the stored {folder}"):
            names = set(storage.names_in(folder)) - store.leftovers.owned_names(folder)
            unknown = sorted(n for n in names if not store.leftovers.is_known(f"{folder}/{n}"))
            if unknown:
                logger.warning(
                    "%s/%s holds %d entries that %s does not know, such as %s. They are kept. If "
                    "it is the right database and no older copy, you may remove them.",
                    *(storage.url, folder, len(unknown), store.database, unknown[0]),
                )


def empty_trash(store: Store, storage: Storage) -> None:
    """What cannot be removed stays in the trash, and is no reason for a job to fail."""
    for path in store.files.trash():
        removed = False
        with _logging_failure(f"remove {path}"):
            storage.remove(path)
            removed = True
        if removed:
            store.files.forget_trash(path)


def remove_unrecorded(store: Store, storage: Storage, job_id: str, attempt: int) -> set[str]:
    """Remove what an attempt was storing when it was cut off. Gives the names that went.

    Call it only while `attempt` stores nothing. Once there is a later attempt it does nothing.
    """
    removed: set[str] = set()
    recorded = {
        layout.checkpoints(job_id): {
            PurePosixPath(checkpoint.folder).name for checkpoint in store.checkpoints.of(job_id)
        },
        layout.artifacts(job_id): store.files.artifact_hashes(job_id),
        layout.shards(job_id): store.files.shard_hashes(job_id),
    }
    for folder, names in recorded.items():
        for name in set(storage.names_in(folder)) - names:
            # The storage may have hung for so long that these are the files of a later attempt.
            if store.jobs.get(job_id).attempt != attempt:
                return removed
            storage.remove(f"{folder}/{name}")
            removed.add(name)
    return removed


def collect_uploads(store: Store, storage: Storage, unused_seconds: float) -> None:
    """Remove the uploads that nobody uses, and any other leftovers."""
    store.uploads.forget_unused(unused_seconds)
    remove_leftovers(store, storage)


def remove_leftovers(store: Store, storage: Storage) -> None:
    """Remove the files at every noted path that have no row."""
    for path in store.leftovers.noted():
        if (lock := _lock_of(path)).acquire(blocking=False):
            try:
                _settle(store, storage, path)
            finally:
                lock.release()


def publish_upload(
    store: Store,
    storage: Storage,
    draft: str,
    sha256: str,
    size: int,
    name: str,
    sender: str = SERVICE_USER,
) -> None:
    path = layout.upload(sha256)
    with _lock_of(path):
        borrowed = not store.leftovers.is_known(path) and storage.exists(path)
        if borrowed:  # Another database's jobs may need this file, so it is never ours to remove.
            storage.publish(draft, path)
            store.uploads.add(sha256, size, name, borrowed=True, sender=sender)
            return
        with _noting(store, storage, path):
            storage.publish(draft, path)
            store.uploads.add(sha256, size, name, sender=sender)


@contextmanager
def awaiting_job(store: Store, storage: Storage, path: str) -> Iterator[None]:
    """For a block that writes to `path` in a new job's folder, and then creates the job.

    If the job does not come to be, the files go: at once, or after a crash at the next start.
    """
    with _lock_of(path), _noting(store, storage, path):
        yield


def delete_job(store: Store, storage: Storage, job_id: str) -> bool:
    """Delete an ended job. Returns whether its data is gone already; if not, it goes later.

    Raises `OSError`, and deletes nothing, if the storage forbids removing the job's files.
    """
    folder = layout.job(job_id)
    store.jobs.state(job_id)  # Raises `NotFound` before an id of the caller's becomes a path.
    storage.check_removable(folder)
    store.jobs.delete(job_id)
    return _remove_deleted(store, storage, [folder], f"job {job_id}")


def delete_sweep(store: Store, storage: Storage, sweep_id: str) -> bool:
    """Delete an ended sweep and its jobs, as `delete_job` does one."""
    storage.check_removable(layout.JOBS)
    folders = [layout.job(job_id) for job_id in store.sweeps.delete(sweep_id)]
    return _remove_deleted(store, storage, folders, f"sweep {sweep_id}")


def _remove_deleted(store: Store, storage: Storage, folders: list[str], whose: str) -> bool:
    gone = False
    with _deleting, _logging_failure(f"remove the data of {whose} yet"):
        for folder in folders:
            storage.remove(folder)
        store.events.sweep()
        gone = True
        for folder in folders:
            store.files.forget_trash(folder)
            store.leftovers.note(folder)  # A cancelled attempt may still be storing a checkpoint.
    return gone


@contextmanager
def _noting(store: Store, storage: Storage, path: str) -> Iterator[None]:
    store.leftovers.note(path)
    try:
        yield
    finally:
        _settle(store, storage, path)


def _settle(store: Store, storage: Storage, path: str) -> None:
    """Remove what has no row at a noted path, then the note. The caller holds its lock."""
    folder, name, *_ = path.split("/")
    with _logging_failure(f"remove {path}"):
        if not store.leftovers.is_owned(path):
            storage.remove(path)
            parent = path.rpartition("/")[0]
            if parent not in _FOLDERS and not storage.names_in(parent):
                storage.remove(parent)
        elif folder == layout.JOBS and (job := store.jobs.get(name)).state in ENDED:
            if _may_be_storing(job):
                return
            remove_unrecorded(store, storage, job.id, job.attempt)
        store.leftovers.forget(path)


def _may_be_storing(job: Job) -> bool:
    """A cancelled script's artifacts are stored after it has ended."""
    if job.state != State.CANCELLED or not job.config.get("script") or job.ended_at is None:
        return False
    return datetime.now(UTC) - job.ended_at < ABANDONED_AFTER


def _lock_of(path: str) -> threading.Lock:
    with _locks_guard:
        return _locks.setdefault(path, threading.Lock())


@contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each file system has errors of its own.
        logger.warning("could not %s: %s", what, error)
