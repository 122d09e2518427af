"""The service's answer times while dashboards watch training jobs.

First, 100 dashboards with the read token watch two jobs. Each job trains the MLP on one device, so
both cores are busy. Then 300 dashboards, each of a different user, watch ten jobs of ten users.
Those jobs train a small model and sleep 50 ms in each update, as if a GPU were at work, since ten
busy processes on two cores would measure only the kernel's queue.

Once a second, each dashboard asks for its job and then for the loss curve, with the calls, ETags
and compression that the page uses, on a connection of its own. The dashboards are spread evenly
over the second, and their charts are from 800 to 2,000 pixels wide.

A request is timed until its last byte. A refresh is timed from when it was due, so a slow service
cannot hide behind requests that went out late. The load comes from one aiohttp thread on the same
cores, which neither unpacks nor parses the answers. Its delays count against the service.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict

import aiohttp
import uvloop

from benchmarks.options import Options
from benchmarks.report import number, percentiles, print_table
from benchmarks.service import FOREVER, BenchService
from benchmarks.workloads import MLP, ONE_DEVICE
from tests.support.runs import listener, stateful_config

SECONDS_PER_REPEAT = 7
UPDATE_SECONDS = 0.05


def _points(pixels: int) -> int:
    """What the page asks for in a chart of this width."""
    return 1 << round(math.log2(pixels / 2))


class Load:
    def __init__(self, service: BenchService, seconds: int) -> None:
        self.service, self.seconds = service, seconds
        self.times_ms: dict[str, list[float]] = defaultdict(list)
        self.unchanged: Counter[str] = Counter()

    async def run(self, job_ids: list[str], tokens: list[str]) -> None:
        began = time.monotonic() + 0.5
        async with asyncio.TaskGroup() as tasks:
            for index, token in enumerate(tokens):
                job_id, points = job_ids[index % len(job_ids)], _points(800 + index % 7 * 200)
                first_due = began + index / len(tokens)
                tasks.create_task(self._dashboard(token, job_id, points, first_due))

    async def _dashboard(self, token: str, job_id: str, points: int, first_due: float) -> None:
        paths = {
            "job": f"/v1/jobs/{job_id}",
            "history": f"/v1/history?job={job_id}&name=loss&operation=training&points={points}",
        }
        known: dict[str, dict[str, str]] = {call: {} for call in paths}
        async with aiohttp.ClientSession(
            self.service.url,
            headers={"Authorization": f"Bearer {token}"},
            auto_decompress=False,
            raise_for_status=True,
        ) as session:
            for second in range(self.seconds):
                due = first_due + second
                await asyncio.sleep(due - time.monotonic())
                for call, path in paths.items():
                    began = time.monotonic()
                    async with session.get(path, headers=known[call]) as response:
                        await response.read()
                    self.times_ms[call].append((time.monotonic() - began) * 1000)
                    self.unchanged[call] += response.status == 304
                    known[call] = {"If-None-Match": response.headers["ETag"]}
                self.times_ms["both, from when due"].append((time.monotonic() - due) * 1000)


def _measure(
    options: Options, service: BenchService, job_ids: list[str], tokens: list[str]
) -> None:
    # Until the curves have more iterations than the dashboards ask for points.
    for job in service.watch(job_ids[-1], 0.5):
        if options.quick or (job["at"] and job["at"]["iteration"] > 1000):
            break
    seconds = 2 if options.quick else SECONDS_PER_REPEAT * options.repeats
    load, api = Load(service, seconds), service.processes()[0]
    own_seconds, api_seconds = time.process_time(), sum(api.cpu_times()[:2])
    uvloop.run(load.run(job_ids, tokens))
    own_seconds = time.process_time() - own_seconds
    api_seconds = sum(api.cpu_times()[:2]) - api_seconds
    print_table(
        ["call", "count", "answered 304", "ms: p50", "p99", "most"],
        (
            [call, f"{len(times):,}", load.unchanged.get(call, ""), *percentiles(times)]
            for call, times in load.times_ms.items()
        ),
    )
    print(
        f"\n{len(tokens)} dashboards on {len(job_ids)} jobs for {seconds} s. "
        f"The API took {number(api_seconds / seconds * 100)}% of a core, "
        f"and making the load {number(own_seconds / seconds * 100)}%."
    )


def _one_token(options: Options) -> None:
    with (
        BenchService(options.folder) as service,
        service.training(MLP | ONE_DEVICE) as first,
        service.training(MLP | ONE_DEVICE) as second,
    ):
        dashboards = 10 if options.quick else 100
        _measure(options, service, [first, second], [service.read_token] * dashboards)


def _many_users(options: Options) -> None:
    users, jobs = (10, 2) if options.quick else (300, 10)
    with BenchService(options.folder, cpus=jobs) as service:
        added = [service.call("POST", "/v1/users", json={"name": f"u{i}"}) for i in range(users)]
        tokens = [user["token"] for user in added]
        paced = {"listeners": [listener("Slow", seconds=UPDATE_SECONDS)], "checkpoints": {}}
        config = stateful_config(service, epochs=None, iterations=FOREVER) | paced | ONE_DEVICE
        service.submit(config | {"iterations": 1})  # Other users may name only uploads in use.
        job_ids = []
        for token in tokens[:jobs]:
            headers = {"Authorization": f"Bearer {token}"}
            job_ids.append(service.call("POST", "/v1/jobs", json=config, headers=headers)["id"])
        for job_id in job_ids:
            service.first_update(job_id)
        _measure(options, service, job_ids, tokens)


def run(options: Options) -> None:
    _one_token(options)
    _many_users(options)
