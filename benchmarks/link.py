"""Two nodes on a slow link: Trainshed through HTTP, beside DDP and torch's compression hooks.

The nodes are network namespaces on a bridge, and `tc tbf` limits what each one receives. The peers
run in the same two. Making them takes root.

Time to a loss. The aim is DDP's final validation loss, plus 1%. Each system trains with a cosine
schedule over DDP's count of updates, and over ever more until its final loss meets the aim. Losses
do not depend on the link, so that search runs with no limit. The system's time for an update is
then taken on the limited link, over whole rounds of joins, and multiplied by its count of updates.
Trainshed stores every loss.

Exact training is also timed beside DDP at 1 and 10 Gbit/s.
"""

import math
import subprocess
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.options import Options
from benchmarks.peers import run_on_hosts
from benchmarks.report import number, print_table, progress, ratio, spread
from benchmarks.service import BenchService, seconds_of
from benchmarks.workloads import VALIDATED, Config, for_updates
from tests.support.cluster import WORKERS, Cluster, start_cluster
from tests.support.hosts import RemoteService

ROUND = 32
LENGTHS = (1, 1.15, 1.3, 1.5, 2)
"""The counts of updates that are tried, over DDP's."""
DDP, EXACT, APART = "DDP", "Trainshed, exact", f"Trainshed, joined every {ROUND}"


class Trained(NamedTuple):
    ends: list[float]
    """The time at which each update ended on rank 0."""
    validation_loss: float


class _ClusterService(RemoteService, BenchService):
    """The cluster's service, watched as gently as a local one."""


def _trainshed(service: BenchService, every: int, config: Config) -> Trained:
    if "code" in config:
        config = config | {"code": service.upload(Path(config["code"]))}
    job_id = service.submit(config | {"sync": {"every_iterations": every}})
    job = service.finish(job_id)
    events = service.events(job_id, name="loss", operation="training", rank=0)
    return Trained([seconds_of(each["time"]) for each in events], job["result"]["metrics"]["loss"])


def _peer(cluster: Cluster, folder: Path, hook: str | None, config: Config) -> Trained:
    hosts = [cluster.network.hosts[name] for name in WORKERS]
    return Trained(*run_on_hosts("hooked", {"config": config, "hook": hook}, folder, hosts))


def _limit(gigabits: int | None) -> None:
    shape = f"tbf rate {gigabits}gbit burst 256k latency 100ms" if gigabits else "pfifo"
    for name in WORKERS:
        subprocess.run(["tc", "qdisc", "replace", "dev", name, "root", *shape.split()], check=True)


def _seconds_an_update(train: Callable[[Config], Trained], config: Config, rounds: int) -> float:
    """The first round is the warm-up."""
    ends = train(for_updates(config, (1 + rounds) * ROUND + 1)).ends
    return (ends[-1] - ends[ROUND]) / (rounds * ROUND)


def _updates_to(
    aim: float, train: Callable[[Config], Trained], config: Config
) -> tuple[int, float]:
    """The first count that meets the aim, or else the last one tried, and its loss."""
    for length in LENGTHS:
        updates = round(length * config["iterations"])
        if (loss := train(for_updates(config, updates)).validation_loss) <= aim:
            break
    return updates, loss


def run(options: Options) -> None:
    with start_cluster(options.folder) as cluster:
        cluster.wait_whole()
        service = _ClusterService(cluster.network.hosts["service"])
        peer = partial(_peer, cluster, options.folder)
        systems = {
            DDP: partial(peer, None),
            "DDP, fp16 hook": partial(peer, "fp16"),
            "DDP, PowerSGD of rank 4": partial(peer, "power_sgd"),
            APART: partial(_trainshed, service, ROUND),
            EXACT: partial(_trainshed, service, 1),
        }
        for model, config in VALIDATED.items():
            print(f"\n### {model}")
            _measure(systems, for_updates(config, 40) if options.quick else config, options)


def _measure(
    systems: dict[str, Callable[[Config], Trained]], config: Config, options: Options
) -> None:
    _limit(None)
    needed = {DDP: (config["iterations"], systems[DDP](config).validation_loss)}
    aim = math.inf if options.quick else 1.01 * needed[DDP][1]
    for name in [name for name in systems if name not in (DDP, EXACT)]:
        progress(f"{name}: how many updates")
        needed[name] = _updates_to(aim, systems[name], config)

    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    timed = [*((name, 1) for name in systems), (DDP, 10), (EXACT, 10)]
    for repeat in range(options.repeats):
        for name, gigabits in timed[:: -1 if repeat % 2 else 1]:
            progress(f"round {repeat + 1}: {name} at {gigabits} Gbit/s")
            _limit(gigabits)
            seconds = _seconds_an_update(systems[name], config, 1 if options.quick else 4)
            times[name, gigabits].append(1000 * seconds)

    total = {name: count * median(times[name, 1]) / 1000 for name, (count, _) in needed.items()}
    print_table(
        [
            "at 1 Gbit/s",
            "updates",
            "validation loss",
            "ms an update",
            "seconds",
            "over Trainshed's",
        ],
        (
            [
                name,
                count,
                f"{loss:.4f}" + ("" if loss <= aim else ", short of the aim"),
                spread(times[name, 1]),
                number(total[name]),
                number(total[name] / total[APART]),
            ]
            for name, (count, loss) in needed.items()
        ),
    )
    print_table(
        ["exact training", "Trainshed, ms an update", "DDP", "DDP over Trainshed"],
        (
            [f"{rate} Gbit/s", *map(spread, pair), ratio(*reversed(pair))]
            for rate in (1, 10)
            if (pair := (times[EXACT, rate], times[DDP, rate]))
        ),
    )
