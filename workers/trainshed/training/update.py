"""One update: forward, backward, sync, step."""

from time import perf_counter

import torch

from trainshed.components.base import Scalar, Term
from trainshed.data.base import LocalBatch
from trainshed.listener import UpdateTime
from trainshed.listeners.divergence_check import DivergenceCheck
from trainshed.listeners.loss_monitor import LossMonitor
from trainshed.listeners.timing import Timing
from trainshed.training.forward import DummyBatches, Forward
from trainshed.training.optimizing import OptimizerStep
from trainshed.training.run import RankRun, hooks
from trainshed.training.sums import LossSums, plain, ratio
from trainshed_core.at import At, Frame, Operation

_NEVER_STOP = (LossMonitor, DivergenceCheck, Timing)


class Update:
    """The gradient is that of the whole batch's loss, however the batch is split.

    Each backward pass is of a sum over rows, divided by the global count of rows, which every rank
    knows. Where the true denominator turns out to be another, the summed gradient is corrected
    once. Terms with denominators of their own cannot be corrected afterwards, so those are summed
    over the ranks before the backward pass.
    """

    def __init__(
        self, run: RankRun, forward: Forward, optimizing: OptimizerStep, filler: DummyBatches
    ) -> None:
        self._run, self._forward, self._optimizing, self._filler = run, forward, optimizing, filler
        self._on_start = hooks(run.listeners, "on_batch_start", Operation.TRAINING)
        self._before_update = hooks(run.listeners, "on_before_update")
        self._on_end = hooks(run.listeners, "on_batch_end", Operation.TRAINING)
        # A stop that waited for the next gradients would cost one update too many.
        others = [listener for listener in run.listeners if type(listener) not in _NEVER_STOP]
        self._may_stop = bool(hooks(others, "on_batch_end", Operation.TRAINING))
        self._may_stop |= bool(self._before_update)
        self._coefficients: dict[str, float] = {}
        self._terms_ahead: int | None = None
        """How many terms are weighed before the backward pass; None before the first update."""
        self._in_flight: tuple[At, torch.Tensor, torch.cuda.Event] | None = None

    def __call__(self, share: LocalBatch, data_seconds: float) -> None:
        run, position, optimizing = self._run, self._run.position, self._optimizing
        started = perf_counter()
        at = run.at = run.place(position.iteration, Operation.TRAINING)
        run.batches = share.batches
        run.call(self._on_start)
        listener_scale = position.listener_scale

        optimizing.clear_gradients()
        denominators, uneven = self._denominators(share)
        local = self._accumulate(share, denominators)
        run.at = at

        syncing = perf_counter()
        whole = self._reduce(local)
        sync_seconds = perf_counter() - syncing
        if denominators is None:
            self._correct(share.global_rows, whole.weights[0])
        optimizing.unscale()
        if not share.batches:
            run.local_losses = {}
        else:
            run.local_losses = local.means_within(whole) if uneven else local.means()
        self._record(whole, at)

        rates = optimizing.schedule(at.iteration, run.control.scale_for(at) * listener_scale)
        run.call(self._before_update)
        sync_seconds += optimizing.step()
        position.iteration += 1
        position.rows += share.global_rows
        position.epoch_spent = share.last

        if at.rank == 0:
            for series, rate in rates.items():
                run.log(series, rate)
        compute_seconds = perf_counter() - started - sync_seconds
        run.update_time = UpdateTime(share.global_rows, data_seconds, compute_seconds, sync_seconds)
        run.call(self._on_end)
        run.batches, run.output = (), None
        if self._may_stop:
            run.control.agree()
        run.report()

    def _denominators(self, share: LocalBatch) -> tuple[list[float] | None, bool]:
        """Each term's weight over all ranks, and whether on any rank they are not all the same.

        None where the terms always share one.
        """
        if self._terms_ahead == 0:
            return None, False
        assert self._forward.loss is not None
        sync = self._run.sync
        known = [self._forward.loss.weights_ahead(batch) for batch in share.batches]
        weights = [sum(map(float, term)) for term in zip(*filter(None, known), strict=True)]
        if self._terms_ahead is None:
            self._terms_ahead = int(max(sync.sum(sync.group.one_hot(len(weights)))))
        if not self._terms_ahead:
            return None, False
        *summed, uneven = sync.sum([*(weights or [0.0] * self._terms_ahead), len(set(weights)) > 1])
        return summed, uneven > 0

    def _accumulate(self, share: LocalBatch, denominators: list[float] | None) -> LossSums:
        run, at = self._run, self._run.at
        sums = LossSums.zero(self._coefficients)
        batches = [*share.batches, *self._filler(share)]
        for index, batch in enumerate(batches):
            if len(batches) > 1:
                run.at = at.copy(frame=Frame("micro_batch", index))
            output, terms = self._forward(batch)
            objective = _objective(terms, denominators or [share.global_rows] * len(terms))
            if index < len(share.batches):
                sums.add(terms)
                run.output = output
            else:
                objective = objective * 0
            # With no gradient to take, a listener may still set one before the update.
            if objective.requires_grad:
                run.sync.before_backward(last=index == len(batches) - 1)
                self._optimizing.backward(objective)
        return sums

    def _reduce(self, local: LossSums) -> LossSums:
        run = self._run
        run.sync.after_backward()
        if not self._coefficients:
            local.agree_on_names(run.sync.group)
            self._coefficients = local.coefficients
        numbers, news = run.sync.reduce(local.numbers(), run.control.has_news())
        if news:
            run.control.share_news()
        return local.with_numbers(numbers)

    @torch.no_grad()
    def _correct(self, rows: int, weight: Scalar) -> None:
        right = not isinstance(weight, torch.Tensor) and weight == rows
        if not right and (gradients := self._run.sync.gradients()):
            torch._foreach_mul_(gradients, ratio(rows, weight))

    def _record(self, whole: LossSums, at: At) -> None:
        run, position = self._run, self._run.position
        loss, weight = map(plain, whole.means()["loss"])  # type: ignore[arg-type]
        position.loss = loss
        position.epoch_total = position.epoch_total + loss * weight
        position.epoch_weight = position.epoch_weight + weight
        if not isinstance(loss, torch.Tensor):
            run.settled_loss = (at, loss)
            return
        # Waiting for the update before this one leaves the GPU's queue full.
        if self._in_flight:
            earlier, value, copied = self._in_flight
            copied.synchronize()
            run.settled_loss = (earlier, float(value))
        value, copied = loss.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        self._in_flight = (at, value, copied)


def _objective(terms: dict[str, Term], denominators: list[float]) -> torch.Tensor:
    first, *others = (
        term.total * ratio(term.coefficient, denominator)
        for term, denominator in zip(terms.values(), denominators, strict=True)
    )
    return sum(others, first)
