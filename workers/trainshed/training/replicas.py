"""Keeps the ranks' copies of the model the same, and finds out when they are not."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainshed.training.collectives import Collectives
from trainshed.training.modules import LOSS_PREFIX, JobModules, set_buffer
from trainshed.training.tensors import checksums, is_ordinary, local_shard
from trainshed_core.errors import JobError

ROUNDING = 1e-5
"""Relative to its largest weight, how far a parameter may differ between unlike processors."""

Fingerprint = dict[str, int]


class Replicas:
    """Every rank must call each method at the same point."""

    def __init__(self, modules: JobModules, collectives: Collectives, *, may_change: bool) -> None:
        """`may_change` says that job code may add buffers, replace them or resize them."""
        self._modules, self._collectives, self._may_change = modules, collectives, may_change
        self._buffers = modules.named_buffers()
        self._has_buffers = bool(self._buffers)

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0."""
        if self._collectives.size == 1 or not self._has_buffers:
            return
        if self._may_change:
            self._match_shapes()
        self._collectives.broadcast(list(self._buffers.values()))

    def _match_shapes(self) -> None:
        self._buffers = self._modules.named_buffers()
        shapes = {name: (list(b.shape), str(b.dtype)) for name, b in self._buffers.items()}
        if not self._collectives.differs(repr(shapes))[0]:
            return
        wanted = self._collectives.gather(shapes)[0]
        for name, (shape, dtype) in wanted.items():
            if shapes.get(name) != (shape, dtype):
                kind = getattr(torch, dtype.removeprefix("torch."))
                empty = torch.empty(shape, dtype=kind, device=self._collectives.device)
                in_loss = name.startswith(LOSS_PREFIX)
                root = self._modules.loss if in_loss else self._modules.model
                assert root is not None
                set_buffer(root, name.removeprefix(f"{LOSS_PREFIX}."), empty)
        buffers = self._modules.named_buffers()
        self._buffers = {name: buffers[name] for name in wanted}

    def check(self) -> None:
        """Fail if the ranks' parameters differ by more than rounding, and remove what is less."""
        if self._collectives.size == 1:
            return
        parameters = {n: p for n, p in self._modules.named_parameters().items() if is_ordinary(p)}
        mine = dict(zip(parameters, checksums(list(parameters.values())), strict=True))
        has_buffers = bool(self._may_change and self._modules.named_buffers())
        differ, has_buffers = self._collectives.differs(repr(mine), has_buffers)
        self._has_buffers |= has_buffers
        if not differ:
            return
        shapes = {name: (list(parameters[name].shape), total) for name, total in mine.items()}
        first, *others = self._collectives.gather(shapes)
        for rank, theirs in enumerate(others, 1):
            for name in sorted(first.keys() | theirs.keys()):
                if name not in first or name not in theirs or first[name][0] != theirs[name][0]:
                    raise _drifted(name, rank, "in its shape, or in being there at all")
        for name, parameter in parameters.items():
            if any(theirs[name] != first[name] for theirs in others):
                self._remove_rounding(name, parameter)

    @torch.no_grad()
    def _remove_rounding(self, name: str, parameter: Tensor) -> None:
        firsts = parameter.detach().clone()
        self._collectives.broadcast([firsts])
        largest = torch.where(parameter == firsts, 0, (parameter - firsts).abs()).max()
        gaps = self._collectives.gather_number(float(largest))
        allowed = ROUNDING * float(firsts.abs().nan_to_num(0, 0, 0).max())
        for rank, gap in enumerate(gaps):
            # Weights that are NaN on rank 0 too have diverged, which is reported as that.
            if not gap <= allowed and not firsts.isnan().any():
                raise _drifted(name, rank, f"by up to {gap:.3g}")
        parameter.copy_(firsts)

    def fingerprint(self) -> Fingerprint:
        """Changes when any weight or buffer does. It is the same on all ranks and device counts."""
        tensors = {n: t for n, t in self._modules.named_tensors().items() if _is_dense(t)}
        sums = checksums([local_shard(tensor) for tensor in tensors.values()])
        counted = {
            name: total
            for (name, tensor), total in zip(tensors.items(), sums, strict=True)
            if self._collectives.rank == 0 or isinstance(tensor, DTensor)
        }
        ranks = self._collectives.gather(counted)
        return {name: sum(rank.get(name, 0) for rank in ranks) % 2**32 for name in ranks[0]}


def _is_dense(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) or is_ordinary(tensor)


def _drifted(name: str, rank: int, how: str) -> JobError:
    return JobError(
        f'the ranks have drifted apart: "{name}" differs between rank 0 and rank {rank}, {how}. '
        "Code that changes a weight must make the same change on every rank, so it cannot depend "
        "on a rank's own rows or random numbers. Use run.sum_over_ranks, or one device"
    )
