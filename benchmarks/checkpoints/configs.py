"""Configs for the code in `jobs.py`."""

from pathlib import Path
from typing import Any

from benchmarks.workloads import COMMON, ONE_DEVICE, Config


def factory(name: str, **args: Any) -> Config:
    return {"type": "python", "factory": f"jobs:{name}", "args": args}


JOB: Config = {
    **COMMON,
    **ONE_DEVICE,
    "code": str(Path(__file__).with_name("jobs.py")),
    "data": factory("tokens"),
    "batch_size": 4,
}


def sized(shape: dict[str, Any], quick: bool) -> dict[str, Any]:
    return shape | {"width": 64, "depth": 2} if quick else shape
