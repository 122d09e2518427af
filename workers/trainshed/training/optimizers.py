"""All of a job's optimizers, kept in step with a model that job code may change."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from trainshed.components.base import OptimizerPlan
from trainshed.training.modules import JobModules
from trainshed.training.optimizer_step import OptimizerStep
from trainshed.training.precision import HALF_TYPES, Precision
from trainshed.training.reducers.base import Parameters
from trainshed.training.reducers.choose import Reducers
from trainshed.training.signals import Signals
from trainshed.training.tensors import outline_of
from trainshed_core.errors import JobError


class Optimizers:
    """Every rank of the reducers' collectives must call each method at the same point."""

    def __init__(
        self,
        plans: Mapping[str, OptimizerPlan],
        modules: JobModules,
        reducers: Reducers,
        precision: Precision,
        signals: Signals | None,
    ) -> None:
        self._modules, self._reducers, self._precision = modules, reducers, precision
        self._collectives, self._job_code = reducers.collectives, reducers.job_code
        self._known = modules.named_parameters()
        self._outline = outline_of(self._known)
        self.by_name = {
            name: OptimizerStep(plan, self._known, reducers, precision, signals)
            for name, plan in plans.items()
        }
        self.first = next(iter(self.by_name.values()))
        self._iteration, self._scale = 0, 1.0
        self._without_optimizer: list[str] = []
        """Parameters that job code has added, and that require gradients in vain."""
        self.before_updates: list[Callable[[], None]] = []
        """Called whenever weights are about to change, while those require their gradients."""

    def start_update(self, iteration: int, scale: float) -> None:
        """Set the rates of the update at `iteration`, each times `scale`."""
        self._iteration, self._scale = iteration, scale
        self.prepare(f"iteration {iteration}")

    def prepare(self, place: str) -> None:
        """Take in what job code has changed since the last call. `place` names this call."""
        self.follow_model(place)
        if self._without_optimizer:  # Only now: after the last update, none is needed.
            raise JobError(
                f'model: "{self._without_optimizer[0]}" was added while the job ran, and no '
                "optimizer has it; pass it to run.optimizer.add_param_group, or freeze it"
            )
        for each in self.by_name.values():
            each.groups.schedule(self._iteration, self._scale)
        for call in self.before_updates:
            call()

    def follow_model(self, place: str) -> None:
        if not self._job_code.anywhere:
            return
        parameters = self._modules.named_parameters()
        changed = outline_of(parameters) != self._outline or any(
            each.groups.has_changed() for each in self.by_name.values()
        )
        if changed:
            self._collectives.check_in(f"{place}, having changed which parameters are trained")
        elif self._job_code.in_loop:
            self._collectives.check_in(place)
        if self._reducers.sharded and self._job_code.in_loop:
            self._reducers.sharded.expect_same_memory()
        if changed:
            self._take_changes(parameters)

    def after_forward(self) -> None:
        """A model may unfreeze a part of itself in its forward pass. Only one rank calls this."""
        if self._job_code.in_model and self.first.groups.has_thawed():
            if self._collectives.size > 1:
                raise JobError(
                    "model: its forward pass unfreezes a parameter, which a rank without rows "
                    "would miss; do that in a listener's on_batch_start, or use one device"
                )
            self.prepare("the forward pass")

    def _take_changes(self, parameters: Parameters) -> None:
        known = set(self._known.values())
        added = {name: p for name, p in parameters.items() if p not in known}
        trained = {name: p for name, p in parameters.items() if p.requires_grad}
        self._precision.keep_in_fp32(trained.values(), self._modules.named_tensors().values())
        described = [(name, p.shape, p.requires_grad) for name, p in parameters.items()]
        if self._collectives.differs(repr(described))[0]:
            raise JobError(
                "the ranks have changed the model in different ways; add, resize or unfreeze the "
                "same parameters on every rank"
            )
        self._collectives.broadcast(list(added.values()))  # Each rank drew its own.
        for each in self.by_name.values():
            each.follow(parameters)
        self._without_optimizer = [
            name
            for name in (*self._without_optimizer, *added)
            if name in trained
            and all(name not in x.reducer.parameters for x in self.by_name.values())
        ]
        for name, parameter in trained.items():
            if self._reducers.sharded and parameter.dtype in HALF_TYPES.values():
                raise JobError(
                    f'sharding: fsdp cannot start to train "{name}", which it holds in 16 bits; '
                    "build it in fp32, or set `sharding: none`"
                )
        self._known, self._outline = parameters, outline_of(parameters)

    def rates_used(self) -> dict[str, float]:
        """Call after an update, for its rates by series."""
        rates = (each.groups.rates_used() for each in self.by_name.values())
        return {series: rate for found in rates for series, rate in found.items()}

    def tensors(self) -> Iterator[Tensor]:
        """The trained weights, and the optimizers' state for them."""
        for each in self.by_name.values():
            yield from each.reducer.parameters.values()
            for state in each.optimizer.state.values():
                if isinstance(state, dict):
                    yield from (value for value in state.values() if isinstance(value, Tensor))

    def state_dict(self) -> dict[str, Any]:
        self.follow_model("a checkpoint")
        return {name: each.state_dict() for name, each in self.by_name.items()}

    def load_state_dict(self, state: dict[str, Any], *, fork: bool = False) -> None:
        """A fork keeps its own groups and options, and takes what fits of the state."""
        mine = {name: each for name, each in self.by_name.items() if name in state}
        if not fork:
            for name, each in mine.items():
                each.groups.regroup(state[name], self._known)
        self.follow_model("a restart")
        for name, each in mine.items():
            each.load_state_dict(state[name], fork=fork)
