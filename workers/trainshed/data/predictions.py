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
from trainshed_core.errors import JobError
from trainshed_core.spreadsheets import as_text

MAX_COLUMNS = 1000
_CHUNK_VALUES = 2**16


@dataclass(frozen=True, slots=True)
class Predictions:
    classes: Sequence[str] | None = None
    """Empty where the outputs are logits of classes that have no names."""
    targets: Sequence[str] = ()
    """The names of the numbers that are predicted, where they have names."""
    scaling: tuple[Sequence[float], Sequence[float]] | None = None
    """The mean and deviation that take each target back to its own units."""
    keys: Callable[[], Mapping[str, Sequence[str]]] = dict
    """Gives the columns that tell which input each row is for, such as an id or a file's name."""

    def write(self, outputs: Iterable[torch.Tensor], folder: Path) -> None:
        batches: Iterator[torch.Tensor] = map(_checked, outputs)
        if (first := next(batches, None)) is None:
            raise JobError("data.predict: it has no rows")
        batches = itertools.chain([first], batches)
        folder.mkdir(parents=True, exist_ok=True)
        if first.ndim == 2 and (first.shape[1] <= MAX_COLUMNS or self._are_logits(first)):
            self._write_csv(batches, folder / "predictions.csv")
        else:
            _write_npy(batches, folder / "predictions.npy")

    def _are_logits(self, outputs: torch.Tensor) -> bool:
        if self.classes is None or not outputs.is_floating_point():
            return False
        width = outputs.shape[1]
        return width >= max(len(self.classes), 2) or (width, len(self.classes)) == (1, 2)

    def _write_csv(self, batches: Iterator[torch.Tensor], path: Path) -> None:
        names = np.array([as_text(name) for name in self.classes or ()], dtype=object)
        # A file's name need not be valid text.
        with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            writer, done, keys = csv.writer(file), 0, self.keys()
            for chunk in _in_chunks(batches):
                are_logits = self._are_logits(chunk)
                columns = self._classes(chunk, names) if are_logits else self._numbers(chunk)
                rows = slice(done, done + len(chunk))
                columns[:0] = [(as_text(k), [*map(as_text, v[rows])]) for k, v in keys.items()]
                if not done:
                    writer.writerow(name for name, _ in columns)
                writer.writerows(zip(*(cells for _, cells in columns), strict=True))
                done += len(chunk)

    def _classes(self, logits: torch.Tensor, names: NDArray[Any]) -> list[tuple[str, list[str]]]:
        if logits.shape[1] == 1:
            probabilities = torch.cat([(-logits).sigmoid(), logits.sigmoid()], dim=1)
        else:
            probabilities = logits.softmax(dim=1)
        # A model may have more outputs than the training rows had classes.
        unnamed = [str(index) for index in range(len(names), probabilities.shape[1])]
        top, index = probabilities.max(dim=1)
        columns = [
            ("prediction", np.append(names, np.array(unnamed, object))[index.numpy()].tolist())
        ]
        if probabilities.shape[1] > MAX_COLUMNS:
            return [*columns, ("probability", _cells(top))]
        each = zip([*(self.classes or ()), *unnamed], probabilities.T, strict=True)
        return columns + [(f"probability_{name}", _cells(column)) for name, column in each]

    def _numbers(self, outputs: torch.Tensor) -> list[tuple[str, list[str]]]:
        width = outputs.shape[1]
        if self.scaling is not None and width % len(self.scaling[0]) == 0:
            scaling = torch.tensor(self.scaling, dtype=torch.float64)
            # Each target may have several outputs in a row, as quantiles do.
            mean, deviation = scaling.repeat_interleave(width // scaling.shape[1], dim=1)
            outputs = outputs * deviation + mean
        if width == 1:
            return [("prediction", _cells(outputs[:, 0]))]
        names = self.targets if len(self.targets) == width else range(width)
        each = zip(names, outputs.T, strict=True)
        return [(f"prediction_{name}", _cells(column)) for name, column in each]


def _checked(output: torch.Tensor) -> torch.Tensor:
    if not isinstance(output, torch.Tensor) or output.ndim == 0:
        raise JobError(
            "model: for inference it must return a tensor with one row for each input row, "
            "or an output with such `logits`"
        )
    output = output.detach().cpu()
    output = output.float() if output.dtype in (torch.bfloat16, torch.float16) else output
    return output[:, None] if output.ndim == 1 else output


def _cells(column: torch.Tensor) -> list[str]:
    # Nine digits give a float32 back exactly.
    spell = "{:.9g}".format if column.is_floating_point() else str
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
