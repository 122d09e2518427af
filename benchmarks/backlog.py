"""What a long queue costs the scheduler for each job that it runs.

A batch of one-update jobs runs ahead of a backlog of lower priority. The figure is the processor
time of the scheduler's process from the batch's first submission to its last job's end. A job that
holds one device and never ends, and one that wants both and waits, keep the backlog from starting.
"""

import signal

import psutil

from benchmarks.options import RANKS, Options
from benchmarks.report import number, print_table, progress
from benchmarks.service import BenchService
from benchmarks.workloads import ONE_DEVICE, Config
from tests.support.runs import listener, stateful_config


def _milliseconds_per_job(service: BenchService, config: Config, jobs: int) -> float:
    scheduler: psutil.Process = service.processes()[1]
    before = sum(scheduler.cpu_times()[:2])
    for job_id in [service.submit(config | {"priority": 2}) for _ in range(jobs)]:
        service.finish(job_id, 0.1)
    return 1000 * (sum(scheduler.cpu_times()[:2]) - before) / jobs


def run(options: Options) -> None:
    sizes, jobs = ([0, 200], 5) if options.quick else ([0, 1_000, 10_000], 20 * options.repeats)
    rows, queued = [], 0
    with BenchService(options.folder) as service:
        config = stateful_config(service, listeners=[], epochs=None, iterations=1) | ONE_DEVICE
        asleep = {"listeners": [listener("Slow", seconds=86_400)], "stall_timeout_seconds": None}
        service.submit(config | asleep | {"priority": 3})
        service.submit(config | {"priority": 1, "devices": {"kind": "cpu", "count": RANKS}})
        for size in sizes:
            progress(f"{size:,} queued")
            for _ in range(size - queued):
                service.submit(config)
            queued = size
            rows.append([f"{size:,}", number(_milliseconds_per_job(service, config, jobs))])
        service.stop(signal.SIGKILL)  # The sleeping job would never checkpoint.
    print_table(["jobs queued", "scheduler's CPU for each job, ms"], rows)
