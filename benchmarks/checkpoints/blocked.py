"""Seconds that a 1 GB checkpoint of weights and Adam's state holds training up.

Trainshed's figure is the whole gap between two updates with a checkpoint between them. The peers'
is the time of their call, on the same model after an update. Each system's last checkpoint has
time to be written before the next is taken, and none waits for the disk to flush.
"""

import shutil
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.checkpoints.configs import JOB, factory, sized
from benchmarks.checkpoints.jobs import Gaps, network
from benchmarks.options import Options
from benchmarks.report import number, print_table, progress, ratio, spread
from benchmarks.service import BenchService

SHAPES = [
    {"kind": "transformer", "width": 768, "depth": 12},
    {"kind": "mlp", "width": 4400, "depth": 4},
]
REST_SECONDS = 3.0


def _ours(
    service: BenchService, shape: dict[str, Any], options: Options
) -> tuple[list[float], int]:
    config = JOB | {
        "model": factory("network", **shape),
        "iterations": options.repeats + 1,
        "checkpoints": {"every_iterations": 1, "keep_last": 1},
        "listeners": [factory(Gaps.__name__, rest_seconds=0 if options.quick else REST_SECONDS)],
    }
    job_id = service.finish(service.submit(config))["id"]
    size = service.get(f"/v1/jobs/{job_id}/checkpoints")["checkpoints"][-1]["size"]
    gaps = [event["value"] for event in service.events(job_id, name="gap")]
    service.call("DELETE", f"/v1/jobs/{job_id}")
    return gaps, size


def _peers(shape: dict[str, Any], repeats: int, folder: Path) -> tuple[list[float], list[float]]:
    model = network(**shape)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.zeros(4, 8, dtype=torch.long)).sum().backward()
    optimizer.step()
    saves, async_saves = [], []
    for _ in range(repeats):
        folder.mkdir()
        began = time.perf_counter()
        torch.save({"model": model.state_dict(), "adam": optimizer.state_dict()}, folder / "a.pt")
        saves.append(time.perf_counter() - began)
        (folder / "a.pt").unlink()
        with warnings.catch_warnings(action="ignore"):  # That there is no process group.
            began = time.perf_counter()
            state = {"model": model.state_dict(), "adam": optimizer.state_dict()}
            writing = dcp.async_save(state, checkpoint_id=folder, no_dist=True)
            async_saves.append(time.perf_counter() - began)
            writing.result()
        shutil.rmtree(folder)
    return saves, async_saves


def run(options: Options) -> None:
    shapes, rows = [sized(shape, options.quick) for shape in SHAPES], []
    progress("Trainshed")
    with BenchService(options.folder) as service:
        measured = [_ours(service, shape, options) for shape in shapes]
    progress("torch")
    for shape, (ours, size) in zip(shapes, measured, strict=True):
        peers = _peers(shape, options.repeats, options.folder / "peer")
        cells = [*map(spread, (ours, *peers)), *(ratio(ours, peer) for peer in peers)]
        rows.append([shape["kind"], number(size / 1e9), *cells])
    systems = ["Trainshed, s", "`torch.save`, s", "`dcp.async_save`, s"]
    print_table(["model", "GB", *systems, "over `torch.save`", "over `dcp.async_save`"], rows)
