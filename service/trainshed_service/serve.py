"""Runs the service: the API in this process, the scheduler and Ray below it."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvloop

from trainshed_core.errors import CannotStart
from trainshed_core.home import Home, login_link, stored_token
from trainshed_core.storage import Storage
from trainshed_service import housekeeping
from trainshed_service.backend import Backend, Changes
from trainshed_service.errors import DiskFull, Unavailable
from trainshed_service.scheduler.supervisor import Supervisor
from trainshed_service.settings import LOG_FORMAT, Settings
from trainshed_service.store.database import Database
from trainshed_service.store.lock import ServiceLock
from trainshed_service.store.migrate import upgrade
from trainshed_service.store.store import Store

LOCK_CHECK_SECONDS = 3
HOUSEKEEPING_SECONDS = 600


def serve(settings: Settings) -> None:
    """Until SIGINT or SIGTERM, which makes running jobs checkpoint and queue again.

    Exits with 1 if any of them lost work by that.
    """
    logging.basicConfig(format=LOG_FORMAT)
    if settings.ray_address and "://" in settings.ray_address:
        raise CannotStart("--ray-address is the head's own host:port, usually port 6379, not a URL")
    home = Home(settings.home)
    with ExitStack() as stack:
        with _explaining(f"Cannot use the home folder {home.path}"):
            home.create()
            token = settings.token or stored_token(home.token_file)
        if token == settings.read_token:
            raise CannotStart("The read token must differ from the token.")
        database = Database(settings.database)
        stack.callback(database.close)
        lock = ServiceLock(database)
        lock.acquire()
        stack.callback(lock.release)
        with _explaining(f"Cannot use the home folder {home.path}"):
            stack.enter_context(home.hold())
        listener = stack.enter_context(_listen(settings))
        upgrade(database)
        with _explaining("Cannot write to the storage; check --storage-url"):
            probe = housekeeping.storage_probe(Storage(settings.storage))
            storage = Storage(settings.storage, probe)
            with storage.draft():
                pass
        housekeeping.clear_at_start(storage)
        stack.callback(home.url_file.unlink, missing_ok=True)
        lost = uvloop.run(_run(settings, token, Store(database), storage, probe, lock, listener))
    if lost:
        sys.exit(f"error: these jobs lost the work since their last checkpoint: {', '.join(lost)}")


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except CannotStart:
        raise
    except Exception as error:  # Each file system has errors of its own.
        raise CannotStart(f"{what}: {error}") from None


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise CannotStart(
            f"Cannot listen on {settings.host} port {settings.port}: {why}. "
            "Choose another with --port or --host."
        ) from None


async def _run(
    settings: Settings,
    token: str,
    store: Store,
    storage: Storage,
    probe: str,
    lock: ServiceLock,
    listener: socket.socket,
) -> list[str]:
    """Gives the jobs that lost work when it stopped."""
    stopping = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    if settings.stop_with_stdin:

        def on_end_of_input() -> None:
            loop.remove_reader(sys.stdin)
            stopping.set()

        loop.add_reader(sys.stdin, on_end_of_input)
    with suppress(DiskFull, Unavailable):
        store.run_time.stop_clocks()
    changes = Changes()
    supervisor = Supervisor(settings, token, probe, changes)
    try:
        await supervisor.launched.wait()
        from trainshed_service.server import HttpServer  # Loads while Ray starts.
        from trainshed_service.sweeps.reconciler import Reconciler
        from trainshed_service.webhooks import WebhookSender

        backend = Backend(settings, token, store, storage, supervisor, changes)
        server = HttpServer(backend, listener)
        _announce(settings, token, listener)
        sender = WebhookSender(store.webhooks, settings)
        chores = _keep_lock(store, lock), _keep_house(backend), Reconciler(backend).run()
        tasks = [asyncio.create_task(each) for each in (*chores, sender.run(), stopping.wait())]
        await asyncio.wait([server.task, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        changes.close()
        await asyncio.gather(server.stop(), supervisor.stop(), sender.finish())
        for task in tasks:
            if not task.cancelled():
                task.result()
    finally:
        await supervisor.stop()
    return supervisor.lost_work


def _announce(settings: Settings, token: str, listener: socket.socket) -> None:
    address, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    home = Home(settings.home)
    draft = home.url_file.with_suffix(".new")
    draft.write_text(url)
    draft.replace(home.url_file)
    print(f"Trainshed is listening on {url}")
    # Only a terminal gets the token: redirected output is a log, which others may read.
    if sys.stdout.isatty():
        print(f"Open the dashboard: {login_link(url, token)}", flush=True)
    else:
        print("`trainshed dashboard` prints a link that logs in to the dashboard.", flush=True)


async def _keep_lock(store: Store, lock: ServiceLock) -> None:
    """Also counts jobs' time. Ends only by raising, when another service has the database."""
    while True:
        await asyncio.to_thread(lock.check)
        with suppress(Unavailable, DiskFull):
            await asyncio.to_thread(store.run_time.count)
        await asyncio.sleep(LOCK_CHECK_SECONDS)


async def _keep_house(backend: Backend) -> None:
    """Apart from `_keep_lock`, which storage that is slow or hangs must not hold up."""
    store, storage = backend.store, backend.storage
    unused_seconds = backend.settings.unused_upload_seconds
    await asyncio.to_thread(housekeeping.report_unknown_files, store, storage)
    while True:
        await asyncio.to_thread(housekeeping.keep_house, store, storage, unused_seconds)
        await asyncio.sleep(min(HOUSEKEEPING_SECONDS, max(unused_seconds, LOCK_CHECK_SECONDS)))
