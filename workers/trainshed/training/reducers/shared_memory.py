"""CPU ranks on one host: gradients and weights pass through shared memory.

The parameters, laid end to end, are cut into one slice for each rank. A rank sums its own slice of
all ranks' gradients and, where no job code could tell, updates only that slice of the weights.
The weights stay private to each rank, which copies the others' slices into them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from trainshed.components.base import Scalar
from trainshed.torch_private import add_each, copy_each
from trainshed.training.collectives import Collectives
from trainshed.training.reducers.base import OptimizerState, Parameters, Reducer
from trainshed.training.segment import Segment, publish
from trainshed.training.tensors import Rows, as_tensor, laid_out_like

MIN_SLICE = 4096
"""Weights for each rank, below which splitting the update saves nothing."""
_LINE = 64
"""Regions start at multiples of this many bytes or weights, so no two share a cache line."""


@dataclass(frozen=True, slots=True)
class _Piece:
    """The part of one parameter that lies in one rank's slice."""

    name: str
    index: int
    parameter: nn.Parameter
    owner: int
    span: slice | None
    """Of the flattened parameter; None for all of it."""
    rows: list[torch.Tensor]
    """Its place in shared memory: in each rank's row of gradients, then in the row of weights."""

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.span is None else tensor.reshape(-1)[self.span]


class SharedMemoryReducer(Reducer):
    """No rank writes a place again before a barrier that follows the others' reading of it."""

    def __init__(
        self, parameters: Parameters, collectives: Collectives, *, may_slice: bool, needs_full: bool
    ) -> None:
        """`may_slice`: the optimizer may get slices. `needs_full`: whole gradients are read."""
        super().__init__(parameters, collectives)
        self._length = sum(_padded(p.numel()) for p in parameters.values())
        self._sliced = may_slice and self._length >= MIN_SLICE * collectives.size
        self._full = needs_full or not self._sliced

    def connect(self) -> bool:
        """Every rank must call it first. False, on all, where the memory cannot be had."""
        rows = self.collectives.size + (1 if self._sliced else 0)
        dtype = next(iter(self.parameters.values())).dtype
        segment = self.collectives.open_segment(rows * self._length * dtype.itemsize)
        if segment is None:
            return False
        self._segment: Segment = segment
        self._pieces = self._cut(segment.bytes.view(dtype).view(rows, -1))
        self._mine = [piece for piece in self._pieces if piece.owner == self.collectives.rank]
        self._theirs = [piece for piece in self._pieces if piece.owner != self.collectives.rank]
        self._parts = {
            piece.name: piece.parameter
            if piece.span is None
            else piece.of(piece.parameter.detach())
            for piece in self._mine
        }
        return True

    def close(self) -> None:
        self._segment.close()

    def _cut(self, rows: torch.Tensor) -> list[_Piece]:
        share = _padded(-(-self._length // self.collectives.size))
        offsets = accumulate((_padded(p.numel()) for p in self.parameters.values()), initial=0)
        pieces = []
        for index, ((name, p), offset) in enumerate(
            zip(self.parameters.items(), offsets, strict=False)
        ):
            end = offset + p.numel()
            for owner in range(offset // share, max(end - 1, offset) // share + 1):
                start, stop = max(offset, owner * share), min(end, (owner + 1) * share)
                whole = stop - start == p.numel()
                places = [row[start:stop].view(p.shape if whole else -1) for row in rows]
                span = None if whole else slice(start - offset, stop - offset)
                pieces.append(_Piece(name, index, p, owner, span, places))
        return pieces

    @torch.no_grad()
    def reduce(self, sums: list[Scalar], flag: bool) -> tuple[list[Scalar], bool]:
        rank, parameters = self.collectives.rank, list(self.parameters.values())
        local = [None if p.grad is None else p.grad.to_dense().contiguous() for p in parameters]
        for piece in self._theirs:
            if (gradient := local[piece.index]) is None:
                piece.rows[rank].zero_()
            else:
                publish(piece.rows[rank], piece.of(gradient))

        flags = [flag, *(gradient is not None for gradient in local)]
        tally = self.collectives.sum([*map(float, sums), *flags])  # It is a barrier, too.
        flagged, *users = tally[len(sums) :]

        gradients = {
            index: parameter.new_zeros(parameter.shape) if gradient is None else gradient
            for index, (parameter, gradient) in enumerate(zip(parameters, local, strict=True))
            if users[index]
        }
        self._sum_own_slice(gradients)
        if self._full:
            self._fetch_other_slices(gradients)
        for index, gradient in gradients.items():
            parameters[index].grad = laid_out_like(parameters[index], gradient)
        return [*tally[: len(sums)]], flagged > 0

    def _sum_own_slice(self, gradients: dict[int, torch.Tensor]) -> None:
        rank = self.collectives.rank
        pieces = [piece for piece in self._mine if piece.index in gradients]
        self._summed = [piece.of(gradients[piece.index]) for piece in pieces]
        for peer in range(self.collectives.size):
            if peer != rank:
                add_each(self._summed, [piece.rows[peer] for piece in pieces])
        if self._full:
            for piece, summed in zip(pieces, self._summed, strict=True):
                publish(piece.rows[rank], summed)

    def _fetch_other_slices(self, gradients: dict[int, torch.Tensor]) -> None:
        self._segment.barrier()
        pieces = [piece for piece in self._theirs if piece.index in gradients]
        copy_each(
            [piece.of(gradients[piece.index]) for piece in pieces],
            [piece.rows[piece.owner] for piece in pieces],
        )

    def gradients(self) -> list[torch.Tensor]:
        return super().gradients() if self._full else self._summed

    def optimized(self, name: str) -> torch.Tensor | None:
        return self._parts.get(name) if self._sliced else self.parameters[name]

    def before_step(self) -> None:
        self._summed = []
        if not self._sliced:
            return
        for piece in self._mine:
            if piece.span is not None:
                gradient = piece.parameter.grad
                self._parts[piece.name].grad = None if gradient is None else piece.of(gradient)

    @torch.no_grad()
    def after_step(self) -> None:
        if self._sliced:
            for piece in self._mine:
                publish(piece.rows[-1], self._parts[piece.name])
            self._segment.barrier()
            theirs = self._theirs
            copy_each([p.of(p.parameter) for p in theirs], [p.rows[-1] for p in theirs])

    def gather_state(self, state: Mapping[str, Mapping[str, Any]]) -> OptimizerState:
        """Single numbers, such as step counts, go in a message; the rest by the weights' row."""
        if not self._sliced:
            return super().gather_state(state)
        outline = {
            name: {key: [] if _is_array(value) else [value] for key, value in entries.items()}
            for name, entries in state.items()
        }
        ranks = self.collectives.gather(outline)
        outline = {name: keys for rank in ranks for name, keys in rank.items()}
        whole = {
            name: {key: value[0] for key, value in keys.items() if value}
            for name, keys in outline.items()
        }
        arrays = {key for keys in outline.values() for key, value in keys.items() if not value}
        for key in sorted(arrays):
            pieces = [piece for piece in self._pieces if outline.get(piece.name, {}).get(key) == []]
            for piece in pieces:
                if piece.owner == self.collectives.rank:
                    piece.rows[-1].copy_(state[piece.name][key])
            self._segment.barrier()
            if self.collectives.rank == 0:
                for piece in pieces:
                    if key not in whole[piece.name]:
                        whole[piece.name][key] = torch.empty_like(piece.parameter)
                    piece.of(whole[piece.name][key]).copy_(piece.rows[-1])
            self._segment.barrier()
        return whole

    def local_shard(self, name: str, full: Rows) -> torch.Tensor:
        if not self._sliced:
            return super().local_shard(name, full)
        return next(piece for piece in self._mine if piece.name == name).of(as_tensor(full)).clone()


def _padded(count: int) -> int:
    return max(-(-count // _LINE), 1) * _LINE


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0
