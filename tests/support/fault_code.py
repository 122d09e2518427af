"""Job code that makes things go wrong at a chosen place."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

from trainshed import Listener, Operation


class Fault(Listener):
    """Does `action` in `hook`, on one rank, at one iteration, in the first `attempts`."""

    operations = (Operation.TRAINING, Operation.TRAINING_VALIDATION)

    def __init__(self, action="nothing", hook="batch", iteration=0, rank=1, attempts=1, gate=None):
        self.action, self.hook, self.iteration = action, hook, iteration
        self.rank, self.attempts, self.gate = rank, attempts, gate

    def on_batch_end(self, run, at):
        hook = "batch" if at.operation == Operation.TRAINING else "validation"
        due = (
            at.iteration >= self.iteration
            if self.action == "dawdle"
            else at.iteration == self.iteration
        )
        if due and (hook, at.rank) == (self.hook, self.rank) and run.attempt < self.attempts:
            getattr(self, self.action)()

    def nothing(self):
        pass

    def dawdle(self):
        """Leaves the test time to act, until it makes the gate's file."""
        if not (self.gate and Path(self.gate).exists()):
            time.sleep(0.25)

    def hang(self):
        time.sleep(600)

    def throw(self):
        print("about to throw")
        raise ValueError("thrown on purpose")

    def kill(self, number=signal.SIGKILL):
        time.sleep(0.3)  # So that events after the last checkpoint have left the process.
        os.kill(os.getpid(), number)

    def freeze(self):
        self.kill(signal.SIGSTOP)

    def kill_actor(self):
        time.sleep(0.3)
        psutil.Process().parent().parent().kill()
        self.hang()

    def kill_in_next_checkpoint(self):
        from trainshed.training.checkpoints.staging import StagedFile

        def save_half(_file, folder, name):
            Path(folder, name).write_bytes(b"half a file")
            self.kill()

        StagedFile.save = save_half

    def spawn(self):
        subprocess.Popen(["sleep", "600"])
        self.hang()


class Slow(Listener):
    def __init__(self, seconds):
        self.seconds = seconds

    def on_batch_end(self, run, at):
        time.sleep(self.seconds)


class Diary(Listener):
    """Appends each epoch to an artifact, and says what its environment holds."""

    def __init__(self, show=(), preface=None):
        self.show, self.preface = show, preface

    def on_train_start(self, run, at):
        if at.rank == 0 and self.preface:
            (run.artifact_dir / "preface.txt").write_text(self.preface)
        for name in self.show:
            print(f"{name}={os.environ.get(name)}")

    def on_epoch_end(self, run, at):
        if at.rank == 0:
            with (run.artifact_dir / "epochs.txt").open("a") as file:
                print(at.epoch, file=file)


class Journal(Listener):
    """At every update it appends to one artifact, rewrites one, adds one and removes one."""

    def on_batch_end(self, run, at):
        if at.rank == 0:
            folder, number = run.artifact_dir, at.iteration
            with (folder / "journal.txt").open("a") as file:
                print(number, file=file)
            (folder / "latest.bin").write_bytes(number.to_bytes(4) * 1000)
            (folder / f"sample-{number}.txt").write_text(str(number))
            (folder / f"sample-{number - 2}.txt").unlink(missing_ok=True)


class Ballast(Listener):
    """Writes an artifact of several chunks."""

    def on_train_end(self, run, at):
        if at.rank == run.world_size - 1:
            (run.artifact_dir / "ballast.bin").write_bytes(bytes(range(256)) * 70_000)


class Sleep(Listener):
    """Makes one rank's every update take longer."""

    def __init__(self, rank, seconds):
        self.rank, self.seconds = rank, seconds

    def on_batch_end(self, run, at):
        if at.rank == self.rank:
            time.sleep(self.seconds)


class Hold(Listener):
    """From `iteration` on, an update takes three seconds, until the test makes the gate's file."""

    def __init__(self, iteration, gate):
        self.iteration, self.gate = iteration, Path(gate)

    def on_batch_end(self, run, at):
        for _ in range(30 if at.iteration > self.iteration else 0):
            if not self.gate.exists():
                time.sleep(0.1)
