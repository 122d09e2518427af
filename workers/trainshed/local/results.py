"""What the ranks of a local job send: shown on the terminal, and kept for `--output`."""

import csv
import shutil
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainshed.device.workspace import Workspace
from trainshed_core.at import Operation
from trainshed_core.events import EventBatch
from trainshed_core.launch import Folders
from trainshed_core.protocol import MODEL_FILE, CheckpointPart, Message, Outcome, Progress
from trainshed_core.results import best_rules
from trainshed_core.spreadsheets import as_text
from trainshed_core.tensor_files import MODEL, LocalFolder

EVENTS_FILE = "events.csv"
_CHECKPOINT, _ARTIFACTS = "checkpoint", "artifacts"
LINE_SECONDS = 1
"""The least time between two lines of progress."""
_SCORING = (Operation.TRAINING_VALIDATION, Operation.EVALUATION)


@dataclass
class _Latest:
    """The weighted mean of a series' events at its newest iteration, over all ranks."""

    iteration: int = -1
    total: float = 0
    weight: float = 0

    def add(self, iteration: int, value: float, weight: float) -> None:
        if iteration > self.iteration:
            self.iteration, self.total, self.weight = iteration, 0, 0
        if iteration == self.iteration and weight:
            self.total += value * weight
            self.weight += weight


def holds_results(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MODEL_FILE, _CHECKPOINT, _ARTIFACTS))


class Results:
    def __init__(self, config: dict[str, Any], workspace: Workspace, ranks: int) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self._workspace, self._ranks = workspace, ranks
        self._prefers_best = bool(best_rules(config))
        self._lock = threading.Lock()
        self._latest: defaultdict[tuple[str, Operation], _Latest] = defaultdict(_Latest)
        self._parts: defaultdict[int, dict[int, CheckpointPart]] = defaultdict(dict)
        self._model: CheckpointPart | None = None
        """Rank 0's part of the checkpoint that is the job's model."""
        self._model_folder = workspace.root / "model"
        self._next_line = 0.0
        self._scored = -1
        self._write_rows([["operation", "name", "rank", "epoch", "iteration", "value", "weight"]])

    def add(self, rank: int, message: Message) -> None:
        with self._lock:
            if isinstance(message, Outcome):
                self.outcomes[rank] = message
            elif isinstance(message, EventBatch):
                self._add_events(rank, message)
            elif isinstance(message, CheckpointPart):
                self._add_part(rank, message)
            elif isinstance(message, Progress) and rank == 0:
                self._show(message)

    def result(self) -> dict[str, Any] | None:
        """The scores of the job's model; else the newest ones."""
        if self._model and self._model.metrics:
            return {"iteration": self._model.at.iteration, "metrics": self._model.metrics}
        iteration, metrics = self._scores()
        return {"iteration": iteration, "metrics": metrics} if metrics else None

    def save(self, output: Path) -> list[Path]:
        """The model, the events and the artifacts. A script's checkpoint is saved whole."""
        with self._lock:  # The last messages of a rank that was killed may still be coming.
            return self._save(output)

    def _save(self, output: Path) -> list[Path]:
        output.mkdir(parents=True, exist_ok=True)
        self._workspace.artifacts.flush_open_files()
        root = self._workspace.root
        files = {EVENTS_FILE: root / EVENTS_FILE}
        stored = LocalFolder(self._model_folder)
        if stored.has(MODEL) and MODEL_FILE not in stored.sizes:
            with (self._model_folder / MODEL_FILE).open("wb") as file:
                file.writelines(stored.plain_chunks(MODEL))
        if self._model and (self._model_folder / MODEL_FILE).exists():
            files[MODEL_FILE] = self._model_folder / MODEL_FILE
        elif self._model:
            files[_CHECKPOINT] = self._model_folder
        if any((root / Folders.ARTIFACTS).iterdir()):
            files[_ARTIFACTS] = root / Folders.ARTIFACTS
        for name, source in files.items():
            if source.is_dir():
                shutil.copytree(source, output / name, dirs_exist_ok=True, ignore=_links)
            else:  # Under another name first, so that an earlier model is never half replaced.
                Path(shutil.copyfile(source, output / f".{name}")).replace(output / name)
        return [output / name for name in files]

    def _add_events(self, rank: int, batch: EventBatch) -> None:
        rows = []
        for series, _, epoch, iteration, _, _, value, weight in batch.rows.tolist():
            name, operation = batch.series[series]
            self._latest[name, operation].add(iteration, value, weight)
            rows.append([operation, as_text(name), rank, epoch, iteration, value, weight])
        self._write_rows(rows)

    def _write_rows(self, rows: list[list[Any]]) -> None:
        with (self._workspace.root / EVENTS_FILE).open("a", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)

    def _add_part(self, rank: int, part: CheckpointPart) -> None:
        """Keep only the checkpoint that is the job's model so far."""
        if part.artifacts:  # They are saved from their own folder, at the end.
            self._workspace.discard(list(part.artifacts.copies.values()))
        parts = self._parts[part.number]
        parts[rank] = part
        if len(parts) < self._ranks:
            return
        del self._parts[part.number]
        if parts[0].best or not (self._prefers_best and self._model and self._model.best):
            self._model = parts[0]
            self._workspace.discard([str(self._model_folder)])
            for share in parts.values():
                for file in share.files:
                    (self._model_folder / file.name).parent.mkdir(parents=True, exist_ok=True)
                    Path(share.folder, file.name).rename(self._model_folder / file.name)
        self._workspace.discard([share.folder for share in parts.values()])

    def _show(self, progress: Progress) -> None:
        loss = self._latest.get(("loss", Operation.TRAINING))
        if not (loss and loss.weight) or time.monotonic() < self._next_line:
            return
        self._next_line = time.monotonic() + LINE_SECONDS
        self._workspace.hold.renew()
        total = f" of {progress.total_iterations:,}" if progress.total_iterations else ""
        line = f"epoch {progress.at.epoch}  iteration {loss.iteration:,}{total}"
        line += f"  loss {loss.total / loss.weight:.4g}"
        iteration, metrics = self._scores()
        if iteration > self._scored:
            self._scored = iteration
            line += "  validation: " + "  ".join(f"{k} {v:.4g}" for k, v in metrics.items())
        print(line, file=sys.stderr, flush=True)

    def _scores(self) -> tuple[int, dict[str, float]]:
        scores = {
            name: latest
            for (name, operation), latest in self._latest.items()
            if operation in _SCORING and latest.weight
        }
        iteration = max((latest.iteration for latest in scores.values()), default=-1)
        return iteration, {name: latest.total / latest.weight for name, latest in scores.items()}


def _links(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(folder, name).is_symlink()]
