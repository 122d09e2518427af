"""Removing the stored files that no row names any more."""

import logging
import threading

from trainshed_core.storage import Storage
from trainshed_service import layout
from trainshed_service.store.store import Store

logger = logging.getLogger(__name__)

upload_lock = threading.Lock()
"""Held while an upload is published and recorded, so that its file is not collected between."""


def empty_trash(store: Store, storage: Storage) -> None:
    for path in store.files.trash():
        try:
            storage.remove(path)
        except Exception as error:  # It stays in the trash, and is no reason for a job to fail.
            logger.warning("could not remove %s: %s", path, error)
        else:
            store.files.forget_trash(path)


def collect_uploads(store: Store, storage: Storage, unused_seconds: float) -> None:
    with upload_lock:
        for sha256 in store.uploads.forget_unused(unused_seconds):
            storage.remove(layout.upload(sha256))
