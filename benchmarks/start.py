"""How soon a job trains, how soon its events can be read, and what a tiny job costs.

First update: a small MLP on the digits, on two ranks. The clock starts before the POST to a ready
service, or before `fit()` on a running Ray cluster, and stops at the end of rank 0's first update.
Both load the data in that time. Every start counts, the first one too. A member's job also
has its fence put up in that time.

Event delay: while the large MLP keeps both cores busy, a client long-polls rank 0's losses. An
event's delay runs from the time it was logged to the arrival of the page that holds it.

Packages: the first update of a one-device job whose `environment.pip` is one small wheel from a
local folder. First with a list that the node has never seen, then with the same list again.

Tiny jobs: jobs of ten updates on one device, all submitted at once by eight threads. The clock runs
from the first POST to the last job's end. Being a mean over many jobs, it is measured once.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.options import Options
from benchmarks.peers import run_peer
from benchmarks.report import number, percentiles, print_table, progress, ratio, spread
from benchmarks.service import BenchService, Json, seconds_of
from benchmarks.workloads import MLP, ONE_DEVICE, TINY
from tests.support.wheels import build_wheel

JOB = TINY | {"iterations": 10}
STARTS_PER_REPEAT = 5


def _first_update_seconds(
    service: BenchService, job: Json = JOB, token: str = BenchService.token
) -> float:
    began = time.time()
    headers = {"Authorization": f"Bearer {token}"}
    job_id = service.call("POST", "/v1/jobs", json=job, headers=headers)["id"]
    seconds = seconds_of(service.first_update(job_id)["time"]) - began
    service.finish(job_id, 0.1)
    return seconds


def _package_seconds(service: BenchService, index: int) -> tuple[float, float]:
    wheel = build_wheel(service.home, f"small_wheel_{index}")
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheel.parent)}
    job = JOB | ONE_DEVICE | {"environment": {"pip": [f"small-wheel-{index}"], "vars": variables}}
    return _first_update_seconds(service, job), _first_update_seconds(service, job)


def _event_delays_ms(service: BenchService, seconds: float) -> list[float]:
    delays, cursor = [], None
    with service.training(MLP) as job_id:
        began = time.time()
        while time.time() < began + seconds:
            query = {"name": "loss", "rank": 0, "after": cursor, "wait": 5}
            page = service.get(f"/v1/jobs/{job_id}/events", **query)
            arrived, cursor = time.time(), page["cursor"]
            logged = (seconds_of(event["time"]) for event in page["events"])
            delays += [(arrived - then) * 1000 for then in logged if then >= began]
    return delays


def _tiny_jobs_seconds(service: BenchService, count: int) -> float:
    began = time.time()
    with ThreadPoolExecutor(8) as threads:
        job_ids = list(threads.map(service.submit, [JOB | ONE_DEVICE] * count))
    return max(seconds_of(service.finish(job_id)["ended_at"]) for job_id in job_ids) - began


def run(options: Options) -> None:
    count = 6 if options.quick else 100
    with BenchService(options.folder) as service:
        progress("Trainshed")
        starts = options.repeats * STARTS_PER_REPEAT
        ours = [_first_update_seconds(service) for _ in range(starts)]
        token = service.call("POST", "/v1/users", json={"name": "member"})["token"]
        members = [_first_update_seconds(service, token=token) for _ in range(starts)]
        new, again = zip(
            *(_package_seconds(service, n) for n in range(options.repeats)), strict=True
        )
        delays = _event_delays_ms(service, 2 * options.repeats)
        seconds = _tiny_jobs_seconds(service, count)
    progress("Ray Train")
    task = {"measure": "start", "config": JOB, "repeats": options.repeats}
    theirs = run_peer("ray_train", task, options.folder)

    print_table(
        ["system", "starts", "seconds to the first update", "over Trainshed"],
        (
            [system, len(values), spread(values), ratio(values, ours)]
            for system, values in (
                ("Trainshed", ours),
                ("Trainshed, a member's job", members),
                ("Ray Train", theirs),
            )
        ),
    )
    print_table(
        ["`environment.pip`", "seconds to the first update"],
        [["a new list", spread(new)], ["the same list again", spread(again)]],
    )
    print_table(
        ["events", "logged to read, ms: p50", "p99", "most"],
        [[f"{len(delays):,}", *percentiles(delays)]],
    )
    print_table(
        ["tiny jobs at once", "seconds to the last one's end", "seconds a job"],
        [[count, number(seconds), number(seconds / count)]],
    )
