"""Runs a job's ranks as forked processes, with pipes in place of Ray and the service."""

import hashlib
import multiprocessing
import os
import shutil
import tempfile
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from msgspec import msgpack, structs
from safetensors.torch import load

from trainshed import pacing
from trainshed.training.attempt import run_attempt
from trainshed_core.at import At
from trainshed_core.events import EventBatch
from trainshed_core.protocol import (
    AttemptSpec,
    CheckpointPart,
    Failed,
    Finished,
    Message,
    Outcome,
)
from trainshed_core.tensor_files import MODEL, LocalFolder

SILENCE_SECONDS = 240

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "tests.support.preloaded", __name__])


class Event(NamedTuple):
    name: str
    value: float
    weight: float
    at: At


class PipeLink:
    """Hands out each of `commands` at the call of `receive` that its key counts, from 0."""

    def __init__(self, pipe, commands):
        self._pipe, self._commands = pipe, commands
        self._polls = 0
        self._sending = threading.Lock()

    def send(self, message):
        with self._sending:
            self._pipe.send_bytes(msgpack.encode(message))

    def receive(self):
        self._polls += 1
        return self._commands.get(self._polls - 1)


def _rank(spec, pipe, commands, prepare, listener):
    if listener is not None:
        rendezvous = structs.replace(spec.rendezvous, listen_fd=listener.fileno())
        spec = structs.replace(spec, rendezvous=rendezvous)
    pacing.INTERIM_SECONDS = SILENCE_SECONDS  # So that no test depends on the clock.
    if prepare:
        prepare()
    run_attempt(spec, PipeLink(pipe, commands))
    os._exit(0)


@dataclass
class Saved:
    """A whole checkpoint."""

    folder: Path
    parts: list[CheckpointPart]

    @property
    def iteration(self):
        return self.parts[0].at.iteration

    @property
    def weights(self):
        return load(self.model_file)

    @property
    def model_file(self):
        """The bytes that a download gives."""
        return b"".join(LocalFolder(self.folder).plain_chunks(MODEL))


@dataclass
class Result:
    folder: Path
    messages: list[list[Message]]
    """Of each rank."""
    checkpoints: list[Saved] = field(default_factory=list)

    def of(self, kind, rank=0):
        return [message for message in self.messages[rank] if isinstance(message, kind)]

    @property
    def outcomes(self):
        """None for a rank that died."""
        return [
            sent[-1] if sent and isinstance(sent[-1], Outcome) else None for sent in self.messages
        ]

    @property
    def failure(self):
        return next(x for x in self.outcomes if isinstance(x, Failed) and not x.echo)

    @property
    def weights(self):
        return self.checkpoints[-1].weights

    def finished(self):
        for outcome in self.outcomes:
            assert isinstance(outcome, Finished), "\n".join(
                getattr(x, "traceback", None) or repr(x) for x in self.outcomes
            )
        return self

    def events_of(self, rank):
        events = []
        for batch in self.of(EventBatch, rank):
            assert batch.first == len(events)
            for series, frame, epoch, iteration, thread, _, value, weight in batch.rows.tolist():
                name, operation = batch.series[series]
                at = At(epoch, iteration, rank, thread, batch.frames[frame], operation)
                events.append(Event(name, value, weight, at))
        return events

    def events(self, name, operation="training"):
        events = (event for rank in range(len(self.messages)) for event in self.events_of(rank))
        found = [e for e in events if e.name == name and e.at.operation == operation]
        return sorted(found, key=lambda event: (event.at.iteration, event.at.rank))

    def values(self, name, operation="training"):
        return [event.value for event in self.events(name, operation)]

    def curve(self, name="loss", operation="training"):
        """At each iteration, the weighted mean over the ranks."""
        sums = {}
        for event in self.events(name, operation):
            total, weight = sums.get(event.at.iteration, (0, 0))
            sums[event.at.iteration] = total + event.value * event.weight, weight + event.weight
        return [total / weight if weight else 0.0 for total, weight in sums.values()]

    def _collect(self):
        parts = [self.of(CheckpointPart, rank) for rank in range(len(self.messages))]
        for number, whole in enumerate(zip(*parts, strict=False)):
            folder = self.folder / f"stored-{number}"
            folder.mkdir()
            for part in whole:
                assert part.number == number
                for file in part.files:
                    target = folder / file.name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    data = Path(shutil.move(Path(part.folder, file.name), target)).read_bytes()
                    assert (len(data), hashlib.sha256(data).hexdigest()) == (file.size, file.sha256)
            self.checkpoints.append(Saved(folder, list(whole)))


def run_ranks(
    config, folder, ranks=1, *, commands=None, prepare=None, kind="cpu", listener=None, **spec
):
    """Run one attempt to its end. Nothing collects its checkpoints before that.

    `commands` go to rank 0, as `PipeLink` describes. Each rank calls `prepare` first.
    """
    folder = Path(tempfile.mkdtemp(dir=folder))
    for name in ("work", "artifacts", "cache"):
        (folder / name).mkdir()
    for key in spec.keys() & {"resume_from", "init_from"}:
        spec[key] = str(spec[key].folder)
    result = Result(folder, [[] for _ in range(ranks)])
    pipes, processes = {}, []
    try:
        for rank in range(ranks):
            own = AttemptSpec(
                job_id="job",
                attempt=0,
                config=config,
                rank=rank,
                world_size=ranks,
                device="cpu" if kind == "cpu" else f"cuda:{rank}",
                work_dir=str(folder / "work"),
                artifact_dir=str(folder / "artifacts"),
                cache_dir=str(folder / "cache"),
                **spec,
            )
            reader, writer = _context.Pipe(duplex=False)
            first = rank == 0
            arguments = (
                own,
                writer,
                (commands or {}) if first else {},
                prepare,
                listener if first else None,
            )
            processes.append(_context.Process(target=_rank, args=arguments))
            processes[-1].start()
            writer.close()
            pipes[reader] = rank
        while pipes:
            ready = wait(list(pipes), SILENCE_SECONDS)
            assert ready, f"the ranks are stuck: {result.outcomes}"
            for pipe in ready:
                try:
                    message = msgpack.decode(pipe.recv_bytes(), type=Message)
                    result.messages[pipes[pipe]].append(message)
                except EOFError:
                    pipe.close()
                    del pipes[pipe]
    finally:
        for process in processes:
            process.kill()
            process.join()
    result._collect()
    return result
