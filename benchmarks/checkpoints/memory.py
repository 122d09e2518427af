"""A rank's peak memory through a checkpoint, a pause, a restore and another checkpoint.

It is the largest `VmHWM` of any rank in either attempt, so it includes torch itself and mapped
files. The unsharded job runs on one device, where it needs no buffers for its gradients' sum.
"""

import re
from pathlib import Path

from benchmarks.checkpoints.configs import JOB, factory, sized
from benchmarks.options import Options
from benchmarks.report import number, print_table, progress
from benchmarks.service import BenchService
from benchmarks.workloads import Config

RANKS = 4
SHAPES = [
    {"kind": "transformer", "width": 768, "depth": 16},
    {"kind": "mlp", "width": 2560, "depth": 20},
]


def _peak_after_checkpoint(service: BenchService, job_id: str, attempt: int) -> int:
    for _ in service.watch(job_id, 0.2):
        kept = service.get(f"/v1/jobs/{job_id}/checkpoints")["checkpoints"]
        if any(checkpoint["attempt"] == attempt for checkpoint in kept):
            break
    texts = (
        Path(f"/proc/{device['pid']}/status").read_text() for device in service.devices(job_id)
    )
    return max(int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) for text in texts) * 1024


def _peak(service: BenchService, config: Config) -> int:
    with service.training(config | {"checkpoints": {"every_iterations": 3}}) as job_id:
        saving = _peak_after_checkpoint(service, job_id, attempt=0)
        service.call("POST", f"/v1/jobs/{job_id}/pause")
        service.wait(job_id, "paused")
        service.call("POST", f"/v1/jobs/{job_id}/resume")
        restoring = _peak_after_checkpoint(service, job_id, attempt=1)
    service.call("DELETE", f"/v1/jobs/{job_id}")
    return max(saving, restoring)


def run(options: Options) -> None:
    service, rows = BenchService(options.folder), []
    service.settings["cpus"] = RANKS
    sharded = JOB | {"sharding": "fsdp", "devices": {"kind": "cpu", "count": RANKS}}
    with service:
        for shape in (sized(shape, options.quick) for shape in SHAPES):
            progress(shape["kind"])
            whole = _peak(service, JOB | {"model": factory("network", **shape)})
            for meta in (False, True):
                peak = _peak(service, sharded | {"model": factory("network", meta=meta, **shape)})
                figures = map(number, (whole / 2**20, peak / 2**20, peak / whole))
                rows.append([shape["kind"], "meta" if meta else "cpu", *figures])
    header = [
        "model",
        "built on",
        "unsharded, MiB",
        f"FSDP on {RANKS} ranks, MiB",
        "over unsharded",
    ]
    print_table(header, rows)
