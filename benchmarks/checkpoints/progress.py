"""How fast a job with default checkpoints gets on while a rank is killed every 15 seconds.

The job first runs unbroken, which gives its rate. Then its last rank is killed three times. Its
progress is the updates between the checkpoints that the first and the third restart began from,
over the time between those two kills.
"""

import os
import signal
import time

from benchmarks.options import Options
from benchmarks.report import number, print_table, progress
from benchmarks.service import BenchService, seconds_of
from benchmarks.workloads import MLP, TRANSFORMER, Config

UNBROKEN_SECONDS, PERIOD_SECONDS, KILLS = 8, 15, 3


def _rates(service: BenchService, config: Config, period: float) -> tuple[float, float]:
    """Updates a second: unbroken, and with the kills."""
    with service.training(config | {"max_restarts": KILLS}) as job_id:
        first_kill, kills, starts = time.monotonic() + UNBROKEN_SECONDS, [], []
        for kill in range(KILLS):
            pid = service.devices(job_id)[-1]["pid"]
            time.sleep(max(first_kill + kill * period - time.monotonic(), 0))
            kills.append(time.monotonic())
            os.kill(pid, signal.SIGKILL)
            starts.append(service.first_update(job_id, attempt=kill + 1)["at"]["iteration"])
    events = service.events(job_id, name="loss", rank=0, attempt=0)
    if len(events) < 10:
        raise RuntimeError(f"the job took no checkpoint in its first {UNBROKEN_SECONDS} seconds")
    first, last = events[len(events) // 10], events[-1]  # After the warm-up.
    updates = last["at"]["iteration"] - first["at"]["iteration"]
    unbroken = updates / (seconds_of(last["time"]) - seconds_of(first["time"]))
    return unbroken, (starts[-1] - starts[0]) / (kills[-1] - kills[0])


def run(options: Options) -> None:
    rows = []
    with BenchService(options.folder) as service:
        for name, config in {"MLP": MLP, "transformer": TRANSFORMER}.items():
            progress(name)
            unbroken, killed = _rates(service, config, 3 if options.quick else PERIOD_SECONDS)
            rows.append([name, *map(number, (unbroken, killed, killed / unbroken))])
    print_table(["model", "unbroken, updates/s", "with kills, updates/s", "share"], rows)
