"""A rank's output as log lines, with its secrets masked."""

import re
import time
from collections.abc import Callable, Iterable

MAX_LINE_BYTES = 16 * 1024
"""A longer line is cut, and says so."""
FIRST_REDRAW_SECONDS = 1
MAX_REDRAW_SECONDS = 30
"""A progress bar's state becomes a line after the first, then ever less often, up to this."""
_MASK = "***"


class Output:
    def __init__(self, secrets: Iterable[str], clock: Callable[[], float] = time.monotonic) -> None:
        pieces = {line.strip() for secret in secrets for line in secret.splitlines()} - {""}
        longest_first = sorted(pieces, key=len, reverse=True)
        self._secrets = re.compile("|".join(map(re.escape, longest_first))) if pieces else None
        # Enough beyond the cut to recognise a secret that lies across it.
        self._kept_bytes = MAX_LINE_BYTES + max((len(p.encode()) for p in pieces), default=0) + 1
        self._pieces = [piece.encode() for piece in pieces]
        self._clock = clock
        self._partial = b""
        self._bar_began: float | None = None
        """When the unfinished line was first seen to have a carriage return."""
        self._bar_due = 0.0
        self._bar_logged = b""

    def mask(self, text: str) -> str:
        return self._secrets.sub(_MASK, text) if self._secrets else text

    def feed(self, data: bytes) -> list[str]:
        """The lines that `data` completes. Empty data is the end, which completes the last one."""
        *lines, rest = (self._partial + data).split(b"\n")
        if rest and not data:
            lines, rest = [rest], b""
        self._partial = self._shown(rest)
        lines = [self._shown(line).rstrip(b"\r") for line in lines]
        if lines or not data:
            if self._bar_logged and lines[:1] == [self._bar_logged]:
                del lines[0]
            self._bar_began, self._bar_logged = None, b""
        if self._bar_began is None and b"\r" in rest:
            self._bar_began = self._clock()
            self._bar_due = self._bar_began + FIRST_REDRAW_SECONDS
        return [self._text(line) for line in lines]

    def seconds_to_redraw(self) -> float | None:
        """When `redrawn` has a line to give. None while it has none."""
        return max(0, self._bar_due - self._clock()) if self._new_bar_state() else None

    def redrawn(self) -> list[str]:
        """The present state of a progress bar that has not ended its line, if that is due."""
        now, state = self._clock(), self._new_bar_state()
        if self._bar_began is None or not state or now < self._bar_due:
            return []
        self._bar_due = now + min(now - self._bar_began, MAX_REDRAW_SECONDS)
        self._bar_logged = state
        return [self._text(state)]

    def _new_bar_state(self) -> bytes:
        if self._bar_began is None:
            return b""
        state = self._partial.rstrip(b"\r")
        if state == self._partial:  # It may end in the first half of a secret.
            starts = (p[:n] for p in self._pieces for n in range(1, len(p)))
            cut = max((len(start) for start in starts if state.endswith(start)), default=0)
            if cut:
                state = self.mask(state.decode(errors="replace")).encode()
                state = state.removesuffix(self._partial[-cut:])
        return b"" if state == self._bar_logged else state

    def _shown(self, line: bytes) -> bytes:
        """What a terminal would leave of a line that a progress bar redraws."""
        start = line.rstrip(b"\r").rfind(b"\r") + 1
        return line[start : start + self._kept_bytes]

    def _text(self, line: bytes) -> str:
        text = line.decode(errors="replace")
        if len(line) <= MAX_LINE_BYTES:
            return self.mask(text)
        end = len(line[:MAX_LINE_BYTES].decode(errors="replace"))
        for secret in self._secrets.finditer(text) if self._secrets else ():
            if secret.start() < end < secret.end():
                end = secret.end()
        return self.mask(text[:end]) + " [line cut]"
