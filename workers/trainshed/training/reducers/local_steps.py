"""`sync.every_iterations`: ranks train apart, and are joined by an outer optimizer (DiLoCo)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainshed.training.collectives import Collectives
from trainshed.training.modules import JobModules
from trainshed.training.packing import copy_to_cpu
from trainshed.training.tensors import buckets, checksums, is_ordinary
from trainshed_core.config.job import Sync
from trainshed_core.errors import JobError

MESSAGE_BYTES = 32 << 20


class LocalSteps:
    """Reduces the changes of many updates, where the other reducers sum each one's gradients.

    Between joins, each rank's optimizers run as on a single device. At a join, the ranks' mean
    change is the gradient of SGD with Nesterov momentum, whose step starts from the last join.
    """

    def __init__(
        self, config: Sync, modules: JobModules, collectives: Collectives, *, may_change: bool
    ) -> None:
        """`may_change` says that job code may unfreeze or add parameters between two joins."""
        self._config, self._modules = config, modules
        self._collectives, self._may_change = collectives, may_change
        self._starts: dict[str, Tensor] = {}
        """The trained weights as they were at the last join."""
        self._momenta: dict[str, Tensor] = {}
        self.updates_apart = 0

    @torch.no_grad()
    def before_update(self) -> None:
        if not self._starts or self._may_change:
            for name, parameter in self._modules.named_parameters().items():
                start = self._starts.get(name)
                if parameter.requires_grad and (start is None or start.shape != parameter.shape):
                    self._starts[name] = parameter.detach().clone()

    @torch.no_grad()
    def join(self) -> None:
        """Give all ranks the same weights. Every rank must call it."""
        parameters = self._modules.named_parameters()
        names = [name for name in parameters if name in self._starts]
        shapes = [(name, p.shape, name in self._starts) for name, p in parameters.items()]
        if self._may_change and self._collectives.differs(repr(shapes))[0]:
            raise JobError("sync: the ranks train different parameters; unfreeze the same on all")
        name_of = {parameters[name]: name for name in names}
        for bucket in buckets(list(name_of), MESSAGE_BYTES):
            changes = torch.cat([(self._starts[name_of[p]] - p).reshape(-1) for p in bucket])
            mean = self._collectives.sum_tensor(changes).div_(self._collectives.size)
            for parameter, part in zip(
                bucket, mean.split([p.numel() for p in bucket]), strict=True
            ):
                # The result goes to the copy first, as parameters may share their memory.
                name = name_of[parameter]
                self._starts[name] = self._stepped(name, part.view(parameter.shape))
        for name in names:
            parameters[name].copy_(self._starts[name])
        if self._may_change:
            self._average([p for name, p in parameters.items() if name not in self._starts])
        self._starts, self.updates_apart = {}, 0

    def _average(self, frozen: Sequence[Tensor]) -> None:
        """Job code may make frozen weights follow trained ones, as a mean teacher's do."""
        frozen = [each for each in frozen if is_ordinary(each) and each.is_floating_point()]
        if not self._collectives.differs(repr(sums := checksums(frozen)))[0]:
            return
        ranks = zip(*self._collectives.gather(sums), strict=True)
        for weight, theirs in zip(frozen, ranks, strict=True):
            if len(set(theirs)) > 1:
                weight.copy_(self._collectives.sum_tensor(weight) / self._collectives.size)

    def _stepped(self, name: str, gradient: Tensor) -> Tensor:
        rate, decay = self._config.outer_learning_rate, self._config.outer_momentum
        if decay:
            momentum = self._momenta.get(name)
            if momentum is None or momentum.shape != gradient.shape:
                momentum = self._momenta[name] = torch.zeros_like(gradient)
            momentum.mul_(decay).add_(gradient)
            gradient.add_(momentum, alpha=decay)
        return self._starts[name].to(gradient.dtype).sub_(gradient, alpha=rate)

    def state_dict(self) -> dict[str, Any]:
        """Checkpoints are taken at joins, where the momentum is all that there is."""
        if self._collectives.rank != 0:
            return {}
        return {name: copy_to_cpu(momentum) for name, momentum in self._momenta.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self._collectives.device
        self._momenta = {name: momentum.to(device, copy=True) for name, momentum in state.items()}
