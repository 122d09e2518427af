"""One iteration's training: the default step, and the running of a job's own."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, SupportsFloat

import torch

from trainshed.components.base import Scalar, Term
from trainshed.data.base import LocalBatch
from trainshed.listener import Loss
from trainshed.step import Step
from trainshed.training.batches import Batches
from trainshed.training.collectives import Collectives
from trainshed.training.forward import Forward
from trainshed.training.hooks import Hooks
from trainshed.training.loss_record import LossRecord
from trainshed.training.optimizers import Optimizers
from trainshed.training.packing import copied
from trainshed.training.sums import LossSums, ratio, to_scalar
from trainshed_core.at import Frame
from trainshed_core.errors import JobError, did_you_mean


class StepParts(NamedTuple):
    hooks: Hooks
    forward: Forward
    optimizers: Optimizers
    batches: Batches
    record: LossRecord
    collectives: Collectives
    """The ranks that share each gradient."""


class TrainStep(ABC):
    def __init__(self, parts: StepParts) -> None:
        self._hooks, self._run, self._forward = parts.hooks, parts.hooks.run, parts.forward
        self._optimizers, self._batches = parts.optimizers, parts.batches
        self._record, self._collectives = parts.record, parts.collectives
        self._before_update = parts.hooks.find("on_before_update")

    @abstractmethod
    def __call__(self, local: LocalBatch) -> None:
        """Update the weights from this rank's rows. Every rank must call it, even with none."""


class DefaultStep(TrainStep):
    """Forward, backward and one step of the optimizer, over this rank's micro-batches."""

    def __init__(self, parts: StepParts) -> None:
        super().__init__(parts)
        self._optimizer = parts.optimizers.first
        self._terms_ahead: int | None = None
        """How many terms are weighed before the backward pass; None before the first update."""

    def __call__(self, local: LocalBatch) -> None:
        denominators, uneven = self._denominators(local)
        # One pass knows its true denominators, and so gives the very gradients of a plain loop.
        one_pass = self._collectives.size == 1 and len(local.batches) == 1
        divisor = None if denominators or one_pass else local.global_rows
        recorded = False

        def on_gradients(own: LossSums, whole: LossSums) -> None:
            nonlocal recorded
            if not recorded:
                means = own.means_within(whole) if uneven else own.means()
                self._run.local_losses = means if local.batches else {}
                self._record.add(whole.means()["loss"])
                recorded = True
            self._hooks.call(self._before_update)

        self._optimizer.update(
            lambda: self._backward(local, denominators, divisor), divisor, on_gradients
        )

    def _backward(
        self, local: LocalBatch, denominators: list[float] | None, divisor: float | None
    ) -> LossSums:
        run, at, sums = self._run, self._run.at, LossSums()
        batches = [*local.batches, *self._batches.dummies(local)]
        for index, batch in enumerate(batches):
            if len(batches) > 1:
                run.at = at.copy(frame=Frame("micro_batch", index))
            output, terms = self._forward(batch)
            self._optimizers.after_forward()
            objective = _objective(terms, denominators, divisor)
            if batch.dummy:
                objective = objective * 0
            else:
                sums.add(terms)
                run.output = output
            self._optimizer.backward(objective, last=index == len(batches) - 1, dummy=batch.dummy)
        run.at = at
        return sums

    def _denominators(self, local: LocalBatch) -> tuple[list[float] | None, bool]:
        """Each term's weight over all ranks, and whether on any rank they are not all the same.

        Terms with denominators of their own cannot be corrected after the backward pass, so those
        are summed before it. None where the terms always share one.
        """
        if self._terms_ahead == 0:
            return None, False
        assert self._forward.loss is not None
        known = [self._forward.loss.weights_ahead(batch) for batch in local.batches]
        weights = [sum(map(float, term)) for term in zip(*filter(None, known), strict=True)]
        if self._terms_ahead is None:
            self._terms_ahead = int(max(self._collectives.gather_number(len(weights))))
        if not self._terms_ahead:
            return None, False
        own = weights or [0.0] * self._terms_ahead
        *summed, uneven = self._collectives.sum([*own, len(set(weights)) > 1])
        return summed, uneven > 0


def _objective(
    terms: dict[str, Term], denominators: list[float] | None, divisor: float | None
) -> torch.Tensor:
    parts = []
    for index, term in enumerate(terms.values()):
        denominator = denominators[index] if denominators else divisor or to_scalar(term.weight)
        parts.append(term.total * ratio(term.coefficient, denominator))
    return sum(parts[1:], parts[0])


class OwnStep(TrainStep):
    """Calls a job's `Step`, and carries out its calls of `run.optimize`."""

    def __init__(self, step: Step, parts: StepParts) -> None:
        super().__init__(parts)
        self._step = step

    def __call__(self, local: LocalBatch) -> None:
        run = self._run
        # A rank with no rows must still make the step's calls, so it borrows a batch.
        batch = local.batches[0] if local.batches else self._batches.first()
        self._dummy = batch is not None and not local.batches
        self._rows = batch.rows if batch else 1
        self._divisor = local.global_rows or self._collectives.size
        self._sums: dict[str, tuple[LossSums, LossSums]] = {}
        run.muted, run.on_optimize, run.local_losses = self._dummy, self._optimize, {}
        with self._forward.precision.autocast():
            self._step.train_step(run, batch and self._forward.in_memory_format(batch))
        run.muted, run.on_optimize = False, None
        self._collectives.check_in("the end of train_step")
        first = self._sums.get(next(iter(self._optimizers.by_name)))
        self._record.add(first[1].means()["loss"] if first else None)

    def _optimize(
        self, name: str, loss: Loss, weight: SupportsFloat | None, retain_graph: bool
    ) -> Any:
        known = self._optimizers.by_name
        if name not in known:
            raise JobError(
                f"run.optimize({name!r}): the job's optimizers are {', '.join(known)}"
                f"{did_you_mean(str(name), known)}"
            )
        self._optimizers.prepare(f'run.optimize("{name}")')
        optimizer, size = known[name], self._weight(name, weight)
        options: dict[str, Any] = {"retain_graph": retain_graph}
        if len(known) > 1:  # The other optimizers' gradients would be computed for nothing.
            options["inputs"] = [
                p for p in optimizer.reducer.parameters.values() if p.requires_grad
            ]
        values: list[Any] = []

        def backward() -> LossSums:
            if values and not callable(loss):
                raise _needs_closure(name, optimizer.optimizer)
            mean = _one_number(name, loss() if callable(loss) else loss)
            sums = LossSums()
            # A mean over nothing is NaN, and so are its gradients.
            sums.add({"loss": Term(mean.detach() * size if size else mean.new_zeros(()), size)})
            if size and not (mean.requires_grad and options.get("inputs", True)):
                raise JobError(
                    f'run.optimize("{name}"): the loss has no gradient for this optimizer; look '
                    "for a detach, a no_grad or a requires_grad that is off"
                )
            if size:
                optimizer.backward(mean * (size / self._divisor), **options)
            return sums

        def on_gradients(own: LossSums, whole: LossSums) -> None:
            values.append(whole.means()["loss"].value)
            if len(values) == 1:
                self._note_loss(name, own, whole)
            muted, self._run.muted = self._run.muted, False
            self._hooks.call(self._before_update)
            self._run.muted = muted

        optimizer.update(backward, self._divisor, on_gradients)
        return values[0]

    def _weight(self, name: str, weight: SupportsFloat | None) -> float:
        size = float(self._rows if weight is None else weight)
        if not 0 <= size < float("inf"):
            raise JobError(
                f'run.optimize("{name}"): the weight is {size}; it is what the loss is a mean '
                "over, so it must be finite and not negative"
            )
        return 0.0 if self._dummy else size

    def _note_loss(self, name: str, own: LossSums, whole: LossSums) -> None:
        """An optimizer that steps several times in one iteration logs the mean of its losses."""
        if name in self._sums:
            own, whole = map(_added, self._sums[name], (own, whole))
        self._sums[name] = own, whole
        if not self._dummy:
            mean = own.means()["loss"]
            is_first = name == next(iter(self._optimizers.by_name))
            names = ["loss", f"loss/{name}"] if is_first else [f"loss/{name}"]
            self._run.local_losses = {**self._run.local_losses, **dict.fromkeys(names, mean)}

    def state_dict(self) -> dict[str, Any]:
        return copied(self._step.state_dict(), f"{type(self._step).__name__}.state_dict()")  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step.load_state_dict(copied(state, "the step's state"))


def _added(first: LossSums, second: LossSums) -> LossSums:
    numbers: list[Scalar] = [a + b for a, b in zip(first.numbers(), second.numbers(), strict=True)]
    return first.with_numbers(numbers)


def _one_number(name: str, loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        shown = (
            f"has shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {loss!r}"
        )
        raise JobError(
            f'run.optimize("{name}"): the loss {shown:.100}; give a tensor of one number, such as '
            "its .mean(), or a function that returns one"
        )
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))


def _needs_closure(name: str, optimizer: torch.optim.Optimizer) -> JobError:
    return JobError(
        f'run.optimize("{name}"): {type(optimizer).__name__} computes the loss several times; pass '
        "a function that returns the loss, in place of the loss"
    )
