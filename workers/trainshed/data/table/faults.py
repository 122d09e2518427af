"""Naming all of a table's faulty columns at once, or each would cost a job of its own to find."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainshed.data.table.names import listed
from trainshed_core.errors import JobError

_EXPLAINED_CHARACTERS = 2000
_NAMED_COLUMNS = 100


class Faults:
    def __init__(self) -> None:
        self._messages: dict[str, str] = {}

    @contextmanager
    def of(self, column: str) -> Iterator[None]:
        """Keep the column's first `JobError` for `check`."""
        try:
            yield
        except JobError as fault:
            self._messages.setdefault(column, str(fault))

    def check(self) -> None:
        lines: list[str] = []
        others = []
        for column, message in self._messages.items():
            if sum(map(len, lines)) < _EXPLAINED_CHARACTERS:
                lines.append(message)
            else:
                others.append(column)
        if others:
            lines.append(f"{len(others):,} more have faults: {listed(others, _NAMED_COLUMNS)}")
        if lines:
            raise JobError("\n".join(dict.fromkeys(lines)))
