"""One rank's attempt at a script job: fork the script, and supervise it to its end."""

import io
import os
import select
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from time import monotonic

from msgspec import structs

from trainshed.device.exits import describe_exit
from trainshed.script.channel import Channel, Saved
from trainshed.script.checkpoints import CheckpointSender
from trainshed.script.exiting import end_process
from trainshed.script.folder import WorkingCopy
from trainshed.script.peers import Peers, Placement, find_rendezvous, serve_store
from trainshed.script.printed import PrintedSeries
from trainshed.script.program import run_program
from trainshed.script.state import load_state
from trainshed.script.tensorboard import EventFiles
from trainshed.script.uplink import Uplink
from trainshed.training.checkpoints.inputs import InputRecord
from trainshed.training.failure import failure
from trainshed.training.reporter import Reporter
from trainshed_core.at import At, Operation
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.locks import locked
from trainshed_core.protocol import (
    AttemptSpec,
    Failed,
    Finished,
    Link,
    Outcome,
    Progress,
    Suspend,
    Suspended,
)

TICK_SECONDS = 0.05
"""How often a silent script's supervisor looks for commands and for the script's end."""
FILES_SECONDS = 0.25
"""How often it looks at the files that the script writes."""
MAX_SEARCH_SHARE = 0.01
"""The search for new files takes no more of its time, however many files the script has."""
_GATHER_SECONDS = 0.005
"""A pause after output, or each printed line would take the core from the script."""
_READ_BYTES = 2**20
"""More than a pipe holds, so that one read takes all that has been printed."""


def run_script(spec: AttemptSpec, link: Link) -> None:
    """Run this rank's part of the job. The last message sent is an `Outcome`."""
    try:
        outcome = _Supervisor(spec, link).run()
    except BaseException as error:
        outcome = failure(error, None, has_worked=False)
    with suppress(OSError):  # With the link gone there is nobody left to tell.
        link.send(outcome)


class _Supervisor:
    def __init__(self, spec: AttemptSpec, link: Link) -> None:
        self._spec = spec
        config = self._config = JobConfig.model_validate(spec.config)
        assert config.script is not None
        self._copy = WorkingCopy(spec, config)
        with locked(Path(spec.work_dir)):
            self._copy.make()
            self._rendezvous = find_rendezvous(spec)
        place, state = Placement.of(spec), load_state(spec)
        at = At(state.logged.epoch, max(state.iteration, 0), spec.rank, 0, None, Operation.TRAINING)
        self._uplink = Uplink(link, at)
        self._channel = Channel()
        self._peers = Peers(place, self._rendezvous, "supervisors")
        self._inputs = InputRecord(spec, self._uplink.send)
        if place.local_rank == 0:
            self._inputs.check()
        self._checkpoints = CheckpointSender(
            spec, config.checkpoints.best, state, self._peers, self._uplink, self._inputs
        )
        self._printed = PrintedSeries(config.script, spec.rank, state.printed)
        self._event_files = EventFiles(self._copy, spec.rank) if place.local_rank == 0 else None
        """A node's ranks share their files, and the first follows them."""
        self._next_search = self._next_read = monotonic() + FILES_SECONDS
        self._refused: set[str] = set()
        self._said: Progress = Progress(at, None, None, suspendable=False)
        """What the script last said of itself."""
        self._store: object | None = None
        self._outcome: Suspended | Failed | None = None

    def run(self) -> Outcome:
        pid = self._fork()
        serves_store = self._rendezvous.listen_fd is not None
        code = None
        try:
            # Only now, since threads do not survive a fork.
            if serves_store and self._spec.world_size > 1:
                self._store = serve_store(self._rendezvous)
            self._reporter = Reporter(self._uplink, caller="trainshed")
            self._report(is_active=True)
            self._reporter.hurry()
            self._inputs.begin()
            code = self._follow(pid)
            self._inputs.wait()
        finally:
            if code is None:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                for finish in (self._checkpoints.wait, self._catch_up):
                    with suppress(Exception):  # The first fault is the one to report.
                        finish()
        self._take_messages()
        self._feed(b"\n")
        self._catch_up()
        outcome = self._outcome_of(code)
        self._checkpoints.wait()
        if isinstance(outcome, Failed):
            self._copy.publish()  # The node's first rank may be killed before it does.
        else:
            # The node's other scripts may still write files, and any may need the store.
            self._peers.arrive("ended", wait=self._event_files is not None)
            self._peers.arrive("left", wait=serves_store)
            self._catch_up()
        self._report(is_active=False)
        self._reporter.close()
        if isinstance(outcome, Finished) and self._spec.rank == 0 and self._spec.attempt == 0:
            for name in sorted(self._printed.unmatched):
                _note(f"script.metrics.{name} matched no line that rank 0 printed")
        return outcome

    def _fork(self) -> int:
        self._output, their_output = os.pipe()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        if pid := os.fork():
            os.close(their_output)
            os.set_blocking(self._output, False)
            self._channel.script_end.close()
            return pid
        try:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(their_output, stream.fileno())
                if isinstance(stream, io.TextIOWrapper):
                    stream.reconfigure(line_buffering=True)
            for descriptor in (their_output, self._output, self._rendezvous.listen_fd):
                if descriptor is not None:
                    os.close(descriptor)
            self._channel.supervisor_end.close()
            run_program(self._spec, self._config, self._copy, self._channel, self._rendezvous)
        except BaseException:
            traceback.print_exc()
        finally:
            end_process(1)

    def _follow(self, pid: int) -> int:
        """Pass on what the script sends, prints and writes, and give its exit code."""
        output_is_open = True
        while True:
            ended, status = os.waitpid(pid, os.WNOHANG)
            data = self._read_output()
            if ended:
                return os.waitstatus_to_exitcode(status)
            output_is_open = output_is_open and data != b""
            has_spoken = self._take_messages()
            has_written = self._follow_files(now=False)
            self._report(is_active=bool(data) or has_spoken or has_written)
            self._checkpoints.check()
            while (command := self._uplink.receive()) is not None:
                if isinstance(command, Suspend):
                    self._channel.ask_to_suspend()
            self._wait(output_is_open, has_printed=bool(data))

    def _wait(self, output_is_open: bool, has_printed: bool) -> None:
        """Until the script may have something new, or for a tick."""
        channel, listener = self._channel.supervisor_end, self._rendezvous.listen_fd
        watched = select.poll()
        if not channel.closed:
            watched.register(channel, select.POLLIN)
        if output_is_open and not has_printed:
            watched.register(self._output, select.POLLIN)
        if listener is not None and self._store is None:  # Most lone scripts never connect.
            watched.register(listener, select.POLLIN)
        is_ending = channel.closed and not output_is_open
        seconds = _GATHER_SECONDS if has_printed or is_ending else TICK_SECONDS
        if listener in dict(watched.poll(1000 * seconds)):
            self._store = serve_store(self._rendezvous)

    def _read_output(self) -> bytes | None:
        """Empty once nothing can print any more; None if nothing is new."""
        try:
            data = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return None
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        self._feed(data)
        return data

    def _feed(self, data: bytes) -> None:
        for name, value, at in self._printed.feed(data):
            self._keep(name, value, at)

    def _take_messages(self) -> bool:
        """Gives whether there were any."""
        has_spoken = False
        while (message := self._channel.next_message()) is not None:
            has_spoken = True
            if isinstance(message, Saved):
                self._checkpoints.take(message, self._catch_up)
                self._channel.release()
            elif isinstance(message, Progress):
                self._said = message
            elif isinstance(message, Suspended | Failed):
                self._outcome = message
            else:
                self._uplink.send_logged(message)
        return has_spoken

    def _follow_files(self, *, now: bool) -> bool:
        """Publish new files and read the event files. Gives whether those had anything new.

        Files are published as they come, since a rank that is cancelled is killed without warning.
        """
        started = monotonic()
        if self._event_files is None or not (now or started >= self._next_read):
            return False
        self._next_read = started + FILES_SECONDS
        if now or started >= self._next_search:
            self._event_files.find_among(self._copy.publish())
            self._next_search = started + (monotonic() - started) / MAX_SEARCH_SHARE
        summaries = self._event_files.read()
        for name, content, at in summaries:
            if name not in self._uplink.logged_names:  # Or the series would be doubled.
                self._keep(name, content, at)
        return bool(summaries)

    def _keep(self, name: str, content: object, at: At) -> None:
        """The script did not ask for this, so what cannot be kept must not end its job."""
        reporter, known = self._reporter, len(self._reporter.series)
        try:
            if isinstance(content, float):
                reporter.log(name, content, 1.0, at)
            elif isinstance(content, str):
                reporter.log_text(name, content, at)
            else:
                reporter.log_image(name, content, "", at)
        except JobError as error:
            if len(self._refused) < 10 and name not in self._refused:
                self._refused.add(name)
                _note(f"left out: {error}")
        if len(reporter.series) > known:  # A new curve shows at once.
            reporter.hurry()

    def _catch_up(self) -> None:
        self._read_output()
        self._follow_files(now=True)
        self._reporter.flush()

    def _report(self, is_active: bool) -> None:
        """Any sign of life is progress, for a job that has a stall timeout."""
        at, total = self._uplink.at, self._said.total_iterations
        done = min((at.iteration + 1) / total, 1.0) if total else None
        progress, last = Progress(at, done, total, self._said.suspendable), self._reporter.progress
        if progress != last or (is_active and self._config.stall_timeout_seconds):
            self._reporter.progress = progress
        if last and progress.suspendable != last.suspendable:
            self._reporter.flush()

    def _outcome_of(self, code: int) -> Outcome:
        if isinstance(self._outcome, Suspended):
            return self._outcome
        if code == 0:
            return Finished("the script finished")
        failed = self._outcome or Failed("", retry=True)
        message = failed.message or _ending(code, self._printed.last_line)
        has_begun = self._uplink.events or self._spec.resume_from
        return structs.replace(failed, message=message, at=self._uplink.at if has_begun else None)


def _ending(code: int, last_line: str) -> str:
    if code < 0:
        return describe_exit(code)
    last_words = f"; its last line was: {last_line[:1000]}" if last_line else ""
    return f"the script exited with code {code}{last_words}"


def _note(text: str) -> None:
    print(f"trainshed: {text}", file=sys.stderr)
