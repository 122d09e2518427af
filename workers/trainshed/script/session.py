"""Trainshed's side of a script's own process: what `calls` calls."""

import operator
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any, SupportsFloat, SupportsIndex

from trainshed.device.backlog import Backlog
from trainshed.script.channel import Channel, Saved
from trainshed.script.exiting import end_process, flush_open_files
from trainshed.script.peers import Peers, Placement
from trainshed.script.schedule import Schedule
from trainshed.script.state import load_state, restored_folder
from trainshed.training.reporter import Reporter
from trainshed_core.at import At, Operation
from trainshed_core.config import JobConfig
from trainshed_core.config.base import MAX_COUNT
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec, Progress, Rendezvous, Suspended

_OPERATIONS = {str(operation): operation for operation in Operation} | {
    "validation": Operation.TRAINING_VALIDATION
}


class Session:
    def __init__(
        self, spec: AttemptSpec, config: JobConfig, channel: Channel, rendezvous: Rendezvous
    ) -> None:
        self.reporter = Reporter(channel, caller="trainshed")
        self.restored = restored_folder(spec)
        self.work_dir = Path(spec.work_dir)
        self._spec, self._channel = spec, channel
        self._place = Placement.of(spec)
        self._peers = Peers(self._place, rendezvous, "scripts")
        self._backlog = Backlog(spec)
        state = load_state(spec)
        self._clock = state.logged
        self._saved_iteration = state.iteration
        self._done = state.iteration + 1
        """How many updates the script has made, as far as its calls tell."""
        self._schedule = Schedule(
            config.checkpoints, channel, self._peers, self._done, self._clock.epoch
        )
        self._best = config.checkpoints.best.metric if config.checkpoints.best else None
        self._checkpoints = 0
        self._total: int | None = None
        self._has_asked = False
        self._reports_calls = config.stall_timeout_seconds is not None
        self._thread = threading.get_native_id()

    def place(self, name: object, iteration: Any, epoch: Any, operation: str) -> At:
        """The tag of a value of `name`. `iteration` and `epoch` may be None."""
        if (known := _OPERATIONS.get(operation)) is None:
            raise JobError(
                f"trainshed: the operation is {operation!r}; use one of {', '.join(_OPERATIONS)}"
            )
        epoch, iteration = self._clock.place(
            f"{known}/{name}", _index(iteration, "iteration"), _index(epoch, "epoch")
        )
        return At(epoch, iteration, self._spec.rank, self._thread, None, known)

    def log(
        self,
        name: str,
        value: SupportsFloat,
        weight: SupportsFloat,
        iteration: SupportsIndex | None,
        epoch: SupportsIndex | None,
        operation: str,
    ) -> None:
        at = self.place(name, iteration, epoch, operation)
        known = len(self.reporter.series)
        self.reporter.log(name, value, weight, at)
        if name == self._best and at.operation is Operation.TRAINING_VALIDATION:
            self._schedule.validated = True
        if len(self.reporter.series) > known:  # A new curve shows at once.
            self.reporter.hurry()

    def set_total_iterations(self, count: SupportsIndex) -> None:
        self._total = _index(count, "total") or None
        self._report()

    def checkpoint_due(self, iteration: SupportsIndex | None, epoch: SupportsIndex | None) -> bool:
        clock = self._clock
        if (given := _index(iteration, "iteration")) is not None:
            self._done = given + 1
        else:
            self._done = max(self._done, clock.iteration or 0) + 1
        if (given := _index(epoch, "epoch")) is not None:
            clock.epoch = given
        if not self._has_asked:
            self._has_asked = True
            self._report()
            self.reporter.hurry()
        elif self._reports_calls:
            self._report()
        return self._schedule.due(self._done, clock.epoch)

    @contextmanager
    def checkpoint(self, iteration: SupportsIndex, epoch: SupportsIndex | None) -> Iterator[Path]:
        last = _index(iteration, "iteration")
        if last is None or last < self._saved_iteration:
            raise JobError(
                f"trainshed.checkpoint({last}): the last checkpoint was of iteration "
                f"{self._saved_iteration}. Count updates across epochs, and after a restart go on "
                "from trainshed.restored()"
            )
        if (given := _index(epoch, "epoch")) is not None:
            self._clock.epoch = given
        # Named alike on every node, for libraries that save to the path that rank 0 tells them.
        name = f"checkpoint-{self._checkpoints}-{self._place.local_rank}"
        folder = self.work_dir / name
        self._checkpoints += 1
        self._backlog.add(folder)
        [suspending] = self._peers.roll_call(bytes([self._schedule.suspending]))
        started = monotonic()
        try:
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        flush_open_files()
        self.reporter.flush()
        at = At(self._clock.epoch, last, self._spec.rank, self._thread, None, Operation.TRAINING)
        self._channel.send(Saved(at, str(folder), self._clock, self._schedule.begin()))
        self._channel.wait_for_release()
        if suspending:
            # No exception, which the script might swallow, or answer by saving a "final" model.
            self._channel.send(Suspended())
            end_process(0)
        self._saved_iteration, self._done = last, last + 1
        self._schedule.taken(self._done, at.epoch, monotonic() - started)

    def close(self, exit_code: int) -> None:
        """Call it as the script's process ends."""
        self.reporter.flush()
        if not exit_code:  # A failure ends the other ranks.
            self._peers.leave()

    def _report(self) -> None:
        """The supervisor fills in where the script is."""
        self.reporter.progress = Progress(At(), None, self._total, self._has_asked)


def _index(value: Any, role: str) -> int | None:
    if value is None:
        return None
    try:
        index = operator.index(value)
    except TypeError:
        index = -1
    if not 0 <= index <= MAX_COUNT:
        raise JobError(f"trainshed: the {role} must be a whole number from 0 up, not {value!r:.50}")
    return index
