"""Measure Trainshed beside its peers, and print Markdown tables.

Each module's docstring gives its method. Compare figures within one run only, on idle cores.
The peers come from the `bench` extra, and the data from Debian's dataset-fashion-mnist.
"""

import argparse
import importlib
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.options import ROOT, Options
from benchmarks.report import print_machine

DEFAULT = ["throughput", "start", "recovery", "logging", "dashboards"]
ALL = [
    *DEFAULT,
    "backlog",
    "checkpoints",
    "scripts",
    "sweeps",
    "wide",
    "history",
    "device",
    "link",
    "outer",
]
PARTS = [f"checkpoints.{part}" for part in ("storage", "blocked", "memory", "progress")]
# A file called logging.py would hide the standard module from the scripts in this folder.
_MODULES = {"logging": "logging_cost"}


def run_one(name: str, quick: bool, repeats: int) -> None:
    if name == "history":
        sizes = ["--events=20000", "--batch=1000", "--database=sqlite"] if quick else []
        subprocess.run([sys.executable, "-m", "benchmarks.history", *sizes], cwd=ROOT, check=True)
        return
    module = importlib.import_module(f"benchmarks.{_MODULES.get(name, name)}")
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        module.run(Options(quick, repeats, Path(folder)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(ALL)} or all; default: the first 5")
    add("--quick", action="store_true", help="tiny sizes: shows that it runs, measures nothing")
    add("--repeats", type=int, metavar="N", help="default: 3, or 1 with --quick")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*ALL, *PARTS, "all"}:
        parser.error(f"no benchmark is called {min(unknown)}; choose from {', '.join(ALL)} and all")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    repeats = arguments.repeats or (1 if arguments.quick else 3)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that all it started is ended.
    print_machine(arguments.quick, repeats)
    failed = []
    for name in ALL if "all" in arguments.names else arguments.names or DEFAULT:
        print(f"\n## {name}", flush=True)
        began = time.monotonic()
        try:
            run_one(name, arguments.quick, repeats)
        except Exception:  # The other benchmarks are still worth their minutes.
            traceback.print_exc()
            failed.append(name)
        print(f"\n`{name}` took {time.monotonic() - began:.0f} s.", flush=True)
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
