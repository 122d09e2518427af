"""An inference job's files, written as the outputs come, so that memory stays bounded."""

import csv
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainshed.data.npy import write_header
from trainshed.task import OF_CLASSES, YES_OR_NO, Task
from trainshed_core.errors import JobError
from trainshed_core.spreadsheets import as_text

MAX_COLUMNS = 1000
_CHUNK_VALUES = 2**16
_FIELD = "predictions"

Columns = list[tuple[str, NDArray[Any]]]


@dataclass(frozen=True, slots=True)
class Predictions:
    """What the data adds to the task, to make a table of the model's outputs."""

    targets: Sequence[str] = ()
    """The names of the numbers or labels that are predicted, where they have names."""
    scaling: tuple[Sequence[float], Sequence[float]] | None = None
    """The mean and deviation that take each target back to its own units."""
    keys: Callable[[], Mapping[str, Sequence[str]]] = dict
    """Gives the columns that tell which input each row is for, such as an id or a file's name."""

    def write(self, outputs: Iterable[torch.Tensor], folder: Path, task: Task) -> None:
        """`outputs` has at least one batch, and they come in row order."""
        batches: Iterator[torch.Tensor] = map(_checked, outputs)
        first = next(batches)
        batches = itertools.chain([first], batches)
        folder.mkdir(parents=True, exist_ok=True)
        if first.ndim == 2 and (first.shape[1] <= MAX_COLUMNS or task.kind == "multiclass"):
            self._write_csv(batches, folder / "predictions.csv", task)
            return
        if task.kind in YES_OR_NO and task.outputs != "numbers":
            batches = (task.probabilities(batch, _FIELD) for batch in batches)
        _write_npy(batches, folder / "predictions.npy")

    def columns(self, outputs: torch.Tensor, task: Task) -> Columns:
        """The table's columns for outputs of shape (rows, width), without the keys."""
        outputs = _checked(outputs)
        if task.kind not in OF_CLASSES or task.outputs == "numbers":
            return self._numbers(outputs)
        if not outputs.is_floating_point():  # The model has made its choice itself.
            return self._numbers(outputs)
        probabilities = task.probabilities(outputs, _FIELD)
        if task.kind == "multilabel":
            return self._labels(probabilities, task)
        if task.kind == "binary":
            if outputs.shape[1] != 1:
                return self._labels(probabilities, task)
            # Taking it from 1 would round a small probability to 0.
            other = (-outputs).sigmoid() if task.outputs == "logits" else 1 - probabilities
            pair = (other, probabilities) if task.output_class else (probabilities, other)
            probabilities = torch.cat(pair, dim=1)
        return _classes(probabilities, task.classes or ())

    def _write_csv(self, batches: Iterator[torch.Tensor], path: Path, task: Task) -> None:
        # A file's name need not be valid text.
        with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            writer, done, keys = csv.writer(file), 0, self.keys()
            for chunk in _in_chunks(batches):
                rows = slice(done, done + len(chunk))
                columns = [(as_text(k), [*map(as_text, v[rows])]) for k, v in keys.items()]
                columns += [(name, _cells(values)) for name, values in self.columns(chunk, task)]
                if not done:
                    writer.writerow(name for name, _ in columns)
                writer.writerows(zip(*(cells for _, cells in columns), strict=True))
                done += len(chunk)

    def _labels(self, probabilities: torch.Tensor, task: Task) -> Columns:
        names = self._names(probabilities.shape[1], task.classes or self.targets)
        each = list(zip(names, probabilities.T.numpy(), strict=True))
        decisions = [(f"prediction_{name}", (column > 0.5).astype(int)) for name, column in each]
        return decisions + [(f"probability_{name}", column) for name, column in each]

    def _numbers(self, outputs: torch.Tensor) -> Columns:
        width = outputs.shape[1]
        if self.scaling is not None and width % len(self.scaling[0]) == 0:
            scaling = torch.tensor(self.scaling, dtype=torch.float64)
            # Each target may have several outputs in a row, as quantiles do.
            mean, deviation = scaling.repeat_interleave(width // scaling.shape[1], dim=1)
            outputs = outputs * deviation + mean
        if width == 1:
            return [("prediction", outputs[:, 0].numpy())]
        each = zip(self._names(width, self.targets), outputs.T.numpy(), strict=True)
        return [(f"prediction_{name}", column) for name, column in each]

    @staticmethod
    def _names(width: int, names: Sequence[str]) -> Sequence[str | int]:
        return names if len(names) == width else range(width)


def _classes(probabilities: torch.Tensor, classes: Sequence[str]) -> Columns:
    # A model may have more outputs than the training rows had classes.
    width = probabilities.shape[1]
    names = [*classes[:width], *map(str, range(len(classes), width))]
    top, index = probabilities.max(dim=1)
    columns = [("prediction", np.array([names[each] for each in index.tolist()], dtype=object))]
    if width > MAX_COLUMNS:
        return [*columns, ("probability", top.numpy())]
    each = zip(names, probabilities.T.numpy(), strict=True)
    return columns + [(f"probability_{name}", column) for name, column in each]


def _checked(output: torch.Tensor) -> torch.Tensor:
    if not isinstance(output, torch.Tensor) or output.ndim == 0:
        raise JobError(
            "model: for inference it must return a tensor with one row for each input row, "
            "or an output with such `logits`"
        )
    output = output.detach().cpu()
    output = output.float() if output.dtype in (torch.bfloat16, torch.float16) else output
    return output[:, None] if output.ndim == 1 else output


def _cells(column: NDArray[Any]) -> list[str]:
    if column.dtype == object:
        return list(map(as_text, column))
    # Nine digits give a float32 back exactly.
    spell = "{:.9g}".format if column.dtype.kind == "f" else str
    return list(map(spell, column.tolist()))


def _in_chunks(batches: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Small batches joined, since each chunk has a cost for each column."""
    held: list[torch.Tensor] = []
    values, width = 0, None
    for batch in batches:
        if width not in (None, batch.shape[1:]):
            raise JobError(
                "model: its outputs differ in width from batch to batch, so they make no table. "
                "Pad them to one width, or give them a third axis to get an .npy file"
            )
        held.append(batch)
        values, width = values + batch.numel(), batch.shape[1:]
        if values >= _CHUNK_VALUES:
            yield torch.cat(held)
            held, values = [], 0
    if held:
        yield torch.cat(held)


def _write_npy(batches: Iterator[torch.Tensor], path: Path) -> None:
    """Batches that were padded to different lengths are padded to the longest, with NaN or -1."""
    shapes = []
    with tempfile.TemporaryFile(dir=path.parent) as spool, path.open("wb") as file:
        for batch in batches:
            array = batch.contiguous().numpy()
            spool.write(array.data)
            shapes.append(array.shape)
        row = tuple(max(sizes) for sizes in zip(*shapes, strict=True))[1:]
        write_header(file, array.dtype, (sum(shape[0] for shape in shapes), *row))
        spool.seek(0)
        filler = np.array(math.nan if array.dtype.kind == "f" else -1).astype(array.dtype)
        for shape in shapes:
            rows = np.frombuffer(spool.read(math.prod(shape) * array.itemsize), array.dtype)
            padding = [
                (0, 0),
                *((0, most - size) for most, size in zip(row, shape[1:], strict=True)),
            ]
            file.write(np.pad(rows.reshape(shape), padding, constant_values=filler).data)
