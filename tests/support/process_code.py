"""Job code that looks at its own process, or does odd things to it."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from trainshed import Listener


class Evaluate(Listener):
    """Saves the value of each expression, on every rank, as the artifact `<rank>.json`."""

    def __init__(self, **expressions):
        self.expressions = expressions

    def on_train_start(self, run, at):
        names = {"os": os, "sys": sys, "torch": torch, "argparse": argparse}
        values = {key: eval(text, names) for key, text in self.expressions.items()}
        (run.artifact_dir / f"{at.rank}.json").write_text(json.dumps(values))


class Fork(Listener):
    def on_batch_end(self, run, at):
        if at.iteration > 1:
            return
        if not (pid := os.fork()):
            if at.iteration == 0:
                sys.exit(3)
            raise ValueError("raised in the child")
        print(f"the child gave {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}")


class Daemon(Listener):
    """Leaves a process behind that has a session of its own, and whose parent has gone."""

    def __init__(self, pid_file, hang=False):
        self.pid_file, self.hang = pid_file, hang

    def on_batch_end(self, run, at):
        if at.iteration == 0:
            line = 'setsid sleep 300 & echo $! > "$0.new"; mv "$0.new" "$0"'
            subprocess.run(["sh", "-c", line, self.pid_file], check=True)
            while self.hang:
                print("\rstill going", end="")
                time.sleep(0.2)


class Scribe(Listener):
    """Rewrites one artifact at each update, appends to another, and keeps its newest samples."""

    log = None

    def on_batch_end(self, run, at):
        self.log = self.log or (run.artifact_dir / f"log-{at.rank}.txt").open("a")
        print(at.iteration, file=self.log)
        if at.rank == run.world_size - 1:
            torch.save(torch.full([50_000], at.iteration), run.artifact_dir / "rewritten.pt")
            Path(run.artifact_dir, f"sample-{at.iteration}").write_text(str(at.iteration))
            Path(run.artifact_dir, f"sample-{at.iteration - 2}").unlink(missing_ok=True)
        if (at.iteration, at.rank, run.attempt) == (24, run.world_size - 1, 0):
            (run.artifact_dir / "rewritten.pt").write_bytes(b"half")
            os.kill(os.getpid(), 9)
