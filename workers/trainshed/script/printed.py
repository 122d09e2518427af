"""Series from the lines that a script prints."""

import re
from collections.abc import Iterator

from trainshed.script.state import Clock
from trainshed_core.at import At, Operation
from trainshed_core.config.base import MAX_COUNT
from trainshed_core.config.script import Script, value_group

MAX_LINE_BYTES = 16 * 1024
"""Patterns see this much of a line."""

_LINE_END = re.compile(rb"(\r*\n|\r)")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = re.compile(
    r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)\.?\d*|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
    r"|\b(?:nan|inf|infinity)\b)",
    re.IGNORECASE,
)


class PrintedSeries:
    def __init__(self, script: Script, rank: int, clock: Clock) -> None:
        self._metrics = [
            (name, re.compile(metric.pattern), Operation(metric.operation))
            for name, metric in script.printed_metrics.items()
        ]
        self._rank = rank
        self.clock = clock
        self.last_line = ""
        self.unmatched = set(script.metrics)
        self._partial = b""
        self._drawn: dict[str, tuple[float, int | None]] = {}
        """What each series last read from a progress bar, which draws the same line many times."""

    def feed(self, data: bytes) -> Iterator[tuple[str, float, At]]:
        """The values in the lines that `data` completes."""
        *pieces, rest = _LINE_END.split(self._partial + data)
        self._partial = rest[:MAX_LINE_BYTES]
        for raw, end in zip(pieces[::2], pieces[1::2], strict=True):
            line = _ESCAPE.sub("", raw[:MAX_LINE_BYTES].decode(errors="replace"))
            if line.strip():
                self.last_line = line.strip()
                yield from self._values(line, is_redrawn=end == b"\r")

    def _values(self, line: str, is_redrawn: bool) -> Iterator[tuple[str, float, At]]:
        for name, pattern, operation in self._metrics:
            found = pattern.search(line)
            if not found or (value := _number(found[value_group(pattern) or 0])) is None:
                continue
            tags = found.groupdict()
            iteration, epoch = _index(tags.get("iteration")), _index(tags.get("epoch"))
            is_repeat = self._drawn.pop(name, None) == (value, iteration)
            if is_redrawn:
                self._drawn[name] = value, iteration
            if is_repeat:
                continue
            if iteration is None and operation is Operation.TRAINING:
                # A series that is printed less often must not set the clock back.
                iteration = self.clock.count(name)
                epoch, _ = self.clock.place(name, max(iteration, self.clock.iteration or 0), epoch)
            else:
                epoch, iteration = self.clock.place(name, iteration, epoch)
            self.unmatched.discard(name)
            yield name, value, At(epoch, iteration, self._rank, operation=operation)


def _number(text: str | None) -> float | None:
    """The first number in `text`, which may be `0.53,` or `tensor(0.53)` or `1,024`."""
    found = _NUMBER.search(text or "")
    return float(found[0].replace(",", "")) if found else None


def _index(text: str | None) -> int | None:
    number = _number(text)
    return int(number) if number is not None and 0 <= number <= MAX_COUNT else None
