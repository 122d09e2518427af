"""Whole weights on every rank, and gradients summed by torch.distributed (gloo or NCCL)."""

from collections.abc import Collection
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from trainshed.components.base import Scalar
from trainshed.training.collectives import Collectives
from trainshed.training.reducers.base import Parameters, Reducer, stacked
from trainshed.training.sums import MAX_TERMS
from trainshed.training.tensors import buckets, laid_out_like

BUCKET_BYTES = 25 << 20
MIN_BUCKET_BYTES = 512 << 10
BUCKETS = 4
"""A full bucket is sent while the backward pass goes on. So even a small model gets several."""
_WIDE = (torch.float32, torch.float64)


class _Bucket:
    """Gradients of one type, and after them `spare` numbers, that travel in one message."""

    def __init__(self, parameters: list[nn.Parameter], like: torch.Tensor, spare: int = 0) -> None:
        sizes = [p.numel() for p in parameters]
        self.parameters = parameters
        self.flat = like.new_zeros(sum(sizes) + spare)
        *parts, self.spare = self.flat.split([*sizes, spare])
        self.views = [part.view(p.shape) for part, p in zip(parts, parameters, strict=True)]
        self.missing = len(parameters)

    @torch.no_grad()
    def send(self) -> dist.Work:
        for view, parameter in zip(self.views, self.parameters, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.to_dense())
        return dist.all_reduce(self.flat, async_op=True)  # type: ignore[no-any-return]


class AllReduce(Reducer):
    """Buckets go out in a fixed order, so ranks that use other parameters still match up."""

    def __init__(
        self,
        parameters: Parameters,
        collectives: Collectives,
        sparse: Collection[torch.Tensor],
        *,
        lend: bool,
    ) -> None:
        """With `lend`, each `.grad` is a view of its bucket, which the next update overwrites."""
        super().__init__(parameters, collectives)
        self._lend = lend
        self._sparse = [p for p in parameters.values() if p in sparse]
        dense = [p for p in reversed(parameters.values()) if p not in sparse]
        size = max(sum(p.nbytes for p in dense) // BUCKETS, MIN_BUCKET_BYTES)
        runs = buckets(dense, min(size, BUCKET_BYTES))
        # The loss's sums and the flags travel with the last gradients, if their type is fit for it.
        last = runs.pop() if runs and runs[-1][0].dtype in _WIDE else []
        self._early = [_Bucket(run, run[0].detach()) for run in runs]
        like = last[0].detach() if last else torch.empty(0, device=collectives.device)
        self._last = _Bucket(last, like, spare=len(dense) + 2 + 2 * MAX_TERMS)
        self._buckets = [*self._early, self._last]
        self._dense = [p for bucket in self._buckets for p in bucket.parameters]
        self._sent: list[dist.Work] = []
        self._armed = self._stale = False
        self._arrived: set[torch.Tensor] = set()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket))
            for bucket in self._early
            for parameter in bucket.parameters
            if parameter.requires_grad
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def before_backward(self, *, last: bool, dummy: bool) -> None:
        self._armed = last

    def _on_gradient(self, bucket: _Bucket, parameter: torch.Tensor) -> None:
        if not self._armed:
            return
        if parameter in self._arrived:
            # Reentrant activation checkpointing can add to a gradient that has been sent.
            self._stale = True
            return
        self._arrived.add(parameter)
        bucket.missing -= 1
        while len(self._sent) < len(self._early) and not self._early[len(self._sent)].missing:
            self._sent.append(self._early[len(self._sent)].send())

    def after_backward(self) -> None:
        self._sent += [bucket.send() for bucket in self._early[len(self._sent) :]]

    def reduce(self, sums: list[Scalar], flag: bool) -> tuple[list[Scalar], bool]:
        flags = [float(flag), float(self._stale), *(float(p.grad is not None) for p in self._dense)]
        sums, (flagged, stale, *used) = self._send_last(sums, flags)
        for work in self._sent:
            work.wait()
        if stale:
            for work in [bucket.send() for bucket in self._early]:
                work.wait()
        views = (view for bucket in self._buckets for view in bucket.views)
        for parameter, view, users in zip(self._dense, views, used, strict=True):
            if users:
                parameter.grad = laid_out_like(parameter, view if self._lend else view.clone())
            else:
                parameter.grad = None
        self._reduce_sparse()
        self._reset()
        return sums, flagged > 0

    def _send_last(
        self, sums: list[Scalar], flags: list[float]
    ) -> tuple[list[Scalar], list[float]]:
        device, count = self.collectives.device, len(sums)
        if device.type == "cpu":
            tally = self._last.spare[: count + len(flags)]
            tally.copy_(torch.tensor([*sums, *flags], dtype=tally.dtype))
            self._last.send().wait()
            numbers = tally.tolist()
            return numbers[:count], numbers[count:]
        # The host needs the flags now and knows them already, so they do not go by way of the GPU.
        tally = self._last.spare[:count]
        tally.copy_(stacked(sums, device))
        self._sent.append(work := self._last.send())
        flags = self.collectives.sum(flags)
        work.wait()
        return list(tally.clone().unbind()), flags

    def _reduce_sparse(self) -> None:
        if not self._sparse:
            return
        ranks = self.collectives.gather([p.grad for p in self._sparse])
        for parameter, gradients in zip(self._sparse, zip(*ranks, strict=True), strict=True):
            if present := [gradient for gradient in gradients if gradient is not None]:
                # A table that is also used as a matrix has a dense gradient, which must come first.
                first, *others = sorted(present, key=lambda gradient: gradient.is_sparse)
                parameter.grad = sum(others, first).to(parameter.device)

    def _reset(self) -> None:
        self._sent, self._armed, self._stale = [], False, False
        self._arrived.clear()
        for bucket in self._early:
            bucket.missing = len(bucket.parameters)
