"""One DDP script on two ranks, as a job and under torchrun.

The script trains an MLP of 784-512-512-10 on batches of 128, and reads the clock itself. The time
to the first update runs from before the upload to a ready service, or before torchrun's process is
started, to the end of rank 0's first update. The steady speed leaves out the first fifth.

The systems take turns, and the service stays up, idle, while torchrun runs. "With calls" adds
`trainshed.log` and `trainshed.checkpoint_due` to every update. All must end on the same loss.
"""

import json
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.options import RANKS, Options
from benchmarks.report import print_table, progress, ratio, spread
from benchmarks.service import BenchService
from tests.support.scripts import torchrun

SCRIPT = Path(__file__).with_name("ddp_script.py")


def _as_job(service: BenchService, *args: str) -> str:
    config = {
        "code": service.upload(SCRIPT),
        "script": {"path": SCRIPT.name, "args": args},
        "devices": {"kind": "cpu", "count": RANKS},
    }
    job_id = service.finish(service.submit(config))["id"]
    return "\n".join(line["text"] for line in service.get(f"/v1/jobs/{job_id}/logs")["lines"])


def run(options: Options) -> None:
    length = f"--iterations={20 if options.quick else 600}"
    starts, rates, losses = defaultdict(list), defaultdict(list), set()
    with BenchService(options.folder) as service:
        systems = {
            "Trainshed": partial(_as_job, service),
            "Trainshed, with calls": partial(_as_job, service, "--calls"),
            "torchrun": partial(torchrun, SCRIPT),
        }
        for _ in range(options.repeats):
            for system, launch in systems.items():
                progress(system)
                began = time.time()
                [line] = (line for line in launch(length).splitlines() if line.startswith("{"))
                said = json.loads(line)
                starts[system].append(said["first"] - began)
                rates[system].append(said["rate"])
                losses.add(said["loss"])
    if len(losses) > 1:
        raise RuntimeError(f"the runs ended on different losses: {losses}")

    print_table(
        ["system", "seconds to the first update", "times sooner", "updates a second", "ratio"],
        (
            [
                system,
                spread(starts[system]),
                ratio(starts["torchrun"], starts[system]),
                spread(rates[system]),
                ratio(rates[system], rates["torchrun"]),
            ]
            for system in systems
        ),
    )
