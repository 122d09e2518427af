"""What storing every update costs a job, and the service's memory while events pour in.

Cost: the MLP on two ranks, in the service with its default listeners, against the same job with
those listeners taken out and no events. That difference holds the listeners, the transport and
SQLite, on the same cores. The silent job also runs in forked ranks with no service at all, which
adds what an idle Ray and service cost. One stopwatch, which logs nothing, times the updates after
the warm-up everywhere. A round has each kind of run in one order and then in the other, so that a
drift of the machine's speed cancels.

Memory: each of two ranks logs 200 series on every update, as fast as the service takes them, until
ten million events are stored. The private memory of the API's and the scheduler's process is read
twice a second, and the table gives the most in each fifth of the job. That leaves out mapped files
and Ray's object store, whose size is fixed.
"""

import gc
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil

from benchmarks.options import RANKS, Options
from benchmarks.report import number, print_table, progress, spread
from benchmarks.service import BenchService
from benchmarks.workloads import CODE, MLP, TINY, factory
from tests.support.ranks import run_ranks
from trainshed_core.events import EventBatch

SERIES = 200
PARTS = 5
LOGGED, SILENT, BARE = "service, all logged", "service, no listeners", "no service, no listeners"


def _cost(options: Options) -> None:
    warm_up, updates = (5, 20) if options.quick else (50, 1876)
    file = options.folder / "stopwatch"
    stopwatch = factory("Stopwatch", warm_up=warm_up, file=str(file))
    logged = MLP | CODE | {"iterations": warm_up + updates, "listeners": [stopwatch]}
    silent = logged | {"listeners": [stopwatch, factory("Silence")]}
    rates: dict[str, list[float]] = {LOGGED: [], SILENT: [], BARE: []}

    def note(loop: str, has_events: bool) -> None:
        if has_events != (loop == LOGGED):
            raise RuntimeError(f"{loop}: it has {'some' if has_events else 'no'} events")
        rates[loop].append(updates * MLP["batch_size"] / float(file.read_text()))
        file.unlink()

    def run_bare() -> None:
        # It freezes the collector as the service's fork server does.
        result = run_ranks(silent, options.folder, RANKS, prepare=gc.freeze).finished()
        note(BARE, bool(result.of(EventBatch)))

    for repeat in range(options.repeats):
        progress(f"round {repeat + 1}")
        run_bare()
        with BenchService(options.folder) as service:
            for loop in (SILENT, LOGGED, LOGGED, SILENT) * 2:
                job = service.finish(service.submit(logged if loop == LOGGED else silent))
                note(loop, bool(job["latest"]))
        run_bare()
    print_table(
        ["loop", "runs", "samples a second", "time that the first takes beyond it"],
        (
            [loop, len(each), spread(each), f"{median(each) / median(rates[LOGGED]) - 1:.1%}"]
            for loop, each in rates.items()
        ),
    )


def _stored_events(home: Path) -> int:
    with closing(sqlite3.connect(home / "trainshed.db")) as database:
        return int(database.execute("SELECT count(*) FROM events").fetchone()[0])


def _private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def _memory(options: Options) -> None:
    events = 100_000 if options.quick else 10_000_000
    flood = {
        "iterations": events // SERIES // RANKS,
        "listeners": [factory("Flood", series=SERIES)],
    }
    peaks: dict[int, list[int]] = {}
    progress(f"{events:,} events")
    with BenchService(options.folder) as service:
        api = psutil.Process(service.process.pid)
        (scheduler,) = api.children()
        before = list(map(_private_bytes, (api, scheduler)))
        began = time.monotonic()
        for job in service.watch(service.submit(TINY | CODE | flood), 0.5):
            part = min(int((job["progress"] or 0) * PARTS) + 1, PARTS)
            now = list(map(_private_bytes, (api, scheduler)))
            peaks[part] = list(map(max, now, peaks.get(part, now)))
        seconds = time.monotonic() - began
    if (stored := _stored_events(service.home)) < events:
        raise RuntimeError(f"only {stored:,} of {events:,} events are stored")
    print_table(
        ["events, up to", "API, MiB", "scheduler, MiB"],
        (
            [f"{part * events // PARTS:,}", *(number(size / 2**20) for size in sizes)]
            for part, sizes in ({0: before} | peaks).items()
        ),
    )
    print(f"\n{stored:,} events were stored, {number(stored / seconds)} a second.")


def run(options: Options) -> None:
    _cost(options)
    _memory(options)
