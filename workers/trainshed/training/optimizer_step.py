"""One optimizer's update: gradients, their sum over the ranks, clipping, and the step."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from trainshed.components.base import OptimizerPlan, Scalar
from trainshed.torch_private import has_no_memory, multiply_each
from trainshed.training.kernels import fast_paths_allowed, flushing_denormals
from trainshed.training.parameter_groups import ParameterGroups
from trainshed.training.precision import Precision
from trainshed.training.reducers.base import Parameters, sparse_parameters
from trainshed.training.reducers.choose import Reducers
from trainshed.training.signals import Signals
from trainshed.training.sums import LossSums, ratio
from trainshed.training.tensors import outline_of
from trainshed_core.errors import JobError


class OptimizerStep:
    """The gradient is that of the whole batch's loss, however the batch is split.

    Each backward pass is of a sum over rows, divided by a number that all ranks know beforehand.
    Where the true denominator turns out to be another, the summed gradient is corrected once.
    """

    def __init__(
        self,
        plan: OptimizerPlan,
        parameters: Parameters,
        reducers: Reducers,
        precision: Precision,
        signals: Signals | None,
    ) -> None:
        """`signals` travel with the gradients, unless the ranks train apart."""
        self._plan, self._reducers = plan, reducers
        self._precision, self._signals = precision, signals
        self._collectives = reducers.collectives
        self._on_cpu = self._collectives.device.type == "cpu"
        trained = {name: parameters[name] for name in plan.names if parameters[name].requires_grad}
        self.reducer = reducers.choose(trained, clips_norm=plan.clip_norm is not None)
        self._outline = outline_of(trained)
        self._scaler = self._new_scaler()
        sparse = bool(sparse_parameters(reducers.model))
        fuse = not (sparse or (self._on_cpu and self._scaler.is_enabled()))
        self.groups = ParameterGroups(plan, parameters, self.reducer, fuse=fuse)
        self.optimizer = self.groups.optimizer
        quick = self._on_cpu and plan.built_in and fast_paths_allowed()
        self._arithmetic = flushing_denormals if quick else nullcontext
        self._term_names: dict[str, float] = {}
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self._evaluates_itself = closure is not None and closure.default is closure.empty
        """Whether it computes even the first gradient through a closure, as LBFGS does."""
        self._evaluates_again = False
        """Whether it takes a gradient and then wants a closure too, as SAM does."""
        if self._evaluates_itself:
            self._expect_closures_to_work()

    def _new_scaler(self) -> torch.amp.GradScaler:
        device = self._collectives.device
        scaler = torch.amp.GradScaler(device.type, enabled=self._precision.half == torch.float16)
        # The scaler sets itself up on first use, and a rank that has no rows never uses it.
        scaler.scale(torch.zeros((), device=device))
        return scaler

    def follow(self, parameters: Parameters) -> None:
        """Take in what job code has changed in the model or the groups. Every rank must call it."""
        trained = self.groups.follow(parameters)
        if (outline := outline_of(trained)) != self._outline:
            self.reducer.close()
            self.reducer = self._reducers.choose(trained, clips_norm=True)
            self._outline = outline
        if self._precision.half == torch.float16 and not self._scaler.is_enabled():
            self._scaler = self._new_scaler()

    def backward(
        self, objective: torch.Tensor, *, last: bool = True, dummy: bool = False, **options: Any
    ) -> None:
        """Add to this rank's gradients. `last` and `dummy` are as in `Reducer.before_backward`."""
        # With no gradient to take, a listener may still set one before the update.
        if not objective.requires_grad:
            return
        self.reducer.before_backward(last=last, dummy=dummy)
        with self._precision.no_autocast():
            self._scaler.scale(objective).backward(**options)
        # Autograd may only mark a gradient as zero or conjugated. Fused optimizers and shared
        # memory need its values.
        for parameter in self.reducer.parameters.values():
            grad = parameter.grad
            if grad is not None and (has_no_memory(grad) or grad.is_conj() or grad.is_neg()):
                parameter.grad = grad.clone()

    def update(
        self,
        backward: Callable[[], LossSums],
        divisor: float | None,
        on_gradients: Callable[[LossSums, LossSums], None],
    ) -> None:
        """Make one step. Every rank must call it.

        `backward` computes this rank's gradients, of its summed loss over `divisor`; with None,
        over the true denominator. `on_gradients` is given this rank's sums and the whole job's,
        once the gradients are whole. An optimizer that takes a closure may call both many times.
        """

        def evaluate() -> LossSums:
            for parameter in self.reducer.parameters.values():
                parameter.grad = None
            with torch.enable_grad():
                local = backward()
            with self._precision.no_autocast():
                whole = self._reduce(local, divisor)
                self._unscaled = self._scaler.is_enabled() and bool(self.reducer.gradients())
                if self._unscaled:
                    self._scaler.unscale_(self.optimizer)
                on_gradients(local, whole)
                self._clip()
            return whole

        def closure() -> torch.Tensor:
            with self._precision.autocast():
                return torch.as_tensor(evaluate().means()["loss"].value, dtype=torch.float64)

        if not self._evaluates_itself:
            evaluate()
        self.reducer.before_step()
        with self._precision.no_autocast():
            self._step(closure)
        if self._reducers.job_code.anywhere:
            # Fused kernels do not say that they have written. Autograd would then go back through
            # an old graph with new weights, where it otherwise raises.
            updated = [p for p in self.reducer.parameters.values() if p.grad is not None]
            torch.autograd.graph.increment_version(updated)
        with self._collectives.waiting:
            self.reducer.after_step()

    @torch.no_grad()
    def _reduce(self, local: LossSums, divisor: float | None) -> LossSums:
        with self._collectives.waiting:
            self.reducer.after_backward()
            if not self._term_names:
                local.agree_on_names(self._collectives)
                self._term_names = local.coefficients
            elif not local.coefficients:
                local.take_names(self._term_names)
            local.expect_names(self._term_names)
            if not local.coefficients:  # Training apart, a rank may begin with no rows.
                local.take_names({"loss": 1.0})
            signals = self._signals
            numbers, signalled = self.reducer.reduce(
                local.numbers(), bool(signals and signals.poll())
            )
            if signals and signalled:
                signals.share()
        whole = local.with_numbers(numbers)
        weight: Scalar = whole.weights[0]
        if divisor is not None and (isinstance(weight, torch.Tensor) or weight != divisor):
            multiply_each(self.reducer.gradients(), ratio(divisor, weight))
        return whole

    @torch.no_grad()
    def _clip(self) -> None:
        plan = self._plan
        if plan.clip_value is None and plan.clip_norm is None:
            return
        values = []
        for parameter in self.reducer.parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
                values.append(parameter.grad.values())
            elif parameter.grad is not None:
                values.append(parameter.grad)
        if plan.clip_value is not None:
            for value in values:
                value.clamp_(-plan.clip_value, plan.clip_value)
        if values and plan.clip_norm is not None:
            norm = nn.utils.get_total_norm(values)
            multiply_each(values, (plan.clip_norm / (norm + 1e-6)).clamp(max=1.0))

    def _step(self, closure: Callable[[], Any]) -> None:
        if self._evaluates_itself or self._evaluates_again:
            self.optimizer.step(closure)
            return
        if self._on_cpu and self._reducers.job_code.anywhere:
            self.groups.fuse_where_sound()
        try:
            with self._arithmetic():
                if self._unscaled:
                    self._scaler.step(self.optimizer)
                    self._scaler.update()
                else:
                    self.optimizer.step()
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            # Nothing else tells of an optimizer whose optional closure is not optional.
            if self._plan.built_in or "closure" not in str(error).lower():
                raise
            self._expect_closures_to_work()
            self._evaluates_again = True
            self.optimizer.step(closure)

    def _expect_closures_to_work(self) -> None:
        if self._scaler.is_enabled() or self._reducers.sharded:
            raise JobError(
                f"{self._plan.field}: {type(self.optimizer).__name__} needs a closure, which works "
                "with neither fp16 nor fsdp; set `precision` to fp32 or bf16, and `sharding: none`"
            )

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it. On rank 0 it is whole."""
        return self.groups.state_dict(self.reducer) | {"scaler": self._scaler.state_dict()}

    def load_state_dict(self, saved: dict[str, Any], *, fork: bool) -> None:
        if self._scaler.is_enabled() and saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])
        self.groups.load_state_dict(saved, self.reducer, fork=fork)
