"""Reading an iterable dataset on one rank: ahead, from its start, or from a bookmark."""

import copy
import hashlib
import io
import pickle
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from types import FunctionType
from typing import Any

import torch

from trainshed.data.randomness import PrivateGenerators
from trainshed.data.ranks import note
from trainshed.data.splitting import derive_seed


@dataclass(frozen=True, slots=True)
class Bookmark:
    """A stateful dataset's place after `rows` rows of `epoch`."""

    epoch: int
    rows: int
    dataset: Any
    """Its `state_dict()`."""
    generators: dict[str, Any]
    next_row: str
    """A digest of the next row and the generators after it, to check a resume against."""


class StreamReader:
    """One pass over a dataset, which draws from random generators of its own."""

    def __init__(self, dataset: Any, seed: int, epoch: int, bookmark: Bookmark | None = None):
        self.seed, self.epoch = seed, epoch
        self.taken = bookmark.rows if bookmark else 0
        self._dataset = dataset
        self._ahead: deque[Any] = deque()
        self._generators = PrivateGenerators(derive_seed("stream", seed, epoch))
        if bookmark and bookmark.generators:
            self._generators.load_state(bookmark.generators)
        with self._generators.in_use():
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)
            if bookmark:
                dataset.load_state_dict(copy.deepcopy(bookmark.dataset))
            self._rows = iter(dataset)
        self._ended = False

    def peek(self, count: int) -> list[Any]:
        """The next rows, fewer at the end, which stay to be taken."""
        if (missing := count - len(self._ahead)) > 0 and not self._ended:
            with self._generators.in_use():
                self._ahead.extend(islice(self._rows, missing))
            self._ended = len(self._ahead) < count
        return list(islice(self._ahead, count))

    def take(self, count: int) -> list[Any]:
        rows = [self._ahead.popleft() for _ in self.peek(count)]
        self.taken += len(rows)
        return rows

    def skip(self, count: int | None) -> None:
        """Read past so many rows, or all of them, without keeping any."""
        held = len(self.take(len(self._ahead) if count is None else min(count, len(self._ahead))))
        if count != held and not self._ended:
            with self._generators.in_use():
                read = sum(1 for _ in islice(self._rows, None if count is None else count - held))
            self.taken += read
            self._ended = held + read != count

    def bookmark(self) -> Bookmark | None:
        """The present place. None at either end, or if the dataset has been read past it."""
        if self._ahead or self._ended or not self.taken:
            return None
        state, generators = copy.deepcopy(self._dataset.state_dict()), self._generators.state()
        next_row = self.next_row()
        return Bookmark(self.epoch, self.taken, state, generators, next_row) if next_row else None

    def next_row(self) -> str | None:
        rows = self.peek(1)
        return digest((rows[0], self._generators.state())) if rows else None


class Stream:
    """An iterable dataset, and what makes looking at its first rows leave no trace."""

    def __init__(self, dataset: Iterable[Any], field: str) -> None:
        self.dataset: Any = dataset
        self.is_stateful = all(hasattr(dataset, name) for name in ("state_dict", "load_state_dict"))
        self._field = field
        self._initial: list[Any] = []
        """The dataset's state before it was first read."""
        self._peeked: StreamReader | None = None

    def for_peeking(self, seed: int, epoch: int) -> StreamReader:
        """A reader to take nothing from. The next pass goes on with it, if it is of that epoch."""
        self._peeked = self.open(seed, epoch)
        return self._peeked

    def open(
        self, seed: int, epoch: int, skip_rows: int = 0, bookmark: Bookmark | None = None
    ) -> StreamReader:
        """A reader that stands after `skip_rows` rows of `epoch`. `bookmark` is not past them."""
        reader, self._peeked = self._peeked, None
        if reader is None or (reader.seed, reader.epoch) != (seed, epoch) or bookmark:
            if reader or epoch == 0 or not self._initial:
                self.rewind()
            reader = self._resume(seed, epoch, bookmark) if bookmark else None
        reader = reader or StreamReader(self.dataset, seed, epoch)
        reader.skip(skip_rows - reader.taken)
        return reader

    def rewind(self) -> None:
        """Put a stateful dataset back as its factory made it."""
        if self._initial:
            self.dataset.load_state_dict(copy.deepcopy(self._initial[0]))
        elif self.is_stateful:
            self._initial.append(copy.deepcopy(self.dataset.state_dict()))

    def _resume(self, seed: int, epoch: int, bookmark: Bookmark) -> StreamReader | None:
        # A stream that draws only as it starts, to shuffle, must draw the same again.
        for generators in (bookmark.generators, {}):
            start = Bookmark(bookmark.epoch, bookmark.rows, bookmark.dataset, generators, "")
            reader = StreamReader(self.dataset, seed, bookmark.epoch, start)
            if reader.next_row() == bookmark.next_row:
                # The end of an epoch may change the dataset's state, so it is read to that end.
                while reader.epoch < epoch:
                    reader.skip(None)
                    reader = StreamReader(self.dataset, seed, reader.epoch + 1)
                return reader
        note(
            f"{self._field}: after `load_state_dict` it does not go on with the row that was next, "
            "so it is read again from the start of the epoch up to that row"
        )
        self.rewind()
        return None


class _ContentPickler(pickle.Pickler):
    """Writes equal bytes for equal values, wherever they lie in memory. Nothing reads them back."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense().clone(memory_format=torch.contiguous_format)
            return list, ((*value.shape, dense.view(-1).view(torch.uint8).numpy().tobytes()),)
        if isinstance(value, type | FunctionType) and "<" in value.__qualname__:
            return str, (value.__qualname__,)  # A local class or a lambda has no name to import.
        return NotImplemented


def digest(value: Any) -> str | None:
    """The same in every process for the same content. None where that cannot be told."""
    pickler = _ContentPickler(content := io.BytesIO())
    pickler.fast = True  # Else it matters which parts are one object.
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError):
        return None
    return hashlib.blake2b(content.getbuffer(), digest_size=16).hexdigest()
