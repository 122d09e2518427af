"""The line between a script's process and its supervisor."""

import mmap
import threading
from contextlib import suppress
from multiprocessing import Pipe

from msgspec import Struct, msgpack

from trainshed.script.state import Clock
from trainshed_core.at import At
from trainshed_core.events import EventBatch, Media
from trainshed_core.protocol import Failed, Message, Progress, Suspended


class Saved(Struct, tag=True, frozen=True):
    """The script has left a `checkpoint` block, and rests until its supervisor releases it."""

    at: At
    folder: str
    clock: Clock
    interim: bool


FromScript = EventBatch | Media | Progress | Saved | Suspended | Failed
_DECODER = msgpack.Decoder(FromScript)


class Channel:
    """Made before the fork. Each side then closes the other's end. To the script it is a `Link`."""

    def __init__(self) -> None:
        self.supervisor_end, self.script_end = Pipe()
        self._sending = threading.Lock()
        # Shared memory, so that a script can look after every update without a system call.
        self._suspending = mmap.mmap(-1, 1)

    def send(self, message: Message | Saved) -> None:
        data = msgpack.encode(message)
        with self._sending:
            self.script_end.send_bytes(data)

    def receive(self) -> None:
        """The only command for a script arrives as `suspending`."""

    @property
    def suspending(self) -> bool:
        return bool(self._suspending[0])

    def wait_for_release(self) -> None:
        self.script_end.recv_bytes()

    def next_message(self) -> FromScript | None:
        """For the supervisor: a message, if one has come."""
        try:
            if not self.supervisor_end.closed and self.supervisor_end.poll():
                message: FromScript = _DECODER.decode(self.supervisor_end.recv_bytes())
                return message
        except (EOFError, OSError):  # The script has ended, perhaps halfway through a message.
            self.supervisor_end.close()
        return None

    def ask_to_suspend(self) -> None:
        self._suspending[0] = 1

    def release(self) -> None:
        with suppress(ConnectionError):  # It was killed meanwhile, which its exit code tells.
            self.supervisor_end.send_bytes(b"")
