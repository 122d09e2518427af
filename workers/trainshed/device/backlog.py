"""The checkpoints that a rank has written and the service has yet to store."""

import time
from pathlib import Path

from trainshed_core.protocol import AttemptSpec


class Backlog:
    """The service removes a checkpoint's folder once it has stored or skipped it."""

    def __init__(self, spec: AttemptSpec) -> None:
        self._limit = spec.max_backlog
        self._folders: list[Path] = []

    def __len__(self) -> int:
        return sum(folder.exists() for folder in self._folders)

    def add(self, folder: Path) -> None:
        """Wait until there is room for one more, and make its folder."""
        while self._limit and len(self) >= self._limit:
            time.sleep(0.005)
        folder.mkdir(parents=True, exist_ok=True)
        self._folders = [*filter(Path.exists, self._folders), folder]
