"""Runs a job here, and reports and saves what came of it."""

import asyncio
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from trainshed.device.environment import HASH_SEED, read_secrets, search_path
from trainshed.device.packages import Packages, install
from trainshed.device.startup import Consulted
from trainshed.device.workspace import Workspace
from trainshed_core.config import JobConfig
from trainshed_core.launch import Folders, node_folder
from trainshed_core.protocol import AttemptSpec, Failed

_RESTARTED = "TRAINSHED_LOCAL_RESTARTED"
_DEBUGGERS = ("bdb", "pydevd")


def run_job(config: JobConfig, output: Path | None, as_json: bool) -> int:
    """Call `set_up_process` first. Gives the exit code, or raises JobError if it cannot start."""
    node, values = node_folder(), config.model_dump(mode="json")
    # Not at the top, since numpy and torch read variables as they are imported.
    from trainshed.local.gang import choose_devices, run_gang
    from trainshed.local.results import Results, holds_results

    devices, output = choose_devices(config.devices), output and output.absolute()
    job_id = f"local{secrets.token_hex(4)}"
    workspace = Workspace(node, job_id, 0)
    work, artifacts = (str(workspace.root / name) for name in (Folders.WORK, Folders.ARTIFACTS))
    cache = str(node / "cache")
    specs = [
        AttemptSpec(job_id, 0, values, rank, len(devices), device, work, artifacts, cache)
        for rank, device in enumerate(devices)
    ]
    try:
        results = Results(values, workspace, len(devices))
        with chdir(work), _stdout_to_stderr() if as_json else nullcontext():
            rank, outcome, interrupted = run_gang(specs, results)
        if output and isinstance(outcome, Failed) and holds_results(output):
            output /= job_id  # What a broken run leaves must not replace them.
        files = results.save(output) if output else []
    finally:
        workspace.leave()
    if isinstance(outcome, Failed):
        print(outcome.traceback or "", end="", file=sys.stderr)
        state, reason = "failed", f"rank {rank}: {outcome.message}"
        if interrupted:
            state, reason = "cancelled", "interrupted"
    else:
        state, reason = "succeeded", getattr(outcome, "reason", "")
    _report({"state": state, "reason": reason, "result": results.result()}, files, as_json)
    return {"succeeded": 0, "failed": 1, "cancelled": 130}[state]


def set_up_process(config: JobConfig, may_restart: bool) -> None:
    """Give this process the variables and packages that the service would give a rank.

    With `may_restart`, it runs its command line again where Python must start with other variables.
    """
    environment, cache, packages = config.environment, node_folder() / "cache", None
    read_secrets(environment.secrets)
    variables = {"PYTHONHASHSEED": HASH_SEED, **environment.vars}
    if environment.pip:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        packages = asyncio.run(install(environment.pip, cache, os.environ | variables))
    if not os.environ.pop(_RESTARTED, None):
        _set_variables(variables, packages, may_restart)
    os.environ["OMP_NUM_THREADS"] = variables.get(
        "OMP_NUM_THREADS", str(config.devices.cpus_per_device)
    )
    if packages:
        packages.activate()
    sys.argv = ["trainshed"]


def _set_variables(variables: dict[str, str], packages: Packages | None, may_restart: bool) -> None:
    at_start = Consulted().variables_among(variables)
    late = [name for name, value in at_start.items() if os.environ.get(name) != value]
    own = variables.get("PYTHONPATH")
    site = str(packages.site) if packages else None
    if own or site:
        variables |= {"PYTHONPATH": search_path(own, site, os.environ.get("PYTHONPATH"))}
    os.environ.update(variables)
    if may_restart and (late or own or site) and not any(d in sys.modules for d in _DEBUGGERS):
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_RESTARTED: "1"}
        )
    sys.path[:0] = [path for path in (own or "").split(os.pathsep) if path.startswith("/")]
    if late:
        settings = " ".join(f"{name}={at_start[name]}" for name in late)
        print(f"To run as the service would, start Python with {settings}", file=sys.stderr)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _report(job: dict[str, Any], files: list[Path], as_json: bool) -> None:
    if as_json:
        print(to_json(job | {"files": files}, indent=2, inf_nan_mode="strings").decode())
        return
    print(f"{job['state']}: {job['reason']}", file=sys.stderr)
    if result := job["result"]:
        scores = "  ".join(f"{name} {value:.6g}" for name, value in result["metrics"].items())
        print(f"result at iteration {result['iteration']}: {scores}")
    for file in files:
        print(f"saved {file}", file=sys.stderr)
